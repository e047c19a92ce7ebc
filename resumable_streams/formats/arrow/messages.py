"""The framing of Arrow IPC: the messages of a stream, and the footer of a file.

The numbers are field indices in Arrow's Message.fbs and File.fbs.
"""

import io
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import cast

from ...storage.chunks import Damage
from ...storage.file import File
from ...storage.stream import ByteStream
from ..arrow_errors import ArrowSource

FILE_MAGIC = b"ARROW1"
END = b"\xff\xff\xff\xff\0\0\0\0"
_MESSAGE_KIND, _MESSAGE_HEADER, _MESSAGE_BODY_SIZE = 1, 2, 3
_DICTIONARY, _BATCH = 2, 3  # kinds of message
_DICTIONARY_ID, _DICTIONARY_IS_DELTA = 0, 2
_FOOTER_BLOCK_LISTS = (2, 3)  # dictionaries and batches
_BLOCK = struct.Struct("<qi4xq")  # offset, size of the metadata, size of the body
_MOST_PADDING = 64
_USUAL_HEAD = 1024

Need = list[int | None]
"""`[start, stop, dictionary id]` of a message that later batches depend on. The schema's message has no id."""


class Messages(ArrowSource):
    """An IPC stream that starts with the messages in `needs` and goes on from where `stream` is."""

    def __init__(self, stream: ByteStream, needs: list[Need]) -> None:
        self._stream, self.needs = stream, needs
        messages = (stream.file.read(cast(int, start), cast(int, stop)) for start, stop, _ in needs)
        self._pending = io.BytesIO(b"".join(messages))

    def fetch(self, size: int) -> bytes:
        if size and not (data := self._pending.read(size)):
            self._pending = io.BytesIO(self._next_message())
            data = self._pending.read(size)
        return data if size else b""

    def _next_message(self) -> bytes:
        start = self._stream.offset
        prefix = self._read(4)
        prefix += self._read(4) if prefix == END[:4] else b""
        metadata = self._read(int.from_bytes(prefix[-4:], "little"))
        if not metadata:
            # Old writers end a stream with four zeros, so Arrow would take any zeroed stretch for the end.
            if self._stream.offset < self._stream.file.size:
                raise Damage(f"the Arrow stream ends at byte {start:,} but the file goes on; it may be zeroed there")
            return prefix
        body = self._read(_body_size(metadata))
        self.needs = _needs_after(self.needs, metadata, start, self._stream.offset)
        return b"".join([prefix, metadata, body])

    def _read(self, size: int) -> bytes:
        # Arrow takes a cut at a message boundary for the end, so the end marker is required.
        if not 0 <= size <= self._stream.file.size - self._stream.offset:
            raise Damage("the Arrow stream is cut off or corrupt, or its writer was never closed")
        return self._stream.read(size)


def _body_size(metadata: bytes) -> int:
    return _scalar(metadata, _follow(metadata, 0), _MESSAGE_BODY_SIZE, "<q")


def _kind(metadata: bytes) -> int:
    return _scalar(metadata, _follow(metadata, 0), _MESSAGE_KIND, "<B")


def _needs_after(needs: list[Need], metadata: bytes, start: int, stop: int) -> list[Need]:
    kind, identity = _kind(metadata), None
    if kind == _BATCH:
        return needs
    if kind == _DICTIONARY:
        header = _follow(metadata, _field(metadata, _follow(metadata, 0), _MESSAGE_HEADER))
        identity = _scalar(metadata, header, _DICTIONARY_ID, "<q")
        if not _scalar(metadata, header, _DICTIONARY_IS_DELTA, "<B"):
            needs = [need for need in needs if need[2] != identity]
    return [*needs, [start, stop, identity]]


def batch_starts(file: File) -> Iterator[tuple[int, list[Need]]]:
    """Where each batch of a stream starts, and what it depends on. Only the head of each message is read."""
    needs: list[Need] = []
    start = 0
    while head := file.read(start, start + _USUAL_HEAD):
        prefix = 8 if head.startswith(END[:4]) else 4
        if not (size := _unpack("<I", head, prefix - 4)):
            return
        file.check_record(start, size)
        metadata = (head + file.read(start + len(head), start + prefix + size))[prefix : prefix + size]
        if (body := _body_size(metadata)) < 0:
            raise Damage("the metadata of an Arrow message is corrupt")
        if _kind(metadata) == _BATCH:
            yield start, needs
        stop = start + prefix + size + body
        needs, start = _needs_after(needs, metadata, start, stop), stop


def check_footer(file: File) -> int:
    """Gives its first byte. Arrow would not notice a message that the footer leaves out or lists twice."""
    tail = file.read(max(0, file.size - 10), file.size)
    start = file.size - 10 - int.from_bytes(tail[:4], "little")
    if tail[4:] != FILE_MAGIC or start < 0:
        raise Damage("the file does not end in an Arrow footer; it is corrupt or cut off")
    footer = file.read(start, file.size - 10)
    spans = []
    for index in _FOOTER_BLOCK_LISTS:
        if field := _field(footer, _follow(footer, 0), index):
            blocks = _follow(footer, field)
            size = _BLOCK.size * _unpack("<I", footer, blocks)
            if blocks + 4 + size > len(footer):
                raise Damage("the Arrow footer is corrupt")
            spans += [(at, at + head + body) for at, head, body in _BLOCK.iter_unpack(footer[blocks + 4 :][:size])]
    spans = sorted(spans) or [(0, _end_of_schema(file))]
    for (first, stop), (following, _) in pairwise([*spans, (start, start)]):
        if not 0 <= first < stop <= following <= stop + len(END) + _MOST_PADDING:
            raise Damage("the Arrow footer is corrupt: it does not list the file's batches end to end")
    return start


def _end_of_schema(file: File) -> int:
    head = file.read(0, 2 * _MOST_PADDING)
    at = len(head) - len(head[len(FILE_MAGIC) :].lstrip(b"\0"))
    at -= at % 4
    at += 4 * head.startswith(END[:4], at)
    return at + 4 + _unpack("<I", head, at)


def _unpack(code: str, buffer: bytes, at: int) -> int:
    if not 0 <= at <= len(buffer) - struct.calcsize(code):
        raise Damage("the metadata of an Arrow message is corrupt")
    return int(struct.unpack_from(code, buffer, at)[0])


def _follow(buffer: bytes, at: int) -> int:
    return at + _unpack("<I", buffer, at)


def _field(buffer: bytes, table: int, index: int) -> int:
    """Where a flatbuffer table keeps a field; 0 when it has its default."""
    layout = table - _unpack("<i", buffer, table)
    if 4 + 2 * index >= _unpack("<H", buffer, layout):
        return 0
    offset = _unpack("<H", buffer, layout + 4 + 2 * index)
    return offset and table + offset


def _scalar(buffer: bytes, table: int, index: int, code: str) -> int:
    at = _field(buffer, table, index)
    return at and _unpack(code, buffer, at)
