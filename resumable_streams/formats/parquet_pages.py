"""Starting a column at a page inside a row group.

Arrow's reader cannot skip pages. So it is shown a footer in which the column chunk holds just its dictionary and
the pages from the wanted one on. The numbers are field ids in parquet.thrift.
"""

import copy
import io
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.file import File
from . import thrift

_FILE_ROWS, _FILE_GROUPS = 3, 4
_GROUP_CHUNKS, _GROUP_ROWS = 1, 3
_CHUNK_META, _CHUNK_INDEX_AT, _CHUNK_INDEX_SIZE = 3, 4, 5
_META_VALUES, _META_SIZE = 5, 7
_PAGE_TYPE, _PAGE_SIZE = 1, 3
_DATA_HEADER_BY_TYPE = {0: 5, 3: 8}
Page = list[int]  # the offset of its chunk's first data page, its own, and its first row in the group


class Entry(NamedTuple):
    """A way into a column chunk. Under `metadata`, the chunk is `ranges` end to end, from the first one's start."""

    metadata: pq.FileMetaData
    ranges: list[tuple[int, int]]
    row: int


def as_file(footer: bytes) -> pa.BufferReader:
    return pa.BufferReader(b"PAR1" + footer + len(footer).to_bytes(4, "little") + b"PAR1")


class PageSeeker:
    def __init__(self, file: File, footer: bytes, group: int) -> None:
        self._file = file
        self._footer = thrift.read(io.BytesIO(footer))
        groups = self._footer[_FILE_GROUPS][1]
        self._group = groups[1][group]
        groups[1] = [self._group]

    def enter(self, column: int, span: tuple[int, int], row: int, flat: bool, known: Page | None) -> Entry | None:
        """The entry at the page that holds `row`, or at a `known` one before it; None where pages cannot be skipped."""
        chunk = self._group[_GROUP_CHUNKS][1][1][column]
        if _CHUNK_INDEX_AT not in chunk and not flat:
            return None  # without an index, a page of a repeated column may start in the middle of a row
        first_page, offset, skipped = known or (0, 0, 0)
        pages = [] if known else self._indexed(chunk) if _CHUNK_INDEX_AT in chunk else self._walked(span)
        for page_offset, first_row, stop_row in pages:
            first_page, offset, skipped = first_page or page_offset, page_offset, first_row
            if stop_row > row:
                break
        if not skipped:
            return None
        footer = copy.deepcopy(self._footer)
        group = footer[_FILE_GROUPS][1][1][0]
        meta = group[_GROUP_CHUNKS][1][1][column][_CHUNK_META][1]
        meta[_META_SIZE][1] -= offset - first_page
        meta[_META_VALUES][1] -= skipped
        group[_GROUP_ROWS][1] -= skipped
        footer[_FILE_ROWS][1] = group[_GROUP_ROWS][1]
        return Entry(
            pq.read_metadata(as_file(thrift.write(footer))), [(span[0], first_page), (offset, span[1])], skipped
        )

    def _indexed(self, chunk: thrift.Struct) -> Iterator[tuple[int, int, int]]:
        start = chunk[_CHUNK_INDEX_AT][1]
        index = thrift.read(io.BytesIO(self._file.read(start, start + chunk[_CHUNK_INDEX_SIZE][1])))
        pages = [(page[1][1], page[3][1]) for page in index[1][1][1]]
        stops = [row for _, row in pages[1:]] + [self._group[_GROUP_ROWS][1]]
        return ((offset, row, stop) for (offset, row), stop in zip(pages, stops))

    def _walked(self, span: tuple[int, int]) -> Iterator[tuple[int, int, int]]:
        offset, row = span[0], 0
        while offset < span[1]:
            size, values = self._header(offset)
            if values:
                yield offset, row, row + values
            offset, row = offset + size, row + values

    def _header(self, offset: int) -> tuple[int, int]:
        for size in (12 << 10, 1 << 20):  # a header's statistics hold whole values
            if header := _parse_header(self._file.read(offset, offset + size)):
                return header
        raise ValueError("a page header does not end")


def _parse_header(data: bytes) -> tuple[int, int] | None:
    """The page's bytes with its header, and its values. None if the header goes on past `data`."""
    source = io.BytesIO(data)
    try:
        header = thrift.read(source)
    except IndexError:
        return None
    if header[_PAGE_SIZE][1] < 0:
        raise ValueError("a page has a negative size")
    field = _DATA_HEADER_BY_TYPE.get(header[_PAGE_TYPE][1])
    return source.tell() + header[_PAGE_SIZE][1], header[field][1][1][1] if field else 0


class PageWatcher:
    """Notes the pages of a flat column as its bytes go by. An anchor then names a page, and a resume need not
    walk the headers before it, which costs a request each in a file without a page index."""

    def __init__(self, ranges: list[tuple[int, int]], row: int) -> None:
        self._first = ranges[0][1] if len(ranges) > 1 else 0
        self._offset, self._row = ranges[-1][0], row
        self._unseen = sum(stop - start for start, stop in ranges[:-1])  # bytes before the next header
        self._held = b""
        self._pages: deque[Page] = deque()

    def see(self, data: bytes) -> None:
        data, self._unseen = self._held + data[self._unseen :], max(0, self._unseen - len(data))
        while data and (header := _parse_header(data)):
            size, values = header
            if values:
                self._first = self._first or self._offset
                self._pages.append([self._first, self._offset, self._row])
            self._offset, self._row = self._offset + size, self._row + values
            data, self._unseen = data[size:], max(0, size - len(data))
        self._held = data

    def page_for(self, row: int) -> Page | None:
        while len(self._pages) > 1 and self._pages[1][2] <= row:
            self._pages.popleft()
        if self._pages and self._row == row:  # the next page, whose header is not read yet
            return [self._first, self._offset, row]
        return self._pages[0] if self._pages else None
