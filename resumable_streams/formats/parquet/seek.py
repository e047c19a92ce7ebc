"""Starting a column at a page inside a row group.

Arrow's reader cannot skip pages. So it is shown a footer in which the column chunk holds just its dictionary and
the pages from the wanted one on.
"""

from collections.abc import Iterable
from typing import NamedTuple

from ...errors import logger
from ...storage.chunks import Damage
from ...storage.file import File
from .decoding import Decoder, View
from .footer import ColumnChunk, Footer, Span
from .page_search import shared_walk
from .pages import Page, SavedPage, count_ahead, parse_index, read_header, report_index


class Entry(NamedTuple):
    """A way into a column chunk: Arrow is to read `ranges` end to end, and they begin at `row` of the group."""

    ranges: list[Span]
    row: int
    page_index: list[Page] | None

    def view(self, footer: Footer, chunk: ColumnChunk) -> View:
        size = sum(stop - start for start, stop in self.ranges)
        return View(footer.shortened(chunk, size, chunk.rows - self.row, chunk.values - self.row), 0, [chunk], self.row)


def enter(file: File, footer: Footer, chunk: ColumnChunk, row: int, known: SavedPage | None, counted: bool) -> Entry:
    """The entry at the page that holds `row`, at a `known` one before it, or else at the chunk's start.

    The counts in the chunk's page headers are checked first where that is cheap, unless an earlier run has `counted`
    them.
    """
    index = _index(file, footer, chunk)
    # The pages of a flat chunk are compared with the index as they are read. For lists it has no counts of values.
    if not counted and not (index and chunk.flat) and (index or not file.backend.remote):
        count_ahead(file, chunk, index if file.backend.remote else None)
    if row and not _can_shorten(file, footer, chunk):
        row = 0
    if known and row:
        return _entry(chunk, known[0], known[1], known[2], index)
    if index and row:
        first, page, page_row = _page_with(row, index)
        if not page_row or _rows_in(file, footer, chunk, first, page) == page.length:
            return _entry(chunk, first, page.offset, page_row, index)
        if count_ahead(file, chunk):
            report_index(file, chunk, "it disagrees with the pages")
            index = None
    # Without an index, a page of lists may start in the middle of a row.
    if row and chunk.flat:
        first, page, page_row = _page_with(row, (page for page in shared_walk(file, footer, chunk) if page.length))
        return _entry(chunk, first, page.offset, page_row, index)
    return _entry(chunk, 0, 0, 0, index)


def _entry(chunk: ColumnChunk, first_page: int, offset: int, row: int, index: list[Page] | None) -> Entry:
    ranges = [(chunk.start, first_page), (offset, chunk.stop)] if row else [(chunk.start, chunk.stop)]
    return Entry(ranges, row, index if chunk.flat else None)


def _index(file: File, footer: Footer, chunk: ColumnChunk) -> list[Page] | None:
    try:
        return parse_index(file.read(*footer.index_span(chunk)), chunk) if chunk.has_index else None
    except Damage as damage:
        report_index(file, chunk, damage)
        return None


def _can_shorten(file: File, footer: Footer, chunk: ColumnChunk) -> bool:
    """Whether we can edit the footer. Arrow accepts some damage that we do not, and that must cost no rows."""
    try:
        footer.shortened(chunk, chunk.stop - chunk.start, chunk.rows, chunk.values)
    except Damage as damage:
        logger.warning("%s: the footer is damaged (%s). Reading %s from its start.", file.label, damage, chunk.label)
        return False
    return True


def _page_with(row: int, pages: Iterable[Page]) -> tuple[int, Page, int]:
    """The offset of the first of `pages`, the page that holds `row`, and that page's first row."""
    first = page_row = 0
    for page in pages:
        first = first or page.offset
        if row < page_row + page.length:
            return first, page, page_row
        page_row += page.length
    raise Damage("a row group is corrupt: it has fewer rows than the footer says")


def _rows_in(file: File, footer: Footer, chunk: ColumnChunk, first_page: int, page: Page) -> int | None:
    """How many rows a page really has, to check the index. An index with a wrong first row has this count wrong too."""
    try:
        header = read_header(file, chunk, page.offset)
        if header.stop != page.stop:
            return None
        if chunk.flat:
            return header.length
        data = file.read(chunk.start, first_page) + file.read(page.offset, page.stop)
        view = View(footer.shortened(chunk, len(data), page.length + 1, header.length), 0, [chunk])
        decoder = Decoder(file, view, lambda start, stop: data[start - chunk.start : stop - chunk.start], 0)
        return decoder.count_rows(page.length + 1)
    except Damage:
        return None
