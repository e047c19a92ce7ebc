"""Decoding column chunks with Arrow, in tables whose edges do not depend on where the reading began."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.background import Task
from ..storage.chunks import Damage
from ..storage.file import File
from .arrow_errors import decoding
from .parquet_footer import ColumnChunk
from .random_access import RandomAccess

ReadRange = Callable[[int, int], bytes]


class View(NamedTuple):
    """The column chunks that a `Decoder` reads: those in row group `group` of `metadata`.

    After a seek, `metadata` is an edited footer, and its group begins at `row` of the file's real group.
    """

    metadata: pq.FileMetaData
    group: int
    chunks: Sequence[ColumnChunk]
    row: int = 0


class _Decoded(NamedTuple):
    rows: range
    batches: list[pa.RecordBatch]
    """Not yet validated."""


class Decoder:
    """Decodes the chunks of one `View`, whose bytes come from `read`."""

    def __init__(self, file: File, view: View, read: ReadRange, buffer_size: int) -> None:
        self._file = file
        self._source = RandomAccess(file, read)
        chunks = sorted(view.chunks, key=lambda chunk: chunk.leaf)
        self._what = chunks[0].label if len(chunks) == 1 else f"row group {chunks[0].group}"
        with decoding(self._what, self._source):
            # pre_buffer would fetch the whole group before its first row.
            self._reader = pq.ParquetFile(
                self._source,
                metadata=view.metadata,
                pre_buffer=False,
                buffer_size=buffer_size,
                page_checksum_verification=True,
            ).reader
        self._view, self._leaves = view, [chunk.leaf for chunk in chunks]
        self._batches: Iterator[pa.RecordBatch] | None = None

    def count_rows(self, most: int) -> int:
        """Decode up to `most` rows, and give their number."""
        batches = self._next_batches(most)
        self._validate(batches)
        return sum(map(len, batches))

    def _next_batches(self, count: int) -> list[pa.RecordBatch]:
        """The next `count` rows, or those that are left."""
        batches = []
        while count > 0:
            self._file.check_open()
            with decoding(self._what, self._source):
                if self._batches is None:
                    self._batches = self._reader.iter_batches(count, [self._view.group], self._leaves, False)
                self._reader.set_batch_size(count)
                batch = next(self._batches, None)
            if batch is None:
                break
            batches.append(batch)
            count -= len(batch)
        return batches

    def tables(self, rows: range, step: int, *, in_background: bool = False) -> Iterator[pa.Table]:
        """These rows of the group, in tables that end on multiples of `step`.

        Damage loses the whole table in which it is met. Fixed edges make a resume lose the same rows as any other run.
        With `in_background`, another thread starts to decode all the rows now.
        """
        decoded = self._decode(rows.stop, step)
        return self._checked(_in_background(decoded) if in_background else decoded, rows.start)

    def _decode(self, end: int, step: int) -> Iterator[_Decoded]:
        # This makes as few calls to Arrow as it can: on another thread, each one ends in a wait for the GIL.
        start = self._view.row
        while start < end:
            stop = min(end, (start // step + 1) * step)
            batches = self._next_batches(stop - start)
            if sum(map(len, batches)) != stop - start:
                raise Damage(f"{self._what} is corrupt: it has fewer rows than the footer says")
            yield _Decoded(range(start, stop), batches)
            start = stop

    def _checked(self, decoded: Iterator[_Decoded], first: int) -> Iterator[pa.Table]:
        for rows, batches in decoded:
            self._validate(batches)
            if rows.stop > first:
                table = pa.Table.from_batches(batches)
                yield table.slice(first - rows.start) if first > rows.start else table

    def _validate(self, batches: list[pa.RecordBatch]) -> None:
        with decoding(self._what):
            for batch in batches:
                batch.validate()


def _in_background(parts: Iterator[_Decoded]) -> Iterator[_Decoded]:
    """`parts`, which another thread starts to decode now. An error is raised after the parts before it."""

    def until_error() -> tuple[list[_Decoded], Exception | None]:
        decoded: list[_Decoded] = []
        try:
            decoded.extend(parts)
        except Exception as error:
            return decoded, error
        return decoded, None

    def when_done() -> Iterator[_Decoded]:
        decoded, error = task.result()
        yield from decoded
        if error:
            raise error

    task = Task(until_error, decodes=True)
    return when_done()
