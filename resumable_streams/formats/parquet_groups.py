"""Reading the rows of a Parquet file's row groups in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.background import Task
from ..storage.file import FIRST_READ, File
from ..storage.ranges import Ranges
from .parquet_pages import Entry, Page, PageSeeker, PageWatcher
from .random_access import RandomAccess

_SMALL_GROUP = 2 << 20  # fetched in one go, even by a resume
_WORTH_SEEKING = 1 << 20  # bytes of one column before the wanted row
_BATCH_BYTES = 1 << 20
_GROUPS_AHEAD = 2  # decoded side by side
_MOST_DECODED = 32 << 20
Span = tuple[int, int]
Pages = dict[str, Page]  # by the number of the leaf column


class Wanted(NamedTuple):
    group: int
    first_row: int
    """The file's number for the group's first row."""
    rows: range


class Groups:
    """Gives tables of the wanted rows, each with the file's number for its first row and the pages that follow it."""

    def __init__(self, file: File, footer: bytes, metadata: pq.FileMetaData, columns: Sequence[str]) -> None:
        self._file, self._footer, self._metadata, self._columns = file, footer, metadata, list(columns)
        self._leaves = _leaves_by_column(metadata)
        self._watchers: dict[int, PageWatcher] = {}

    def tables(self, wanted: Sequence[Wanted], known: Pages) -> Iterator[tuple[int, pa.Table, Pages]]:
        spans = [self._spans(want.group) for want in wanted]
        # Whole groups are fetched as one run, which hides the latency of many small columns. The first may
        # be a resume's, so it is whole only when small; a large one is streamed column by column.
        bounds = [_SMALL_GROUP, *[2 * self._file.pace.most_ahead] * len(wanted)]
        whole = [sum(stop - start for start, stop in group.values()) <= bound for group, bound in zip(spans, bounds)]
        run = Ranges(self._file, [span for group, fits in zip(spans, whole) if fits for span in sorted(group.values())])
        started: dict[int, Iterator[pa.RecordBatch]] = {}
        for number, want in enumerate(wanted):
            self._watchers = {}
            ahead = _GROUPS_AHEAD if self._file.pace.flowing and self._file.pace.alone else 0
            for later in takewhile(whole.__getitem__, range(number, min(len(wanted), number + 1 + ahead))):
                if later not in started:
                    started[later] = self._whole(wanted[later].group, spans[later], run, eagerly=bool(ahead))
            if whole[number]:
                parts = [(0, started.pop(number))]
            else:
                parts = self._streamed(
                    want, spans[number], known if not number and want.rows.start > want.first_row else {}
                )
            for row, table in self._aligned(want, parts):
                after = row + len(table) - want.first_row
                pages = {str(leaf): watcher.page_for(after) for leaf, watcher in self._watchers.items()}
                yield row, table, {leaf: page for leaf, page in pages.items() if page and page[2]}

    def _whole(self, group: int, spans: dict[int, Span], run: Ranges, eagerly: bool) -> Iterator[pa.RecordBatch]:
        run.start(sum(stop - start for start, stop in spans.values()))
        held = {start: run.read(stop - start) for start, stop in sorted(spans.values())}
        batches = self._batches(self._metadata, group, self._columns, partial(_slice_of, held), buffer_size=0)
        small = self._metadata.row_group(group).total_byte_size <= _MOST_DECODED
        return _when_done(Task(partial(_until_error, batches), decodes=True)) if eagerly and small else batches

    def _spans(self, group: int) -> dict[int, Span]:
        spans, described = {}, self._metadata.row_group(group)
        for leaf in (leaf for name in self._columns for leaf in self._leaves[name]):
            chunk = described.column(leaf)
            start = min(at for at in (chunk.data_page_offset, chunk.dictionary_page_offset, self._file.size) if at)
            spans[leaf] = (start, min(start + chunk.total_compressed_size, self._file.size))
        return spans

    def _streamed(
        self, want: Wanted, spans: dict[int, Span], known: Pages
    ) -> list[tuple[int, Iterator[pa.RecordBatch]]]:
        skip, total = want.rows.start - want.first_row, self._metadata.row_group(want.group).num_rows
        entries: dict[str, Entry] = {}
        seekable = {
            name: leaves[0]
            for name in self._columns
            if len(leaves := self._leaves[name]) == 1
            and (spans[leaves[0]][1] - spans[leaves[0]][0]) * skip > _WORTH_SEEKING * total
        }
        if seekable:
            seeker = PageSeeker(self._file, self._footer, want.group)
            tasks = {
                name: Task(
                    partial(seeker.enter, leaf, spans[leaf], skip, self._is_flat(leaf), known.get(str(leaf))),
                    decodes=True,
                )
                for name, leaf in seekable.items()
            }
            entries = {name: entry for name, task in tasks.items() if (entry := task.result())}
        parts = [
            (
                entry.row,
                self._batches(entry.metadata, 0, [name], self._chunks({seekable[name]: entry.ranges}, entry.row)),
            )
            for name, entry in entries.items()
        ]
        if rest := [name for name in self._columns if name not in entries]:
            chunks = self._chunks({leaf: [spans[leaf]] for name in rest for leaf in self._leaves[name]}, 0)
            parts.append((0, self._batches(self._metadata, want.group, rest, chunks)))
        return parts

    def _is_flat(self, leaf: int) -> bool:
        column = self._metadata.schema.column(leaf)
        return not column.max_repetition_level and self._leaves.get(column.path) == [leaf]

    def _chunks(self, chunks: dict[int, list[Span]], row: int) -> Callable[[int, int], bytes]:
        for leaf, ranges in chunks.items():
            if self._is_flat(leaf) and ranges[-1][1] - ranges[0][0] > _WORTH_SEEKING:
                self._watchers[leaf] = PageWatcher(ranges, row)
        return _Chunks(self._file, [(ranges, self._watchers.get(leaf)) for leaf, ranges in chunks.items()]).read

    def _batches(
        self,
        metadata: pq.FileMetaData,
        group: int,
        columns: list[str],
        read: Callable[[int, int], bytes],
        buffer_size: int = FIRST_READ,
    ) -> Iterator[pa.RecordBatch]:
        described = self._metadata.row_group(0 if metadata is not self._metadata else group)
        size = max(16, min(4096, _BATCH_BYTES * described.num_rows // max(1, described.total_byte_size)))
        # pre_buffer would fetch the whole group before its first row.
        reader = pq.ParquetFile(
            RandomAccess(self._file, read),
            metadata=metadata,
            pre_buffer=False,
            buffer_size=buffer_size,
            page_checksum_verification=True,
        ).reader
        leaves = [leaf for name in columns for leaf in self._leaves[name]]
        batches: Iterator[pa.RecordBatch] = reader.iter_batches(size, [group], leaves, use_threads=False)
        return batches

    def _aligned(
        self, want: Wanted, parts: list[tuple[int, Iterator[pa.RecordBatch]]]
    ) -> Iterator[tuple[int, pa.Table]]:
        """Join sets of columns that start at different rows."""
        row = want.rows.start
        sources = [_from_row(batches, row - want.first_row - first) for first, batches in parts]
        held: list[pa.RecordBatch | None] = [None] * len(parts)
        while row < want.rows.stop:
            batches = [batch if batch else next(source, None) for batch, source in zip(held, sources)]
            present = [batch for batch in batches if batch is not None]
            if len(present) < len(batches):
                raise ValueError(f"row group {want.group} has fewer rows than the footer says")
            size = min(want.rows.stop - row, *map(len, present))
            fields = [field for batch in present for field in batch.schema]
            arrays = [column[:size] for batch in present for column in batch.columns]
            yield row, pa.Table.from_arrays(arrays, schema=pa.schema(fields)).select(self._columns)
            held, row = [batch.slice(size) for batch in present], row + size


class _Chunks:
    """Serves Arrow's reads of several column chunks, each from a read-ahead of its own."""

    def __init__(self, file: File, chunks: list[tuple[list[Span], PageWatcher | None]]) -> None:
        self._by_next_offset = {}
        for spans, watcher in chunks:
            (ranges := Ranges(file, spans)).start(1)
            end = spans[0][0] + sum(stop - start for start, stop in spans)
            self._by_next_offset[spans[0][0]] = (ranges, end, watcher)

    def read(self, start: int, stop: int) -> bytes:
        if start not in self._by_next_offset:
            return b""
        ranges, end, watcher = chunk = self._by_next_offset.pop(start)
        data = ranges.read(stop - start)
        if watcher:
            watcher.see(data)
        if start + len(data) < end:
            self._by_next_offset[start + len(data)] = chunk
        return data.ljust(stop - start, b"\0")  # Arrow reads a little past the chunks of old writers


def _until_error(batches: Iterator[pa.RecordBatch]) -> tuple[list[pa.RecordBatch], Exception | None]:
    decoded: list[pa.RecordBatch] = []
    try:
        decoded.extend(batches)
    except Exception as error:  # raised after the batches before it, as it would be without decoding ahead
        return decoded, error
    return decoded, None


def _when_done(task: Task[tuple[list[pa.RecordBatch], Exception | None]]) -> Iterator[pa.RecordBatch]:
    batches, error = task.result()
    yield from batches
    if error:
        raise error


def _slice_of(held: dict[int, bytes], start: int, stop: int) -> bytes:
    origin = max(offset for offset in held if offset <= start)
    return held[origin][start - origin : stop - origin].ljust(stop - start, b"\0")


def _from_row(batches: Iterator[pa.RecordBatch], skip: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        if skip < len(batch):
            yield batch.slice(max(0, skip))
        skip -= len(batch)


def _leaves_by_column(metadata: pq.FileMetaData) -> dict[str, list[int]]:
    reader = pq.ParquetFile(pa.BufferReader(b""), metadata=metadata).reader
    leaves: dict[str, list[int]] = {}
    for leaf, path in enumerate(reader.column_paths):
        leaves.setdefault(path[0], []).append(leaf)
    return leaves
