"""Decoding column chunks with Arrow, in tables whose edges do not depend on where the reading began."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Literal, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ...storage.background import Task
from ...storage.chunks import Damage
from ...storage.file import File
from ..arrow_errors import decoding
from ..random_access import RandomAccess
from .footer import ColumnChunk

ReadRange = Callable[[int, int], bytes]
When = Literal["as needed", "at once", "in background"]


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


_Outcome = tuple[deque[_Decoded], Exception | None]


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

    def tables(self, rows: range, step: int, when: When = "as needed") -> Iterator[pa.Table]:
        """These rows of the group, in tables that end on multiples of `step`.

        Damage loses the whole table in which it is met. Fixed edges make a resume lose the same rows as any other run.
        Arrow's reader holds several times the bytes of a page, so a small group takes less memory if all of it is
        decoded at once: when its first table is asked for, or in the background from now on.
        """
        decoded = self._decode(rows.stop, step)
        if when != "as needed":
            job = partial(self._until_error, decoded)
            decoded = _when_done(Task(job, decodes=True).result if when == "in background" else job)
        return self._checked(decoded, rows.start)

    def _until_error(self, parts: Iterator[_Decoded]) -> _Outcome:
        decoded: deque[_Decoded] = deque()
        try:
            decoded.extend(parts)
        except Exception as error:
            return decoded, error
        del self._reader, self._source
        self._batches = None
        return decoded, None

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


def _when_done(outcome: Callable[[], _Outcome]) -> Iterator[_Decoded]:
    """An error is raised after the parts before it."""
    decoded, error = outcome()
    while decoded:
        yield decoded.popleft()
    if error:
        raise error
