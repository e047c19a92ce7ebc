"""The part that line formats share: entering a file at any byte, and cutting it into blocks of whole lines."""

import codecs
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar

from ..storage.file import File
from ..storage.settings import Shard
from ..storage.stream import ByteStream, codec_by_name, is_utf8, sniff_codec
from .base import Anchor, Piece, Reader, Records, Row

_LINE_END = re.compile(rb"\r\n|\n|\r")


@dataclass(frozen=True, kw_only=True, eq=False)
class TextualReader(Reader):
    encoding: str | None = None
    errors: str | None = None

    def open_start(self, file: File, stop: int) -> tuple[ByteStream, bytes]:
        """The stream past any byte order mark, and a look at its first bytes."""
        stream = ByteStream(file, {"offset": 0, "codec": sniff_codec(file, stop)}, stop, self.encoding, self.errors)
        head = stream.read(256)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise file.bad(0, 'this is UTF-16 text. Pass encoding="utf-16" to load_dataset.')
        stream.unread(head := head.removeprefix(codecs.BOM_UTF8))
        return stream, head

    def decode(self, data: bytes) -> str:
        return data.decode("utf-8", self.errors or "strict")


@dataclass(frozen=True, kw_only=True, eq=False)
class LineReader(TextualReader):
    offsets_are_bytes: ClassVar[bool] = True

    def parse_block(self, data: bytes) -> list[Row] | None:
        """A row for each line, or None to have the lines parsed one by one."""
        raise NotImplementedError

    def parse_line(self, file: File, offset: int, line: bytes) -> list[Row]:
        """Raises ValueError for a bad line."""
        raise NotImplementedError

    def reader_for(self, head: bytes) -> Reader:
        """The reader for a file that starts with `head`."""
        return self

    def splits(self, shard: Shard) -> bool:
        return is_utf8(self.encoding) and not codec_by_name(shard.name)

    def read_file(self, file: File, piece: Piece, anchor: Anchor | None) -> Iterator[Records]:
        if anchor:
            stream = ByteStream(file, anchor, piece.hi, self.encoding, self.errors)
        else:
            # A name can hide a file that cannot be split. Then its leading piece takes all of it.
            leads, enters = piece.lo <= piece.first, piece.lo and not sniff_codec(file)
            if not (leads or enters):
                return
            stream, head = self._enter(file, piece) if enters else self.open_start(file, piece.hi)
            if (other := self.reader_for(head)) is not self:
                if leads:
                    yield from other.read(piece, None, file.pace)
                return
        stop = piece.hi if stream.plain else None
        if not anchor and (stop is None or stream.offset < stop):
            yield Records([], stream.anchor(stream.offset), stream.consumed)
        for offset, data, last in line_blocks(stream, stop):
            rows = self.parse_block(data) if len(data) <= self.store.limits.record_bytes else None
            if rows is None:
                yield from self._line_by_line(stream, offset, data, last)
            else:
                after = None if last else stream.anchor(offset + len(data))
                yield Records(rows, after, stream.consumed, partial(_line_offsets, offset, data))

    def _enter(self, file: File, piece: Piece) -> tuple[ByteStream, bytes]:
        """Open at the first line that starts in the piece."""
        head = file.kept(0, 256).removeprefix(codecs.BOM_UTF8)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self.open_start(file, 0)
        stream = ByteStream(file, {"offset": piece.lo - 1}, piece.hi)
        while stream.offset < piece.hi and (data := stream.more()):
            data += stream.read(1) if data.endswith(b"\r") else b""
            if match := _LINE_END.search(data):
                stream.unread(data[match.end() :])
                break
        return stream, head

    def _line_by_line(self, stream: ByteStream, start: int, data: bytes, last: bool) -> Iterator[Records]:
        file, bad = stream.file, 0
        rows: list[Row] = []
        offsets: list[int] = []
        for offset, line in zip(_line_offsets(start, data), data.splitlines(keepends=True)):
            try:
                file.check_record(offset, len(line))
                parsed = self.parse_line(file, offset, line)
            except ValueError as error:
                if rows and not self.skip_bad:
                    yield Records(rows, stream.anchor(offset), stream.consumed, offsets.copy)
                self.refuse_row(file, offset, f"{error}{'' if stream.plain else ' (offset in the decoded text)'}")
                bad += 1
            else:
                rows += parsed
                offsets += [offset] * len(parsed)
        yield Records(rows, None if last else stream.anchor(start + len(data)), stream.consumed, offsets.copy, bad)


def line_blocks(stream: ByteStream, stop: int | None) -> Iterator[tuple[int, bytes, bool]]:
    """Whole lines that start before `stop`, as (offset, bytes, whether they are the last)."""
    start = stream.offset
    parts: list[bytes] = []
    while (stop is None or start < stop) and (data := stream.more()):
        base = stream.offset - len(data)
        if stop is not None and stream.offset >= stop and (match := _LINE_END.search(data, max(0, stop - 1 - base))):
            yield start, b"".join([*parts, data[: match.end()]]), True
            return
        end = data.rfind(b"\n") + 1
        end = data.rfind(b"\r", end, -1) + 1 or end  # a final \r may be half of \r\n
        if end:
            yield start, b"".join([*parts, memoryview(data)[:end]]), end == len(data) and stream.ended()
            start, parts = base + end, []
        if end < len(data):
            parts.append(data[end:])
            stream.file.check_record(start, base + len(data) - start)
    if parts:
        yield start, b"".join(parts), True


def _line_offsets(offset: int, data: bytes) -> list[int]:
    offsets = []
    for line in data.splitlines(keepends=True):
        offsets.append(offset)
        offset += len(line)
    return offsets
