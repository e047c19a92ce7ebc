"""The part that line formats share: entering a file at any byte, and cutting it into blocks of whole records."""

import codecs
import re
import sys
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

import numpy as np
import numpy.typing as npt

from ..errors import BadDataError, WrongOptionError, bad_data
from ..storage.anchors import marked_range
from ..storage.background import Task
from ..storage.file import FIRST_READ, File
from ..storage.settings import Shard
from ..storage.stream import ByteStream, codec_by_name, is_utf8, sniff_codec
from .base import Anchor, Extent, Reader, Records, Row, Visit
from .seeking import Entry, Seeker, looking_back
from .values import MisfitError

CONTEXT = 64
"""How many bytes before a line are looked at to tell whether a record starts there."""
_LINE_END = re.compile(rb"\r\n|\n|\r")
_LOOK_BACK, _LONGEST_OVERHANG = 1024, 1 << 20
_ZEROS = bytes(32)
ZEROED = "a stretch of the file is zero bytes"
Offsets = npt.NDArray[np.int64]
StartsRecord = Callable[[bytes, int], bool]


class Lines(NamedTuple):
    """Whole lines that start at `offset`. `last` tells whether the extent ends with them."""

    offset: int
    data: bytes
    last: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class TextualReader(Reader):
    encoding: str | None = None
    errors: str | None = None

    @property
    def transcodes(self) -> bool:
        return not is_utf8(self.encoding)

    def is_zeroed(self, data: bytes) -> bool:
        """Whether `data` has a run of zero bytes, as a crash or a failed download leaves. Rules 1 take it for text."""
        return self.rules > 1 and b"\0" in data and _ZEROS in data

    def wrong_option(self, file: File, offset: int, problem: str) -> BadDataError:
        """Under earlier rules, on_bad_row="skip" passes such a file."""
        return bad_data(file.label, offset, problem, WrongOptionError if self.rules >= 3 else BadDataError)

    def open_start(self, file: File, stop: int) -> tuple[ByteStream, bytes]:
        """The stream past any byte order mark, and a look at its first bytes."""
        stream = ByteStream(file, {"offset": 0, "codec": sniff_codec(file, stop)}, stop, self.encoding, self.errors)
        head = stream.read(256)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            raise self.wrong_option(file, 0, 'this is UTF-16 text. Pass encoding="utf-16" to load_dataset.')
        stream.unread(head := head.removeprefix(codecs.BOM_UTF8))
        return stream, head


