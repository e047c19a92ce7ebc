"""Reading a span: a list of slices, one after another, with the next one opened before it is needed."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypedDict, cast

from ...core.block import Block, Row, resume
from ...core.lane import Lane
from ...core.position import Position, at
from ...errors import BadDataError, LimitError, WrongOptionError, logger
from ...formats.base import Anchor, Extent, Records
from ...formats.skips import SkipCounter
from ...ledger.assignments import READ
from ...ledger.origins import OriginsInPlace, Place
from ...ledger.slices import Slice, SliceId, Unread
from ...storage.activity import this_thread
from ...storage.anchors import marked_range
from ...storage.background import Task
from ...storage.chunks import CHUNK
from ...storage.file import ReadAhead
from ...storage.settings import protocol_of, redact
from .corpus import Corpus

GONE = "gone"  # the recipe of a shard that a version-1 state lists, and that has been removed or changed
_LONGEST_CATCH_UP = 4 << 20
_MARGIN = 1.1  # rows differ in size, and a guess that falls short costs a round trip for each file


class _BetweenFiles(TypedDict):
    piece: int
    """The number of the slice that is open, or comes next."""
    read: int
    """The span's bytes before this anchor."""
    bad_rows: int
    bad_files: int


class SpanAnchor(_BetweenFiles, total=False):
    """These keys are there while a file is open."""

    file: str
    size: int
    place: Anchor
    into: int
    """The bytes of `read` that are in this file."""
    row: int
    """How many records of this slice come before `place`. Rules 1 leave out the bad ones."""


def unread_in(corpus: Corpus, slices: Sequence[Slice], anchor: SpanAnchor | None) -> Iterator[tuple[int, Slice]]:
    """The slices that have rows after `anchor`, with their numbers. The one that is open begins at the anchor."""
    for number in range(anchor["piece"] if anchor else 0, len(slices)):
        slice_ = slices[number]
        if anchor and number == anchor["piece"] and "place" in anchor:
            place = anchor["place"]
            byte = slice_.start + (slice_.hi - slice_.start) * anchor["into"] // max(1, slice_.size)
            if "offset" in place and "codec" not in place:  # here the byte is known exactly
                byte = place["offset"]
            elif not corpus.reader.seeks:
                byte = slice_.hi // 2
            slice_ = slice_.but(place=place, row=anchor["row"], at=byte, reach=max(byte + 1, slice_.reach))
        yield number, slice_


class Span(NamedTuple):
    number: int
    slices: Sequence[Slice]
    corpus: Corpus
    epoch: int
    """For the `set_epoch` of a user's iterable."""


