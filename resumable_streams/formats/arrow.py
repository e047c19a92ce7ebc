"""Arrow IPC: the stream format by message offset, the file format by batch number."""

import io
import struct
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import pyarrow as pa

from ..storage.file import File
from ..storage.settings import Shard
from ..storage.stream import ByteStream
from .base import Anchor, Cast, Piece, Reader, Records, rows_of
from .random_access import RandomAccess, identify

_FILE_MAGIC = b"ARROW1"
_END = b"\xff\xff\xff\xff\0\0\0\0"
_DICTIONARY, _BATCH = 2, 3  # MessageHeader in Arrow's Message.fbs
_SLICE = 1 << 20  # bytes turned into Python rows at a time


@dataclass(frozen=True, kw_only=True, eq=False)
class Arrow(Reader):
    """A row's offset holds its batch number above bit 32, and its row in that batch below."""

    name: ClassVar[str] = "arrow"

    cast: Cast
    file_format: bool = False

    def learn(self, shard: Shard) -> dict[str, Any]:
        return {"file_format": File(shard, self.store).read(0, 6) == _FILE_MAGIC}

    def knowing(self, facts: dict[str, Any]) -> Reader:
        return replace(self, file_format=facts.get("file_format", False))

    def splits(self, shard: Shard) -> bool:
        return self.file_format

    def origin(self, offset: int) -> dict[str, int]:
        return {"batch": offset >> 32, "offset": offset & 0xFFFFFFFF}

    def cost(self, shard: Shard) -> str:
        return "seeks to a record batch: that batch and its dictionaries are fetched and held, per open file"

    def read_file(self, file: File, piece: Piece, anchor: Anchor | None) -> Iterator[Records]:
        is_file = "offset" not in anchor if anchor else file.keep(0, 6) == _FILE_MAGIC
        try:
            if is_file:
                yield from self._read_batches(file, piece, anchor)
            elif not piece.lo:
                yield from self._read_messages(file, anchor)
        except (pa.ArrowException, OSError, struct.error) as error:
            raise file.damaged(
                (anchor or {}).get("offset", 0), f"the Arrow data after this is corrupt ({error})"
            ) from None

    def _slices(
        self, batch: pa.RecordBatch, rows: range, here: Anchor, after: Anchor | None, consumed: int
    ) -> Iterator[Records]:
        batch.validate(full=True)
        step = max(1, min(4096, _SLICE * len(batch) // max(1, batch.nbytes)))
        for start in rows[::step]:
            stop = min(start + step, rows.stop)
            table = pa.Table.from_batches([batch.slice(start, stop - start)])
            base = here["batch"] << 32
            yield Records(
                rows_of(table if self.schema is None else self.cast(table, self.schema)),
                after if stop == rows.stop else {**here, "row": stop},
                consumed,
                lambda offsets=range(base + start, base + stop): offsets,  # type: ignore[misc]
            )

    def _read_batches(self, file: File, piece: Piece, anchor: Anchor | None) -> Iterator[Records]:
        mark = identify(file, anchor)
        reader = pa.ipc.open_file(RandomAccess(file), options=pa.ipc.IpcReadOptions(use_threads=False))
        # Batches stand for equal parts of the file: only reading one tells how many rows it has.
        count, whole = reader.num_record_batches, piece._replace(first=0, stop=None)
        shares = {number: whole.rows_of(number << 32, number + 1 << 32, count << 32) for number in range(count)}
        numbers = [number for number, share in shares.items() if share and number >= (anchor or {}).get("batch", 0)]
        if numbers and not anchor:
            yield Records([], {"mark": mark, "batch": numbers[0], "row": 0}, piece.lo)
        for number in numbers:
            batch, share = reader.get_batch(number), shares[number]
            start, stop = (len(batch) * (edge - (number << 32)) >> 32 for edge in (share.start, share.stop))
            if anchor and number == anchor["batch"]:
                start = max(start, anchor["row"])
            after = None if number == numbers[-1] else {"mark": mark, "batch": number + 1, "row": 0}
            here = {"mark": mark, "batch": number}
            yield from self._slices(batch, range(start, stop), here, after, file.size * (number + 1) // count)

    def _read_messages(self, file: File, anchor: Anchor | None) -> Iterator[Records]:
        stream = ByteStream(file, anchor or {"offset": 0}, file.size)
        source = _Messages(stream, anchor["needs"] if anchor else [])
        reader = pa.ipc.open_stream(source, options=pa.ipc.IpcReadOptions(use_threads=False))
        here = anchor or {**stream.anchor(stream.offset), "needs": source.needs, "batch": 0, "row": 0}
        if not anchor:
            yield Records([], here, 0)
        for batch in reader:
            after = {**stream.anchor(stream.offset), "needs": source.needs, "batch": here["batch"] + 1, "row": 0}
            last = stream.offset == file.size - len(_END) and stream.peek(len(_END)) == _END
            yield from self._slices(batch, range(here["row"], len(batch)), here, None if last else after, stream.offset)
            here = after


class _Messages(io.RawIOBase):
    """An IPC stream that starts with the messages in `needs` and goes on from where `stream` is.

    `needs` holds [start, stop, dictionary id] for the schema and for every dictionary message in force.
    """

    def __init__(self, stream: ByteStream, needs: list[list[Any]]) -> None:
        self._stream, self.needs = stream, needs
        self._pending = io.BytesIO(b"".join(stream.file.read(start, stop) for start, stop, _ in needs))

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size and not (data := self._pending.read(size)):
            self._pending = io.BytesIO(self._next_message())
            data = self._pending.read(size)
        return data if size else b""

    def _next_message(self) -> bytes:
        start = self._stream.offset
        prefix = self._read(4)
        prefix += self._read(4) if prefix == b"\xff" * 4 else b""
        metadata = self._read(int.from_bytes(prefix[-4:], "little"))
        if not metadata:
            return prefix
        message = _follow(metadata, 0)
        body = self._read(_scalar(metadata, message, 3, "<q"))
        kind = _scalar(metadata, message, 1, "<B")
        if kind != _BATCH:
            identity, needs = None, self.needs
            if kind == _DICTIONARY:
                header = _follow(metadata, _field(metadata, message, 2))
                identity = _scalar(metadata, header, 0, "<q")
                if not _scalar(metadata, header, 2, "<B"):  # a replacement, not a delta
                    needs = [need for need in needs if need[2] != identity]
            self.needs = [*needs, [start, self._stream.offset, identity]]
        return b"".join([prefix, metadata, body])

    def _read(self, size: int) -> bytes:
        stream = self._stream
        # Arrow takes a cut at a message boundary for the end, so the end marker is required.
        if stream.offset + size > stream.file.size:
            raise stream.file.damaged(stream.offset, "the Arrow stream is cut off, or its writer was never closed")
        return stream.read(size)


def _follow(buffer: bytes, at: int) -> int:
    return at + int(struct.unpack_from("<I", buffer, at)[0])


def _field(buffer: bytes, table: int, index: int) -> int:
    """Where a flatbuffer table keeps a field; 0 when it has its default."""
    layout = table - struct.unpack_from("<i", buffer, table)[0]
    if 4 + 2 * index >= struct.unpack_from("<H", buffer, layout)[0]:
        return 0
    offset = int(struct.unpack_from("<H", buffer, layout + 4 + 2 * index)[0])
    return offset and table + offset


def _scalar(buffer: bytes, table: int, index: int, code: str) -> int:
    at = _field(buffer, table, index)
    return at and int(struct.unpack_from(code, buffer, at)[0])
