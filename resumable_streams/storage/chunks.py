"""Reading a file in chunks of 128 KiB, and feeding them to a decompressor."""

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

from .anchors import Restart, mark_of
from .file import File
from .ranges import Ranges

CHUNK = 128 << 10
_MOST_PADDING = 10_239  # tar pads its compressed output to a record of 10,240 bytes


class Chunk(NamedTuple):
    data: bytes
    restart: Restart | None
    """Where decoding can begin again, if this chunk starts at such a place."""
    source: tuple[int, int] | None = None
    """About which bytes of a compressed file it was decoded from."""


def with_sources(parts: Sequence[bytes], start: int, stop: int) -> Iterator[Chunk]:
    """A decoder does not tell how much input each part of its output took, so they share it by their sizes."""
    edges = [0, *accumulate(map(len, parts))]
    offsets = [start + (stop - start) * edge // max(1, edges[-1]) for edge in edges]
    return (Chunk(data, None, source) for data, source in zip(parts, pairwise(offsets)))


class Damage(Exception):
    """A decoder or a parser met bytes that cannot be right. The reader above it adds the file and the place."""


class LateDamage(Damage):
    """A wrong checksum at the end of a frame. All bytes before it must be handed on, since a resume hands them on."""


class UnusableRestart(Exception):
    """A saved restart does not give the bytes that followed it when it was saved."""


def raw_chunks(file: File, start: int, stop: int, *, aligned: bool = True) -> Iterator[Chunk]:
    """The file from `start` to its end. Past `stop` only the rest of one record is expected, so reads are small.

    A decompressor loses the whole chunk in which it meets damage. `aligned` chunks end at multiples of CHUNK, so a
    resume loses the same bytes as an unbroken run. The others are twice as large, and so cost less.
    """
    overhang = 1 << 9
    while start < file.size:
        is_kept = file.known and max(start, stop) < file.kept_to
        stop = file.kept_to if is_kept else min(file.size, max(start, stop) + overhang)
        ranges = Ranges(file, [(start, stop)])
        while data := ranges.read(CHUNK - start % CHUNK if aligned else 2 * CHUNK):
            yield Chunk(data, {"raw": start, "out": start, "mark": mark_of(start, data)})
            start += len(data)
        overhang = min(8 * overhang, 4 << 20)


class Feed:
    """A decoder's compressed input: `data` holds the bytes from `offset` on."""

    def __init__(self, file: File, offset: int) -> None:
        self._chunks = raw_chunks(file, offset, file.size)
        self.file, self.data, self.offset = file, b"", offset

    def have(self, size: int) -> bool:
        """Read on until `data` holds `size` bytes. Gives False if the file ends first."""
        while len(self.data) < size and (chunk := next(self._chunks, None)):
            self.data += chunk.data
        return len(self.data) >= size

    def take(self, size: int) -> bytes:
        if not self.have(size):
            raise Damage("the file is cut off")
        data, self.data = self.data[:size], self.data[size:]
        self.offset += size
        return data

    def take_chunk(self) -> bytes:
        self.have(1)
        return self.take(max(1, min(len(self.data), CHUNK - self.offset % CHUNK)))

    def give_back(self, data: bytes) -> None:
        self.data = data + self.data
        self.offset -= len(data)

    def skip_padding(self, most: int = _MOST_PADDING) -> bool:
        """Pass the zeros that may follow a member, and tell whether anything comes after them."""
        start = self.offset
        while self.have(1) and self.data[0] == 0:
            self.take(len(self.data) - len(self.data.lstrip(b"\0")))
            if not start or self.offset - start > most:
                raise Damage(f"the compressed data is corrupt: it is zeroed from byte {start:,}")
        return bool(self.data)

    def skip_past(self, byte: bytes) -> None:
        while (found := self.data.find(byte)) < 0:
            self.take(len(self.data))
            if not self.have(1):
                raise Damage("the file is cut off")
        self.take(found + 1)

    def restart(self, out: int) -> Restart:
        self.have(1)
        return {"raw": self.offset, "out": out, "mark": mark_of(self.offset, self.data[:CHUNK])}