class SpanReader:
    def __init__(self, span: Span, lane: Lane, read_ahead: ReadAhead, skips: SkipCounter) -> None:
        self._number, self._slices, self._corpus, self._epoch = span
        self._lane, self._read_ahead, self._skips = lane, read_ahead, skips
        self._root = span.corpus.files.summary["root"]
        self._early: dict[int, Task[Iterator[Records]]] = {}
        self._rows_needed = 0

    def open(self, position: Position, rows_needed: int = 0) -> Iterator[Block]:
        """`rows_needed` is how many rows a resume is expected to read before it gives its first."""
        anchor = cast(SpanAnchor | None, position["at"]) or SpanAnchor(piece=0, read=0, bad_rows=0, bad_files=0)
        if rows_needed and position["at"] and anchor["piece"] < len(self._slices):
            self._rows_needed = rows_needed + position.get("skip", 0)
            self._expect(anchor)
        self._open_early(anchor["piece"], anchor.get("place"))
        return resume(self._blocks(anchor), position, self._lane, one_file=True)

    def _expect(self, anchor: SpanAnchor) -> None:
        """Tell the read-ahead about the rows that are needed. Their bytes are guessed from those before the anchor."""
        place, read_ahead = anchor.get("place", {}), self._read_ahead
        first_row = self._slices[anchor["piece"]].row
        if "offset" not in place:  # a footer will tell
            read_ahead.window_rows = self._rows_needed
        elif (rows_before := anchor.get("row", first_row) - first_row) > 0:
            start = marked_range(mark).start if (mark := place.get("mark")) else 0
            catch_up = min(place.get("reached", start) - start, _LONGEST_CATCH_UP)  # a decompressor begins earlier
            size = _MARGIN * self._rows_needed * anchor["into"] / rows_before
            read_ahead.window_bytes = catch_up + CHUNK + round(size)

    def _went_on(self, anchor: SpanAnchor, rows: int) -> None:
        """More is asked for after a block of `rows`, while a resume's window is being read."""
        self._rows_needed = max(0, self._rows_needed - rows)
        if not self._rows_needed:  # from here on the read-ahead grows as usual, from the bytes of the window
            self._read_ahead.window_rows = self._read_ahead.window_bytes = 0
        elif not self._read_ahead.window_bytes and "offset" in anchor.get("place", {}):
            self._expect(anchor)

    def _open_early(self, number: int, place: Anchor | None) -> None:
        if number in self._early or number >= len(self._slices) or (slice_ := self._slices[number]) is READ:
            return
        shard = self._corpus.shard(slice_)
        if self._corpus.reader.seeks and shard.recipe != GONE and protocol_of(shard.url) != "file":
            self._early[number] = Task(lambda: _primed(self._read(slice_, place)), decodes=True)

    def _read(self, slice_: Slice, place: Anchor | None) -> Iterator[Records]:
        extent = self._corpus.extent(slice_, self._epoch)
        return self._corpus.reader_of(slice_).read(extent, place or slice_.place, self._read_ahead)

    def _blocks(self, anchor: SpanAnchor) -> Iterator[Block]:
        for number in range(anchor["piece"], len(self._slices)):
            slice_ = self._slices[number]
            counts_damage = not slice_.share or slice_.share.lo == 0  # of the lanes that share a file, one does
            damaged = False
            try:
                for rows, origins, records, row in self._unread(number, anchor):
                    bad = len(records.bad) if counts_damage else 0
                    after = self._after(anchor, records.anchor, records.consumed, row)
                    after["bad_rows"] += bad
                    self._skips.read(len(records.rows) + bad, after["read"] - anchor["read"])
                    if bad:
                        self._skips.skipped_rows(bad)
                    yield Block(rows, origins, at(anchor), at(after))
                    anchor = after
                    self._read_ahead.blocks += bool(rows)
                    if self._rows_needed:
                        self._went_on(anchor, len(rows))
                    left = slice_.size - anchor["into"] if "into" in anchor else 0
                    if rows and left <= max(self._read_ahead.ahead, self._read_ahead.window_left):
                        self._open_early(number + 1, None)
            except BadDataError as error:
                if isinstance(error, (LimitError, WrongOptionError)) or not self._corpus.reader.skip_bad:
                    raise
                logger.warning("Skipping the rest of a damaged file: %s", error)
                damaged = counts_damage
            if anchor["piece"] == number:
                after = self._after(anchor, None, 0, 0)
                if damaged:
                    after["bad_files"] += 1
                    self._skips.skipped_file(after["read"] - anchor["read"])
                yield Block([], [], at(anchor), at(after))
                anchor = after

    def _after(self, anchor: SpanAnchor, place: Anchor | None, consumed: int, row: int) -> SpanAnchor:
        """The anchor at a later `place` in the same slice. Without a place, the anchor after that slice."""
        slice_ = self._slices[anchor["piece"]]
        before, bad_rows, bad_files = anchor["read"] - anchor.get("into", 0), anchor["bad_rows"], anchor["bad_files"]
        size, start = slice_.size, slice_.start
        if place is None:
            return SpanAnchor(piece=anchor["piece"] + 1, read=before + size, bad_rows=bad_rows, bad_files=bad_files)
        into = size * (min(slice_.hi, max(start, consumed)) - start) // max(1, slice_.hi - start)
        shard = self._corpus.shard(slice_)
        return SpanAnchor(
            piece=anchor["piece"],
            read=before + into,
            bad_rows=bad_rows,
            bad_files=bad_files,
            into=into,
            row=row,
            file=self._root + shard.name,
            size=shard.size,
            place=place,
        )

    def _unread(self, number: int, anchor: SpanAnchor) -> Iterator[tuple[list[Row], OriginsInPlace, Records, int]]:
        """For each block of the reader: this lane's rows, their origins, the block, and the next row's number."""
        if (slice_ := self._slices[number]) is READ:
            return
        extent, reader = self._corpus.extent(slice_), self._corpus.reader_of(slice_)
        if extent.shard.recipe == GONE:
            self._lane.rebuilding.disturbances += 1
            return
        slice_id, label = SliceId(self._lane.route, self._number, number), redact(extent.shard.url) or extent.shard.name
        row, unread, early = anchor.get("row", slice_.row), Unread(slice_), self._early.pop(number, None)
        this_thread.activity.file = label
        blocks = early.result() if early else self._read(slice_, anchor.get("place"))
        for records in blocks:
            # Bad records have numbers too, so that a change in which columns are checked renumbers nothing.
            bad = records.bad if reader.rules > 1 else ()
            offsets = sorted([*records.offsets(), *bad]) if bad else records.offsets
            rows, count = records.rows, len(records.rows) + len(bad)
            row_bytes = round(max(0, min(records.consumed, slice_.hi) - slice_.lo) / max(1, row + count), 3)
            place = Place(slice_id, row, records.consumed, row_bytes, offsets, label, reader, self._skips)
            chosen = unread.among(row, count)
            if rows and (extent.first or extent.stop is not None):
                chosen = _selected(chosen, place.offsets(), extent)
                if extent.stop is not None and place.offsets()[-1] + 1 >= extent.stop:
                    records = records._replace(anchor=None)
            if bad:
                by_offset = dict(zip(records.offsets(), rows))
                chosen = [index for index in chosen if place.offsets()[index] in by_offset]
                rows = [by_offset[place.offsets()[index]] for index in chosen]
            elif len(chosen) < count:
                rows = [rows[index] for index in chosen]
            row += count
            yield rows, OriginsInPlace(place, chosen), records, row
            if records.anchor is None:
                return
            this_thread.activity.file = label  # other spans have had their turns


def _selected(indices: Sequence[int], offsets: Sequence[int], extent: Extent) -> Sequence[int]:
    """Those that `take` and `skip` select."""
    if extent.first <= offsets[0] and (extent.stop is None or offsets[-1] < extent.stop):
        return indices
    return [i for i in indices if extent.first <= offsets[i] and (extent.stop is None or offsets[i] < extent.stop)]


def _primed(records: Iterator[Records]) -> Iterator[Records]:
    """`records`, read as far as its first rows or its first skipped ones."""
    head: deque[Records] = deque()
    for each in records:
        head.append(each)
        if each.rows or each.bad:
            break
    return chain((head.popleft() for _ in range(len(head))), records)
