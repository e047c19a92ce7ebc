"""A file's content as one stream of bytes, decompressed and in UTF-8, that can be entered again at any offset."""

import codecs
import re
from collections import deque
from collections.abc import Iterator
from typing import cast

from ..errors import BadDataError, warn
from .anchors import Anchor, Mark, Restart, mark_of, marked_range
from .chunks import Chunk, Damage, Feed, LateDamage, UnusableRestart, raw_chunks
from .compression.frames import read_frames
from .compression.gzip import read_gzip
from .compression.zstd.decoder import read_zstd
from .file import FIRST_READ, File

_MAGIC = {
    "gzip": rb"\x1f\x8b\x08",
    "zstd": rb"\x28\xb5\x2f\xfd",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "lz4": rb"\x04\x22\x4d\x18",
}
_SKIPPABLE_FRAME = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18(....)", re.DOTALL)  # in both zstd and lz4
_EXTENSIONS = {"gz": "gzip", "gzip": "gzip", "tgz": "gzip", "zst": "zstd", "zstd": "zstd", "lzma": "xz"}
_LONGEST_CATCH_UP = 2 << 20
_LONGEST_SECOND_REQUEST = 8 << 20


def codec_by_name(name: str) -> str | None:
    extension = name.rpartition(".")[2].lower()
    return extension if extension in _MAGIC else _EXTENSIONS.get(extension)


def sniff_codec(file: File, read_to: int = 0) -> str | None:
    """The compression that the first bytes show. Bytes up to `read_to` may be fetched with them."""
    head = file.head(read_to)
    by_name = codec_by_name(file.shard.name)
    while frame := _SKIPPABLE_FRAME.match(head):
        head, by_name = head[frame.end() + int.from_bytes(frame[1], "little") :], "lz4" if by_name == "lz4" else "zstd"
    return next((codec for codec, magic in _MAGIC.items() if re.match(magic, head)), by_name)


def is_utf8(encoding: str | None) -> bool:
    return encoding is None or codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


