"""Arrow IPC: the stream format by message offset, the file format by batch number."""

import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast

import pyarrow as pa

from ...storage.anchors import Mark
from ...storage.chunks import CHUNK, Damage
from ...storage.file import File
from ...storage.settings import Shard
from ...storage.stream import ByteStream
from ..arrow_errors import ArrowSource, decoding
from ..arrow_values import with_bytes_for_text
from ..base import Anchor, Extent, InferredFormat, Pace, Reader, Records, Shape
from ..random_access import RandomAccess, identify
from ..seeking import Entry, Seeker
from ..tables import TableReader
from .messages import END, FILE_MAGIC, Messages, Need, batch_starts, check_footer

_SLICE = 1 << 20  # bytes turned into Python rows at a time
_MOST_EXPANSION = 1 << 16  # neither lz4 nor zstd shrinks data by more than this factor
_ROW_BITS = 0xFFFFFFFF
_DATA = "the Arrow data"
# A request for the head of each batch takes longer than reading them all, if there are many small ones.
_FEW_BATCHES, _SMALL_BATCH = 64, 16 << 10


class ArrowStreamAnchor(Anchor):
    needs: list[Need]
    """The messages that a resume must read first: the schema, and every dictionary in force."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Arrow(TableReader):
    """A row's offset holds its batch number above bit 32, and its row in that batch below."""

    name: ClassVar[str] = "arrow"

    file_format: bool = False

    def infer(self, shard: Shard) -> InferredFormat:
        return {"file_format": File(shard, self.store).read(0, 6) == FILE_MAGIC}

    def with_inferred(self, inferred: InferredFormat) -> Reader:
        return replace(self, file_format=inferred.get("file_format", False))

    def splits(self, shard: Shard) -> bool:
        return self.file_format

    def shape(self, file: File, byte: int) -> Shape | None:
        identify(file, None)
        try:
            footer = max(CHUNK, file.size - check_footer(file))
            with decoding("the Arrow footer", source := RandomAccess(file)):
                batches = pa.ipc.open_file(source).num_record_batches
        except Damage as damage:
            raise file.damaged(0, str(damage)) from None
        shape = super().shape(file, byte)
        return shape and shape._replace(unit=file.size // batches, footer=footer, footer_memory=footer)

    def origin(self, offset: int) -> dict[str, int]:
        return {"batch": offset >> 32, "offset": offset & _ROW_BITS}

    def offset_of(self, offset: int, batch: int | None) -> int | None:
        return None if batch is None or offset > _ROW_BITS else (batch << 32) + offset

    def offsets_of(self, file: File, extent: Extent) -> range:
        with decoding("the Arrow footer", source := RandomAccess(file)):
            reader = pa.ipc.open_file(source)
        if not (shares := list(filter(None, _shares_of_batches(extent, reader.num_record_batches).values()))):
            return range(0)

        def offset(edge: int) -> int:
            number, part = edge >> 32, edge & _ROW_BITS
            rows = _decoded(partial(reader.get_batch, number), source, file).num_rows if part else 0
            return (number << 32) + (rows * part >> 32)

        return range(offset(shares[0].start), offset(shares[-1].stop))

    def seeker(self, file: File) -> Seeker | None:
        is_file = file.read(0, len(FILE_MAGIC)) == FILE_MAGIC
        return Seeker(_entry_in_file if is_file else _StreamWalk(file).enter, gap=_ROW_BITS // 2)

    def place(self, offset: int) -> str:
        return f"batch {offset >> 32:,}, row {offset & _ROW_BITS:,}"

    def offset_at(self, anchor: Anchor) -> int:
        return (anchor["batch"] << 32) + anchor["row"]

    def cost(self, shard: Shard) -> str:
        return "seeks to a record batch: that batch and its dictionaries are fetched and held, per open file"

    def read_tables(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        is_file = "offset" not in anchor if anchor else file.head().startswith(FILE_MAGIC)
        if is_file:
            yield from self._read_batches(file, extent, anchor)
        elif not extent.lo:
            yield from self._read_messages(file, cast(ArrowStreamAnchor | None, anchor))

    def _slices(
        self,
        file: File,
        batch: pa.RecordBatch,
        rows: range,
        here: Anchor,
        after: Anchor | None,
        byte_after: Callable[[int], int],
    ) -> Iterator[Records]:
        """`byte_after` gives `Records.consumed` for a number of the batch's rows."""
        whole = self._checked(batch)
        step = max(1, min(4096, _SLICE * len(whole) // max(1, whole.nbytes)))
        base = here["batch"] << 32

        def anchor_at(offset: int) -> Anchor:
            return {**here, "row": offset - base}

        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            offsets, anchor = range(base + start, base + stop), after if stop == rows.stop else anchor_at(base + stop)
            table = whole.slice(start, stop - start)
            yield from self.table_records(file, table, offsets, anchor_at, anchor, byte_after(stop))

    def _checked(self, batch: pa.RecordBatch) -> pa.Table:
        """The wanted columns. Arrow trusts a batch's offsets, so a corrupt one that is not validated can crash it."""
        with decoding(_DATA):
            batch.validate()
            names = batch.schema.names
        table = pa.Table.from_batches([batch]).select(self.columns_to_read(names))
        for name, column in zip(table.column_names, table.columns):
            # Text that is not UTF-8 spoils only its own row, and is found when that row is made.
            kind = column.type if self.rules == 1 else with_bytes_for_text(column.type)
            with decoding(f"column {name!r}"):
                column.chunk(0).view(kind).validate(full=True)
        return table

    def _read_batches(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        mark, source = _checked_mark(file, anchor), RandomAccess(file)
        with decoding("the Arrow footer", source):
            reader = pa.ipc.open_file(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        count, whole = reader.num_record_batches, extent._replace(first=0, stop=None)
        shares = _shares_of_batches(extent, count)
        batches = sum(map(len, shares.values())) / (1 << 32)
        first = anchor["batch"] if anchor else 0
        numbers = [number for number, share in shares.items() if share and number >= first]
        if not numbers:
            return
        begins, size = min(share.start for share in shares.values() if share) / (1 << 32), batches * file.size / count
        if not anchor:
            yield Records([], {"mark": mark, "batch": numbers[0], "row": 0}, extent.lo, pace=Pace(0, 1, size))
        for number in numbers:
            batch, share = _decoded(partial(reader.get_batch, number), source, file), shares[number]
            start, stop = (batch.num_rows * (edge - (number << 32)) >> 32 for edge in (share.start, share.stop))
            if anchor and number == anchor["batch"]:
                start = max(start, anchor["row"])
            after: Anchor | None = None if number == numbers[-1] else {"mark": mark, "batch": number + 1, "row": 0}
            here: Anchor = {"mark": mark, "batch": number}
            byte_after = partial(_byte_in_file, whole, number, count, batch.num_rows)
            pace = Pace((number << 32) - (number - begins) * batch.num_rows, batches * batch.num_rows, size)
            for records in self._slices(file, batch, range(start, stop), here, after, byte_after):
                yield records._replace(pace=pace)

    def _read_messages(self, file: File, anchor: ArrowStreamAnchor | None) -> Iterator[Records]:
        stream = ByteStream(file, anchor or {"offset": 0}, file.size)
        source = Messages(stream, anchor["needs"] if anchor else [])
        with decoding(_DATA, source):
            reader = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))

        def anchor_before(batch: int) -> ArrowStreamAnchor:
            return {**stream.anchor(stream.offset), "needs": source.needs, "batch": batch, "row": 0}

        here = anchor or anchor_before(0)
        if not anchor:
            yield Records([], here, 0)
        while (batch := _decoded(partial(next, reader, None), source, file)) is not None:
            after = anchor_before(here["batch"] + 1)
            following = stream.peek(len(END))
            if following == bytes(len(END)) and self.rules > 1:  # the zeros may begin among this batch's values
                raise Damage(f"the Arrow stream is corrupt: it is zeroed at byte {stream.offset:,}, or from before it")
            last = stream.offset == file.size - len(END) and following == END
            rows = range(here["row"], batch.num_rows)
            byte_after = partial(_byte_between, here["offset"], stream.offset, batch.num_rows)
            yield from self._slices(file, batch, rows, here, None if last else after, byte_after)
            here = after


def _checked_mark(file: File, anchor: Anchor | None) -> Mark:
    """A file that is entered many times fetches and checks its footer once."""
    if not (known := file.known):
        mark = identify(file, anchor)
        check_footer(file)
        return mark
    with known.lock:
        if known.footer is None:
            identify(file, anchor)
            tail = file.read(max(0, min(check_footer(file), file.size - CHUNK)), file.size)
            known.keep_footer(tail, len(tail))
    file.hold_tail(cast(bytes, known.footer))
    return identify(file, anchor)


def _shares_of_batches(extent: Extent, count: int) -> dict[int, range]:
    """Only reading a batch tells how many rows it has. So each of the `count` batches counts as 2**32 rows when the
    file is divided among extents, and an extent's share is scaled to the real number afterwards."""
    whole, size = extent._replace(first=0, stop=None), extent.shard.size
    near = range(count * extent.lo // size, min(count, count * extent.hi // size + 1))
    return {number: whole.rows_of(number << 32, number + 1 << 32, count << 32) for number in near}


def _entry_in_file(first: int, last: int) -> Entry:
    return Entry({"mark": None, "batch": first >> 32, "row": first & _ROW_BITS})


class _StreamWalk:
    """A stream has no index, but the head of each message tells where the next one starts."""

    def __init__(self, file: File) -> None:
        self._is_remote, self._batches = file.backend.remote, enumerate(batch_starts(file))
        self._entry, self._reached = Entry(), -1

    def enter(self, first: int, last: int) -> Entry | None:
        with suppress(Damage):  # reading on from the last sound batch will report it
            while self._reached < first >> 32 and (found := next(self._batches, None)):
                number, (start, needs) = found
                if self._is_remote and number > _FEW_BATCHES and start < number * _SMALL_BATCH:
                    return None
                self._entry = Entry(ArrowStreamAnchor(offset=start, needs=needs, batch=number, row=0))
                self._reached = number
        return self._entry


def _byte_in_file(extent: Extent, batch: int, batches: int, batch_rows: int, rows: int) -> int:
    return extent.byte_after((batch << 32) + -(-(rows << 32) // batch_rows), batches << 32)


def _byte_between(start: int, stop: int, batch_rows: int, rows: int) -> int:
    return start + (stop - start) * rows // batch_rows


def _decoded(read: Callable[[], pa.RecordBatch], source: ArrowSource, file: File) -> pa.RecordBatch:
    try:
        with decoding(_DATA, source):
            return read()
    except MemoryError as error:
        asked = re.search(r"alloc of size (\d+)", str(error))
        if "overflow" in str(error) or (asked and int(asked[1]) > _MOST_EXPANSION * file.size):
            raise Damage(f"{_DATA} is corrupt: a buffer claims more bytes than this file can hold") from None
        raise
