"""The pages of a Parquet column chunk: their headers, their index, and the checks of their counts.

Arrow believes a header's count of values. A wrong one would shift all later values of the column to other rows.
The numbers are field ids in parquet.thrift.
"""

from collections import deque
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

from ...errors import logger
from ...storage.background import Task
from ...storage.chunks import Damage
from ...storage.file import File
from . import thrift
from .footer import ColumnChunk, Span

_PAGE_TYPE, _PAGE_DECODED_SIZE, _PAGE_SIZE, _DICTIONARY_HEADER, _COUNT = 1, 2, 3, 7, 1
_INDEX_PAGE, _DICTIONARY_PAGE = 1, 2
_DATA_HEADER_BY_TYPE = {0: 5, 3: 8}
_INDEX_PAGES, _LOCATION_OFFSET, _LOCATION_SIZE, _LOCATION_ROW = 1, 1, 2, 3
_LONGEST_HEADER = 16 << 20  # as in Arrow; a header's statistics hold whole values
_PLAUSIBLE_PAGE = 64 << 20
_HEADERS_AT_ONCE = 16

# A page in an anchor: [offset of the chunk's first data page, offset of this page, this page's first row].
SavedPage = list[int]


class Page(NamedTuple):
    offset: int
    stop: int
    length: int
    """From a header, the number of values, which is 0 for a dictionary page. From the page index, the number of rows.
    """


def _parse_header(data: bytes, at: int, offset: int, chunk: ColumnChunk) -> Page:
    """The page whose header is at `at` in `data`, and at `offset` in the file."""
    header, end = thrift.read(data, at)
    kind, size = thrift.integer(header, _PAGE_TYPE), thrift.integer(header, _PAGE_SIZE)
    decoded_size, stop, count = thrift.integer(header, _PAGE_DECODED_SIZE), offset + end - at + size, 0
    # Arrow allocates what a header asks for, and that failure would look like a lack of memory.
    sound = size >= 0 and stop <= chunk.stop and 0 <= decoded_size <= max(chunk.decoded_size, _PLAUSIBLE_PAGE)
    if kind == _DICTIONARY_PAGE:
        sound &= 0 <= thrift.integer(thrift.member(header, _DICTIONARY_HEADER), _COUNT) <= 8 * decoded_size + 8
    elif kind in _DATA_HEADER_BY_TYPE:
        count = thrift.integer(thrift.member(header, _DATA_HEADER_BY_TYPE[kind]), _COUNT)
    if not sound or count < 0 or kind not in (_INDEX_PAGE, _DICTIONARY_PAGE, *_DATA_HEADER_BY_TYPE):
        raise Damage("a size or a type is impossible")
    return Page(offset, stop, count)


class DictionaryHeader(NamedTuple):
    start: int
    stop: int
    """The page's body lies between these offsets, which count from the chunk's start."""
    entries: int
    decoded_size: int


def dictionary_header(data: bytes, chunk: ColumnChunk) -> DictionaryHeader | None:
    """From the chunk's first bytes. None if it does not begin with a dictionary."""
    page = _parse_header(data, 0, chunk.start, chunk)
    header, end = thrift.read(data)
    if thrift.integer(header, _PAGE_TYPE) != _DICTIONARY_PAGE:
        return None
    entries = thrift.integer(thrift.member(header, _DICTIONARY_HEADER), _COUNT)
    return DictionaryHeader(end, page.stop - chunk.start, entries, thrift.integer(header, _PAGE_DECODED_SIZE))


def read_header(file: File, chunk: ColumnChunk, offset: int) -> Page:
    for size in (1 << 10 if chunk.has_index else 12 << 10, 1 << 20, _LONGEST_HEADER):
        try:
            return _parse_header(file.read(offset, min(offset + size, chunk.stop)), 0, offset, chunk)
        except thrift.Incomplete:
            continue
        except Damage:
            break
    raise Damage(f"a page header in {chunk.label} is corrupt")


def walk(file: File, chunk: ColumnChunk, offset: int) -> Iterator[Page]:
    """The pages from `offset` on, by their headers. Each takes one read."""
    while offset < chunk.stop:
        yield (page := read_header(file, chunk, offset))
        offset = page.stop


def check_values(chunk: ColumnChunk, values: int, consequence: str = "") -> None:
    if values != chunk.values:
        counts = f"its pages count {values:,} values and the footer {chunk.values:,}"
        raise Damage(f"{chunk.label} is corrupt: {counts}{consequence}")


def count_ahead(file: File, chunk: ColumnChunk, index: list[Page] | None = None) -> bool:
    """Raise unless the counts of values in the chunk's page headers add up to the footer's.

    Gives False if a header is unreadable. That is not raised here, because the rows before that page are good.
    """
    try:
        if index is None:
            values = sum(page.length for page in walk(file, chunk, chunk.start))
        else:
            values = 0
            for start in range(0, len(index), _HEADERS_AT_ONCE):
                pages = index[start : start + _HEADERS_AT_ONCE]
                tasks = [Task(partial(read_header, file, chunk, page.offset)) for page in pages]
                values += sum(task.result().length for task in tasks)
    except Damage:
        return False
    if index is not None and values != chunk.values:
        return count_ahead(file, chunk)  # the fault may be the index's
    check_values(chunk, values)
    return True


