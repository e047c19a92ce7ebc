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
    """Chunks as Arrow is to see them: in row group `group` of `metadata`, which starts at `row` of the real group."""

    metadata: pq.FileMetaData
    group: int
    chunks: Sequence[ColumnChunk]
    row: int = 0


class Decoder:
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

    def read(self, count: int) -> list[pa.RecordBatch]:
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
                batch.validate()
            batches.append(batch)
            count -= len(batch)
        return batches

    def tables(self, rows: range, step: int) -> Iterator[pa.Table]:
        """These rows of the group, in tables that end on multiples of `step`.

        Damage costs the whole table that it is met in. With fixed edges, a resume loses the same rows as any other run.
        """
        start = self._view.row
        while start < rows.stop:
            stop = min(rows.stop, (start // step + 1) * step)
            batches = self.read(stop - start)
            if sum(map(len, batches)) != stop - start:
                raise Damage(f"{self._what} is corrupt: it has fewer rows than the footer says")
            if stop > rows.start:
                yield pa.Table.from_batches(batches).slice(max(0, rows.start - start))
            start = stop


def decoded_at_once(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    """`tables`, all decoded on another thread from now on. An error comes after the tables before it."""

    def until_error() -> tuple[list[pa.Table], Exception | None]:
        decoded: list[pa.Table] = []
        try:
            decoded.extend(tables)
        except Exception as error:
            return decoded, error
        return decoded, None

    def when_done() -> Iterator[pa.Table]:
        decoded, error = task.result()
        yield from decoded
        if error:
            raise error

    task = Task(until_error, decodes=True)
    return when_done()