@dataclass(frozen=True, kw_only=True, eq=False)
class LineReader(TextualReader):
    offsets_are_bytes: ClassVar[bool] = True

    def parse_block(self, data: bytes) -> list[Row] | None:
        """The rows of a block of whole records. None sends the block to `parse_carefully`, which finds the bad ones."""
        raise NotImplementedError

    def row_offsets(self, lines: Lines, count: int) -> list[int]:
        """Where the `count` rows that `parse_block` gave start."""
        offsets: list[int] = (line_starts(lines.data) + lines.offset).tolist()
        return offsets

    def parse_carefully(self, file: File, lines: Lines) -> Iterator[tuple[int, Row | MisfitError]]:
        """Each record's offset, with its row or with what is wrong with it."""
        raise NotImplementedError

    @property
    def starts_record(self) -> StartsRecord | None:
        """For a format whose records may span lines, tells whether one starts at a given line."""
        return None

    def reader_for(self, head: bytes) -> Reader:
        """The reader for a file that starts with `head`."""
        return self

    def splits(self, shard: Shard) -> bool:
        return not self.transcodes and not codec_by_name(shard.name)

    def seeker(self, file: File) -> Seeker | None:
        stream, head = self.open_start(file, 0)
        seeks = stream.plain and self.reader_for(head) is self
        return Seeker(partial(self._entry, file), end=file.size) if seeks else None

    def offsets_of(self, file: File, extent: Extent) -> range:
        if self.seeker(file):
            return range(extent.lo, extent.hi)
        return range(sys.maxsize if extent.lo <= extent.first else 0)  # as in `read_file`

    def _entry(self, file: File, first: int, last: int) -> Entry | None:
        for start, data in looking_back(file, first, _LOOK_BACK, CONTEXT):
            ends = [match.end() for match in _LINE_END.finditer(data, CONTEXT)]
            for at in reversed(ends):
                if start + at <= first and (not self.starts_record or self.starts_record(data, at)):
                    return Entry({"offset": start + at}, stop=last + 1)
            if not start:
                return Entry(stop=last + 1)
        return None

    def read_file(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        start = None
        if extent.visit and not (anchor and "codec" in anchor):
            _fetch_at_once(file, extent, extent.visit, anchor)
        if anchor:
            stream = ByteStream(file, anchor, extent.hi, self.encoding, self.errors)
        else:
            # A file may be compressed, or be one JSON document, although its name does not say so. It cannot be split
            # then, so its first extent reads all of it and the others read nothing.
            leads, enters = extent.lo <= extent.first, extent.lo and not sniff_codec(file)
            if not (leads or enters):
                return
            stream, head, start = self._enter(file, extent) if enters else (*self.open_start(file, extent.hi), None)
            if (other := self.reader_for(head)) is not self:
                if leads:
                    yield from other.read(extent, None, file.read_ahead)
                return
        # An extent that ends inside the byte order mark still owns the first line.
        stop = extent.hi if anchor or extent.lo else max(extent.hi, stream.offset + 1)
        blocks = record_blocks(stream, start, stop if stream.plain else None, self.starts_record)
        for lines in blocks:
            if lines.last:  # hundreds of slices may wait at their last block, each with its bytes twice
                blocks.close()
            if not anchor:
                yield Records([], anchor := stream.anchor(lines.offset), extent.lo)
            rows = self.parse_block(lines.data) if len(lines.data) <= self.store.limits.record_bytes else None
            if rows is None:
                yield from self._one_by_one(stream, lines)
            else:
                yield Records(rows, _after(stream, lines), stream.consumed, partial(self.row_offsets, lines, len(rows)))

    def _enter(self, file: File, extent: Extent) -> tuple[ByteStream, bytes, int | None]:
        """A stream from just before the extent, the file's first bytes, and where to look for the first record."""
        head = file.head().removeprefix(codecs.BOM_UTF8)
        if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
            self.open_start(file, 0)
        if self.starts_record and extent.lo == extent.first:
            # The last row that `skip` passes starts here, and the next one may be on the same line.
            return ByteStream(file, {"offset": extent.first - 1}, extent.hi), head, None
        context = CONTEXT if self.starts_record else 1
        return ByteStream(file, {"offset": max(0, extent.lo - context)}, extent.hi), head, extent.lo

    def _one_by_one(self, stream: ByteStream, lines: Lines) -> Iterator[Records]:
        rows: list[Row] = []
        offsets: list[int] = []
        bad: list[int] = []
        for offset, outcome in self.parse_carefully(stream.file, lines):
            if not isinstance(outcome, MisfitError):
                rows.append(outcome)
                offsets.append(offset)
                continue
            if rows and not self.skip_bad:
                yield Records(rows, stream.anchor(offset), stream.consumed, offsets.copy)
            note = "" if stream.plain else " (the offset counts decoded bytes)"
            self.refuse_row(stream.file, offset, outcome.problem + note, outcome.column)
            bad.append(offset)
        yield Records(rows, _after(stream, lines), stream.consumed, offsets.copy, bad)


def _fetch_at_once(file: File, extent: Extent, visit: Visit, anchor: Anchor | None) -> None:
    """With the rest of the last record, or the reading would wait for a request at the end of each slice."""
    start = marked_range(mark).start if anchor and (mark := anchor.get("mark")) else max(0, extent.lo - CONTEXT)
    stop = (anchor["offset"] if anchor else extent.lo) + (visit.at_once if file.backend.remote else FIRST_READ)
    head = Task(file.head) if file.backend.remote and not (anchor or visit.known.head) else None
    data, more = (
        file.keep(start, extent.hi + visit.overhang if stop >= extent.hi else stop),
        max(CONTEXT, visit.overhang),
    )
    while stop >= extent.hi and data.find(b"\n", extent.hi - start, -CONTEXT) < 0 and more < _LONGEST_OVERHANG:
        more *= 4
        data = file.keep(start, extent.hi + more)
    if head:
        head.result()


def _after(stream: ByteStream, lines: Lines) -> Anchor | None:
    return None if lines.last else stream.anchor(lines.offset + len(lines.data))


def line_starts(data: bytes) -> Offsets:
    view = np.frombuffer(data, np.uint8)
    ends = view[:-1] == ord("\n")
    if b"\r" in data:
        ends |= (view[:-1] == ord("\r")) & (view[1:] != ord("\n"))
    return np.concatenate(([0], np.flatnonzero(ends) + 1))


def each_line(lines: Lines) -> Iterator[tuple[int, bytes]]:
    return zip((line_starts(lines.data) + lines.offset).tolist(), lines.data.splitlines(keepends=True))


def _line_blocks(stream: ByteStream) -> Iterator[tuple[Lines, bytes]]:
    """Blocks of whole lines, about one for each chunk of the stream, each with what is known of the next line."""
    start = stream.offset
    parts: list[bytes] = []
    while data := stream.more():
        base = stream.offset - len(data)
        end = data.rfind(b"\n") + 1
        end = data.rfind(b"\r", end, -1) + 1 or end  # a final \r may be half of \r\n
        if end:
            lines = Lines(start, b"".join([*parts, memoryview(data)[:end]]), end == len(data) and stream.ended())
            start, parts = base + end, []  # before the yield, or each open file would hold a long line twice
            yield lines, data[end : end + CONTEXT]
        if end < len(data):
            parts.append(data[end:])
            stream.file.check_record(start, base + len(data) - start)
    if parts:
        yield Lines(start, b"".join(parts), True), b""


def record_blocks(
    stream: ByteStream, start: int | None, stop: int | None, starts_record: StartsRecord | None
) -> Generator[Lines, None, None]:
    """Whole records, from the first line at or after `start` that starts one, up to the first at or after `stop`.

    Without `start`, the stream is already at the start of a record. One extent's `stop` is the next one's `start`, and
    both apply the same rule to it, so no record is lost or read twice.
    """
    held: list[bytes] = []  # lines of a record that may go on
    begin, context = stream.offset, b""
    try:
        for (offset, data, last), following in _line_blocks(stream):
            edges = _Edges(context, data, following, offset, starts_record)
            context, end = (context + data[-CONTEXT:])[-CONTEXT:], offset + len(data)
            if start is not None:
                if (first := edges.first_from(start)) is None:
                    if stop is not None and end > stop:
                        return
                    continue
                if stop is not None and first >= stop:
                    return
                begin, start = first, None
            cut = None if stop is None else edges.first_from(stop)
            last = last or cut is not None
            if cut is None:
                cut = end if last else edges.last_after(begin)
            if cut is not None and cut > begin:
                own = data[max(0, begin - offset) : cut - offset]  # usually all of it, and then nothing is copied
                yield Lines(begin, b"".join([*held, own]), last)
                begin, held = cut, []
            if last:
                return
            if begin < end:
                held.append(data[max(0, begin - offset) :])
                stream.file.check_record(begin, end - begin)
    except BadDataError:
        if held:  # the lines before the damage are whole
            yield Lines(begin, b"".join(held), False)
        raise
    if held:
        yield Lines(begin, b"".join(held), True)


class _Edges:
    """The offsets in a block of whole lines at which a record starts."""

    def __init__(
        self, context: bytes, data: bytes, following: bytes, offset: int, starts_record: StartsRecord | None
    ) -> None:
        """`context` and `following` are some of the bytes before and after `data`."""
        self._context, self._data, self._following = context, data, following
        self._offset, self._starts_record = offset, starts_record

    def _is_edge(self, at: int) -> bool:
        if not self._starts_record:
            return True
        if at == len(self._data):
            before = (self._context + self._data[-CONTEXT:])[-CONTEXT:]
            return self._starts_record(before + self._following, len(before))
        if at >= CONTEXT:
            return self._starts_record(self._data, at)
        return self._starts_record(self._context + self._data, len(self._context) + at)

    def first_from(self, offset: int) -> int | None:
        at = offset - self._offset
        if at > len(self._data):
            return None
        if at <= 0 and self._is_edge(0):
            return self._offset
        ends = (match.end() for match in _LINE_END.finditer(self._data, max(0, at - 1)))
        return next((self._offset + end for end in ends if self._is_edge(end)), None)

    def last_after(self, offset: int) -> int | None:
        data, at = self._data, len(self._data)
        while at + self._offset > offset:
            if self._is_edge(at):
                return self._offset + at
            if not at:
                break
            line = data.rfind(b"\n", 0, at - 1) + 1
            at = data.rfind(b"\r", line, max(0, at - 2)) + 1 or line
        return None