def parse_index(data: bytes, chunk: ColumnChunk) -> list[Page]:
    locations = thrift.members(thrift.read(data)[0], _INDEX_PAGES)
    offsets, sizes, rows = (
        [thrift.integer(location, field) for location in locations]
        for field in (_LOCATION_OFFSET, _LOCATION_SIZE, _LOCATION_ROW)
    )
    pages = [
        Page(offset, offset + size, next_row - row)
        for offset, size, row, next_row in zip(offsets, sizes, rows, [*rows[1:], chunk.rows])
    ]
    limits = [*offsets[1:], chunk.stop]
    in_order = all(chunk.start <= p.offset < p.stop <= limit and p.length >= 0 for p, limit in zip(pages, limits))
    if rows[:1] != [0] or not in_order:
        raise Damage("its pages are out of order")
    return pages


def report_index(file: File, chunk: ColumnChunk, problem: object) -> None:
    """The index only saves reading, so damage to it costs no row."""
    logger.warning("%s: the page index of %s is damaged (%s). Reading without it.", file.label, chunk.label, problem)


class PageWatcher:
    """Follows the headers of a chunk as its bytes go to Arrow.

    It checks their counts, and lets an anchor name a page. A resume then need not walk the headers before that page,
    which costs a request each in a file without a page index.
    """

    def __init__(self, file: File, chunk: ColumnChunk, ranges: list[Span], row: int, index: list[Page] | None) -> None:
        """`ranges` cover the whole chunk, or its dictionary and its pages from `row` on.

        Only a chunk without lists has an `index`, since only there do its rows equal the headers' values.
        """
        self._file, self.chunk = file, chunk
        self._first = ranges[0][1] if len(ranges) > 1 else 0
        self._offset, self._values = ranges[-1][0], row
        self._counts_all = chunk.flat or len(ranges) == 1
        self._unseen = sum(stop - start for start, stop in ranges[:-1])  # bytes before the next header
        self._held = b""
        self._pages: deque[SavedPage] = deque()
        self._rows_by_index = {page.offset: page.length for page in index or () if page.length}
        self._doubtful_row: int | None = None
        self._unreadable = False

    def see(self, data: bytes) -> bytes:
        """Check the headers in `data`, the chunk's next bytes, and give the bytes that Arrow is to read.

        From a corrupt header on they are zeros, which Arrow refuses. It might believe the header itself.
        """
        if self._unreadable:
            return bytes(len(data))
        seen, at = self._held + data, self._unseen
        while at < len(seen) and self._offset < self.chunk.stop:
            try:
                page = _parse_header(seen, at, self._offset, self.chunk)
            except Damage as damage:
                more = len(seen) - at < min(_LONGEST_HEADER, self.chunk.stop - self._offset)
                if more and isinstance(damage, thrift.Incomplete):
                    break
                self._unreadable = True
                return data[: max(0, at - len(self._held))].ljust(len(data), b"\0")
            self._note(page)
            at += page.stop - page.offset
        self._held, self._unseen = seen[at:], max(0, at - len(seen))
        return data

    def _note(self, page: Page) -> None:
        if self._rows_by_index and self._rows_by_index.get(page.offset, 0) != page.length:
            self._doubtful_row, self._rows_by_index = self._values, {}
        if page.length and self.chunk.flat:
            self._first = self._first or page.offset
            self._pages.append([self._first, page.offset, self._values])
        self._offset, self._values = page.stop, self._values + page.length

    def check_total(self) -> None:
        """Raise unless the pages hold as many values as the footer says. Call it after all bytes have been seen."""
        if not self._unreadable:
            check_values(self.chunk, self._values)

    def check_rows(self, stop: int) -> None:
        """Raise unless the group's rows up to `stop`, which Arrow has decoded, may go out."""
        if self._doubtful_row is not None and self._doubtful_row < stop:
            self._doubtful_row = None
            if not count_ahead(self._file, self.chunk):
                raise Damage(f"a page header in {self.chunk.label} is corrupt: it disagrees with the page index")
            report_index(self._file, self.chunk, "it disagrees with the pages")
        complete = self._values == self.chunk.values
        if self._unreadable and self.chunk.flat and self._values < stop:
            raise Damage(f"a page header in {self.chunk.label} is corrupt")
        # Some writers count other bytes after the last page into the chunk's size.
        if stop == self.chunk.rows and self._counts_all and not (self._unreadable and complete):
            rest = sum(page.length for page in walk(self._file, self.chunk, self._offset))
            check_values(self.chunk, self._values + rest, ", so earlier rows of the group may be wrong too")

    def page_for(self, row: int) -> SavedPage | None:
        """The page from which a resume can reach `row`. Rows must be asked for in order."""
        while len(self._pages) > 1 and self._pages[1][2] <= row:
            self._pages.popleft()
        if self._pages and self._values == row:  # the next page, whose header is not read yet
            return [self._first, self._offset, row]
        return self._pages[0] if self._pages else None
