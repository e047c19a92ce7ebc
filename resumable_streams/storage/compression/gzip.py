"""gzip, with restarts at member starts and at deflate blocks inside a member."""

import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

from ..anchors import Restart, mark_of
from ..chunks import CHUNK, Chunk, Damage, Feed, with_sources
from . import deflate
from .sealing import sealed, window_of

CHECKPOINT_EVERY = 1 << 20  # compressed bytes
# Stored and fixed blocks cannot be found, so a search gives up after this many bytes.
_SEARCH = 256 << 10
_STEP = 16
# A restart is accepted when a fresh decoder gives the same output for this many compressed bytes.
_PROOF = 4096
_MOST_OUTPUT = 512 << 10
_MOST_PARTS = 16


def read_gzip(feed: Feed, restart: Restart) -> Iterator[Chunk]:
    out = restart["out"]
    if "window" in restart:
        member = _Member(feed, restart)
        yield from member.chunks(None)
        out = member.out
    while feed.skip_padding():
        restart = feed.restart(out)
        _skip_header(feed)
        member = _Member(feed, restart)
        yield from member.chunks(restart)
        out = member.out


def _skip_header(feed: Feed) -> None:
    header = feed.take(10)
    if not header.startswith(b"\x1f\x8b\x08"):
        raise Damage("these bytes are not the start of a gzip member")
    flags = header[3]
    if flags & 4:  # extra field
        feed.take(int.from_bytes(feed.take(2), "little"))
    for text in (8, 16):  # name, comment
        if flags & text:
            feed.skip_past(b"\0")
    if flags & 2:  # header checksum
        feed.take(2)


@contextmanager
def _as_damage() -> Iterator[None]:
    try:
        yield
    except deflate.ERRORS as error:
        raise Damage(f"the gzip data is corrupt ({error})") from None


class _Member:
    """Decodes one gzip member, and looks for a place to restart after each MiB of its input."""

    def __init__(self, feed: Feed, restart: Restart) -> None:
        self.feed, self.out = feed, restart["out"]
        self.window, self.crc, self.size = b"", restart.get("crc", 0), restart.get("size", 0)
        self.proved: int | None = restart.get("proved")
        """The offset up to which the run that found this restart decoded, to prove that a block starts there."""
        self.due = ((self.proved or feed.offset) // CHECKPOINT_EVERY + 1) * CHECKPOINT_EVERY
        if "window" in restart:
            self.window = zlib.decompress(window_of(restart, feed))
            feed.give_back(deflate.realign(feed.take(1), restart["bit"]))
        self.inflater = deflate.inflater(self.window)

    def chunks(self, restart: Restart | None) -> Iterator[Chunk]:
        if self.proved:
            # A call to the decompressor that meets damage loses all its output. Decoding up to `proved` in one call
            # makes the later calls the same as in the run that found the restart, so both runs lose the same bytes.
            start = self.feed.offset
            data = self._decompress(self.feed.take(self.proved - start))
            self._count(data)
            yield Chunk(data, None, (start, self.proved))
        while not self.inflater.eof:
            searching = self.feed.offset >= self.due and self.feed.have(2 * _PROOF)
            for data, found, source in self._search() if searching else self._inflate():
                if data:
                    self._count(data)
                    yield Chunk(data, found or restart, source)
                    restart = None
        self.feed.give_back(self.inflater.unused_data)
        if self.feed.take(8) != struct.pack("<II", self.crc, self.size & 0xFFFFFFFF):
            raise Damage("the gzip checksum is wrong, so rows before this place may be damaged too")

    def _decompress(self, compressed: bytes, *most: int) -> bytes:
        with _as_damage():
            return bytes(self.inflater.decompress(compressed, *most))

    def _count(self, data: bytes) -> None:
        self.crc = deflate.engine.crc32(data, self.crc)
        self.size, self.out = self.size + len(data), self.out + len(data)
        self.window = (self.window + data[-deflate.WINDOW :])[-deflate.WINDOW :]

    def _inflate(self) -> Iterator[Chunk]:
        start, compressed = self.feed.offset, self.feed.take_chunk()
        parts: list[bytes] = []
        try:
            while not self.inflater.eof:
                if len(parts) == _MOST_PARTS:
                    yield from with_sources(parts, start, start)
                    parts = []
                parts.append(self._decompress(compressed, _MOST_OUTPUT))
                compressed = self.inflater.unconsumed_tail
                if not compressed and len(parts[-1]) < _MOST_OUTPUT:
                    break
        except Damage:
            yield from with_sources(parts, start, start)
            raise
        yield from with_sources(parts, start, self.feed.offset - len(self.inflater.unused_data))

    def _search(self) -> Iterator[Chunk]:
        """Decode in small steps until one gives nothing, then look for the block that starts there."""
        data, origin, inflater = self.feed.data, self.feed.offset, self.inflater
        parts, at, size, quiet = [], 0, 0, False
        decompress, last = inflater.decompress, len(data) - _STEP - _PROOF
        with _as_damage():  # around the loop, which runs some 800 times
            while at <= last and size < _MOST_OUTPUT and not (quiet or inflater.eof):
                parts.append(part := decompress(data[at : at + _STEP]))
                quiet = not part and at > 2 * _STEP
                at, size = at + _STEP, size + len(part)
        self.feed.take(at)
        yield Chunk(b"".join(parts), None, (origin, self.feed.offset))
        found = None
        if quiet and not inflater.eof:
            proof = self._decompress(self.feed.take(_PROOF))
            near = at - 2 * _STEP - 8
            # The live decoder may be a few symbols ahead of a fresh one at the end of the same input.
            expected = proof[: len(proof) // 2]
            if len(expected) >= 1024:
                bit = deflate.find_block(data[near : at + _PROOF], _STEP + 12, self.window, expected)
                if bit is not None:
                    start = near + bit // 8
                    found = self._checkpoint(origin + start, bit % 8, data[start : start + CHUNK])
            yield Chunk(proof, found, (origin + at, self.feed.offset))
        if found or self.feed.offset > self.due + _SEARCH:
            self.due = (self.feed.offset // CHECKPOINT_EVERY + 1) * CHECKPOINT_EVERY

    def _checkpoint(self, offset: int, bit: int, data: bytes) -> Restart:
        window = sealed(deflate.engine.compress(self.window, 1), data)
        place: Restart = {"raw": offset, "bit": bit, "out": self.out, "mark": mark_of(offset, data)}
        return place | window | Restart(crc=self.crc, size=self.size, proved=self.feed.offset)
