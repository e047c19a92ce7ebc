"""Reading the rows of a Parquet file's row groups in bounded memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.background import Task
from ..storage.file import FIRST_READ, File
from ..storage.ranges import Ranges
from .parquet_pages import Entry, PageSeeker
from .random_access import RandomAccess

_SMALL_GROUP = 2 << 20  # fetched in one go, even by a resume
_WORTH_SEEKING = 1 << 20  # bytes of one column before the wanted row
_BATCH_BYTES = 1 << 20
Span = tuple[int, int]


class Wanted(NamedTuple):
    group: int
    first_row: int
    """The file's number for the group's first row."""
    rows: range


class Groups:
    """Gives tables of the wanted rows, each with the file's number for its first row."""

    def __init__(self, file: File, footer: bytes, metadata: pq.FileMetaData, columns: Sequence[str]) -> None:
        self._file, self._footer, self._metadata, self._columns = file, footer, metadata, list(columns)
        self._leaves = _leaves_by_column(metadata)

    def tables(self, wanted: Sequence[Wanted]) -> Iterator[tuple[int, pa.Table]]:
        spans = [self._spans(want.group) for want in wanted]
        # Whole groups are fetched as one run, which hides the latency of many small columns. The first may
        # be a resume's, so it is whole only when small; a large one is streamed column by column.
        bounds = [_SMALL_GROUP, *[2 * self._file.pace.most_ahead] * len(wanted)]
        whole = [sum(stop - start for start, stop in group.values()) <= bound for group, bound in zip(spans, bounds)]
        run = Ranges(self._file, [span for group, fits in zip(spans, whole) if fits for span in sorted(group.values())])
        for want, group, fits in zip(wanted, spans, whole):
            if fits:
                run.start(sum(stop - start for start, stop in group.values()))
                held = {start: run.read(stop - start) for start, stop in sorted(group.values())}
                parts = [(0, self._batches(self._metadata, want.group, self._columns, partial(_slice_of, held)))]
            else:
                parts = self._streamed(want, group)
            yield from self._aligned(want, parts)

    def _spans(self, group: int) -> dict[int, Span]:
        spans, described = {}, self._metadata.row_group(group)
        for leaf in (leaf for name in self._columns for leaf in self._leaves[name]):
            chunk = described.column(leaf)
            start = min(at for at in (chunk.data_page_offset, chunk.dictionary_page_offset, self._file.size) if at)
            spans[leaf] = (start, min(start + chunk.total_compressed_size, self._file.size))
        return spans

    def _streamed(self, want: Wanted, spans: dict[int, Span]) -> list[tuple[int, Iterator[pa.RecordBatch]]]:
        skip, total = want.rows.start - want.first_row, self._metadata.row_group(want.group).num_rows
        entries: dict[str, Entry] = {}
        seekable = {
            name: leaves[0]
            for name in self._columns
            if len(leaves := self._leaves[name]) == 1
            and (spans[leaves[0]][1] - spans[leaves[0]][0]) * skip > _WORTH_SEEKING * total
        }
        if seekable:
            seeker, schema = PageSeeker(self._file, self._footer, want.group), self._metadata.schema
            flat = {leaf: not schema.column(leaf).max_repetition_level for leaf in seekable.values()}
            tasks = {
                name: Task(partial(seeker.enter, leaf, spans[leaf], skip, flat[leaf]), decodes=True)
                for name, leaf in seekable.items()
            }
            entries = {name: entry for name, task in tasks.items() if (entry := task.result())}
        parts = [
            (entry.row, self._batches(entry.metadata, 0, [name], _Chunks(self._file, [entry.ranges]).read))
            for name, entry in entries.items()
        ]
        if rest := [name for name in self._columns if name not in entries]:
            chunks = _Chunks(self._file, [[spans[leaf]] for name in rest for leaf in self._leaves[name]])
            parts.append((0, self._batches(self._metadata, want.group, rest, chunks.read)))
        return parts

    def _batches(
        self, metadata: pq.FileMetaData, group: int, columns: list[str], read: Callable[[int, int], bytes]
    ) -> Iterator[pa.RecordBatch]:
        described = self._metadata.row_group(0 if metadata is not self._metadata else group)
        size = max(16, min(4096, _BATCH_BYTES * described.num_rows // max(1, described.total_byte_size)))
        # pre_buffer would fetch the whole group before its first row.
        reader = pq.ParquetFile(
            RandomAccess(self._file, read),
            metadata=metadata,
            pre_buffer=False,
            buffer_size=FIRST_READ,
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

    def __init__(self, file: File, chunks: list[list[Span]]) -> None:
        self._by_next_offset = {ranges[0][0]: Ranges(file, ranges) for ranges in chunks}
        self._ends = {self._by_next_offset[r[0][0]]: r[0][0] + sum(b - a for a, b in r) for r in chunks}
        for ranges in self._by_next_offset.values():
            ranges.start(FIRST_READ)

    def read(self, start: int, stop: int) -> bytes:
        if start not in self._by_next_offset:
            return b""
        ranges = self._by_next_offset.pop(start)
        data = ranges.read(stop - start)
        if start + len(data) < self._ends[ranges]:
            self._by_next_offset[start + len(data)] = ranges
        return data.ljust(stop - start, b"\0")  # Arrow reads a little past the chunks of old writers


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