class ByteStream:
    """The decoded bytes of `file` from `anchor` on. The caller expects to read up to about `stop`.

    Offsets count decoded bytes. They equal the file's own offsets when the stream is `plain`: uncompressed UTF-8.
    """

    def __init__(
        self, file: File, anchor: Anchor, stop: int, encoding: str | None = None, errors: str | None = None
    ) -> None:
        self.file, self.codec = file, anchor.get("codec")
        self.offset: int = anchor["offset"]
        self.plain = not self.codec and is_utf8(encoding)
        restart: Restart = anchor.get("restart") or {
            "raw": self.offset if self.plain else 0,
            "out": self.offset if self.plain else 0,
        }
        inner = restart.get("inner", restart)
        if mark := anchor.get("mark"):
            # The decompressor must go from its restart to the offset, so fetch all of that in one request, unless it is
            # far. A restart that has lost its window lies before the mark, and the bytes after the mark can wait.
            start = marked_range(mark).start
            reached = min(anchor.get("reached", start), start + _LONGEST_CATCH_UP)
            read_to = max(reached + FIRST_READ, start + min(file.read_ahead.window_left, _LONGEST_CATCH_UP))
            file.verify(mark, min(stop, read_to) if self.plain or inner["raw"] >= start else 0)
        self._restarts: deque[Restart] = deque([{**restart, "mark": mark}])
        self._feed: Feed | None = None
        self._chunks = self._decompress(inner, stop)
        if _LONGEST_CATCH_UP < anchor.get("reached", 0) - inner["raw"] <= _LONGEST_SECOND_REQUEST:
            self._chunks = self._catching_up(self._chunks, anchor["reached"])
        if not is_utf8(encoding):
            self._chunks = _transcode(self._chunks, restart, encoding or "", errors or "strict")
        self._chunks = _from_offset(self._chunks, restart["out"], self.offset)
        self._opened_at, self._rest = self.offset, b""
        self._late_damage: LateDamage | None = None
        self._source, self._source_size = (0, 0), 1

    def _decompress(self, restart: Restart, stop: int) -> Iterator[Chunk]:
        if not self.codec:
            is_cheap_to_read_again = self.file.known or not self.file.backend.remote
            return raw_chunks(self.file, restart["raw"], stop, aligned=not (self.plain and is_cheap_to_read_again))
        self._feed = Feed(self.file, restart["raw"])
        if self.codec == "gzip":
            return self._inside_member(self._feed, restart)
        if self.codec == "zstd":
            return self._inside_frame(self._feed, restart) if "window" in restart else read_zstd(self._feed, restart)
        return read_frames(self.codec, self._feed, restart["out"])

    def _inside_member(self, feed: Feed, restart: Restart) -> Iterator[Chunk]:
        try:
            yield from read_gzip(feed, restart)
        except UnusableRestart:  # the bytes that are the window's key
            raise self._other_content(restart) from None

    def _other_content(self, restart: Restart) -> Exception:
        problem = f"has the size it had when this state was saved, but other content near byte {restart['raw']:,}"
        return self.file.backend.changed(problem)

    def _inside_frame(self, feed: Feed, restart: Restart) -> Iterator[Chunk]:
        try:
            yield from _starting_with(restart["first"], read_zstd(feed, restart))
            return
        except UnusableRestart:
            warn(
                f"{self.file.label}: the saved zstd checkpoint at byte {restart['raw']:,} does not give the bytes that "
                "it gave before, so the file is decoded from its start. The resume is exact, but slow."
            )
        self._feed, out = Feed(self.file, 0), restart["out"]
        chunks = _from_offset(read_zstd(self._feed, {"raw": 0, "out": 0}), 0, out)
        later = (
            Chunk(data, found if found and found["out"] >= out else None, source)
            for data, found, source in chunks
            if data
        )
        try:
            yield from _starting_with(restart["first"], later)
        except UnusableRestart:
            raise self._other_content(restart) from None

    def _catching_up(self, chunks: Iterator[Chunk], reached: int) -> Iterator[Chunk]:
        """Ask for all bytes up to `reached` at once, since none of them gives a new row."""
        for chunk in chunks:
            self.file.read_ahead.wanted = max(0, reached - self._fetched)
            yield chunk
            if self._fetched >= reached:
                break
        self.file.read_ahead.wanted = 0
        yield from chunks

    def more(self) -> bytes:
        """The next chunk of bytes, which is empty only at the end."""
        data = self._next()
        if self._late_damage and not data:
            raise self._error(self._late_damage)
        return data

    def _next(self) -> bytes:
        data, self._rest = self._rest, b""
        try:
            while not data and (chunk := next(self._chunks, None)):
                data = chunk.data
                if data and chunk.source:
                    self._source, self._source_size = chunk.source, len(data)
                if chunk.restart:
                    if chunk.restart["out"] <= self._opened_at:
                        self._restarts.clear()  # a long catch-up would otherwise hold every window that it passes
                    self._restarts.append(chunk.restart)
        except LateDamage as damage:
            self._late_damage = damage
        except Damage as damage:
            raise self._error(damage) from None
        self.offset += len(data)
        return data

    def _error(self, damage: Damage) -> BadDataError:
        return self.file.damaged(self._feed.offset if self._feed else self.offset, str(damage))

    def read(self, size: int) -> bytes:
        parts = []
        while size > 0 and (data := self.more()):
            parts.append(data[:size])
            self.unread(data[size:])
            size -= len(data)
            self.file.read_ahead.wanted = size if self.plain else 0
        return b"".join(parts)

    def peek(self, size: int) -> bytes:
        self.unread(data := self.read(size))
        return data

    def unread(self, data: bytes) -> None:
        self._rest = data + self._rest
        self.offset -= len(data)

    def ended(self) -> bool:
        """Whether the stream is known to end here. It looks ahead only when nearly all of the file has been read."""
        if self.plain or self._rest or self._fetched < self.file.size - 16:
            return self.plain and self.offset >= self.file.size
        self.unread(data := self._next())
        return not (data or self._late_damage)

    @property
    def consumed(self) -> int:
        """About which byte of the file itself the next decoded byte comes from."""
        if not self._feed:
            return self._fetched
        start, stop = self._source
        return max(0, stop - (stop - start) * len(self._rest) // self._source_size)

    @property
    def _fetched(self) -> int:
        if self.plain:
            return self.offset
        if self._feed:
            return self._feed.offset
        mark = self._restarts[-1]["mark"]
        return marked_range(mark).stop if mark else 0

    def anchor(self, offset: int) -> Anchor:
        """What opens the stream again at `offset`. Offsets must be asked for in order."""
        while len(self._restarts) > 1 and self._restarts[1]["out"] <= offset:
            self._restarts.popleft()
        restart = self._restarts[0].copy()
        anchor: Anchor = {"offset": offset, "mark": restart.pop("mark")}
        return anchor if self.plain else {**anchor, "codec": self.codec, "restart": restart, "reached": self._fetched}


def _from_offset(chunks: Iterator[Chunk], at: int, offset: int) -> Iterator[Chunk]:
    for data, restart, source in chunks:
        yield Chunk(data[offset - at :] if at < offset else data, restart, source)
        at += len(data)


def _starting_with(mark: Mark, chunks: Iterator[Chunk]) -> Iterator[Chunk]:
    """Hands on nothing until the first bytes are known to be the marked ones."""
    marked, held, data = marked_range(mark), [], b""
    try:
        while len(data) < len(marked) and (chunk := next(chunks, None)):
            held.append(chunk)
            data += chunk.data
    except Damage:
        raise UnusableRestart from None
    if mark_of(marked.start, data[: len(marked)]) != mark:
        raise UnusableRestart
    yield from held
    yield from chunks


def _transcode(chunks: Iterator[Chunk], restart: Restart, encoding: str, errors: str) -> Iterator[Chunk]:
    decoder = codecs.getincrementaldecoder(encoding)(errors)
    if "decoder" in restart:
        saved_bytes, saved_flags = restart["decoder"]
        decoder.setstate((bytes(saved_bytes), cast(int, saved_flags)))
    out = restart["out"]

    def transcode(data: bytes, final: bool = False) -> bytes:
        try:
            return decoder.decode(data, final).encode()
        except UnicodeError as error:
            raise Damage(f"the text is not {encoding} ({error}); check encoding= in load_dataset") from None

    for data, inner, source in chunks:
        pending, flags = decoder.getstate()
        here: Restart | None = None
        if inner:
            here = {"out": out, "mark": inner["mark"], "inner": inner, "decoder": [list(pending), flags]}
        data = transcode(data)
        out += len(data)
        yield Chunk(data, here, source)
    yield Chunk(transcode(b"", final=True), None)
