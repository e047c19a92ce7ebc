"""Reading a span: a list of slices, one after another, with the next one opened before it is needed."""

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple, TypedDict, cast

from ...core.block import Block, Row, resume
from ...core.lane import Lane
from ...core.position import Position, at
from ...errors import BadDataError, LimitError, WrongOptionError, logger
from ...formats.base import Anchor, Extent, Pace, Records
from ...formats.skips import SkipCounter
from ...ledger.assignments import READ
from ...ledger.origins import OriginsInPlace, Place
from ...ledger.slices import Slice, SliceId, Unread
from ...storage.activity import this_thread
from ...storage.anchors import marked_range
from ...storage.background import Task
from ...storage.chunks import CHUNK
from ...storage.file import FIRST_READ, ReadAhead
from ...storage.settings import protocol_of, redact
from .by_bytes import Clock
from .corpus import Corpus
from .span import Span

GONE = "gone"  # the recipe of a shard that a version-1 state lists, and that has been removed or changed
_LONGEST_CATCH_UP = 4 << 20
_MOST_SLICES_AHEAD, _MOST_AT_ONCE = 16, 2 << 20
_MARGIN = 1.1  # rows differ in size, and a guess that falls short costs a round trip for each file


class _BetweenFiles(TypedDict):
    piece: int
    """The number of the slice that is open, or from which on the next one is found."""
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
    late: int
    """As in `Clock`. It stays between files too."""


def from_anchor(corpus: Corpus, slice_: Slice, anchor: SpanAnchor) -> Slice:
    """The rest of the slice that is open at `anchor`."""
    place = anchor["place"]
    byte = slice_.start + (slice_.hi - slice_.start) * anchor["into"] // max(1, slice_.size)
    if "offset" in place and "codec" not in place:  # here the byte is known exactly
        byte = place["offset"]
    elif not corpus.reader.seeks:
        byte = slice_.hi // 2
    return slice_.but(place=place, row=anchor["row"], at=byte, reach=max(byte + 1, slice_.reach))


class _Upcoming(NamedTuple):
    number: int
    slice_: Slice
    early: Task[Iterator[Records]] | None


class SpanReader:
    """With a `clock`, its slices are those of a shuffle: small, and each in another file."""

    def __init__(self, span: Span, lane: Lane, read_ahead: ReadAhead, skips: SkipCounter, clock: Clock | None) -> None:
        self._span, self._corpus, self._clock = span, span.corpus, clock
        self._lane, self._read_ahead, self._skips = lane, read_ahead, skips
        self._root = span.corpus.files.summary["root"]
        self._upcoming: deque[_Upcoming] = deque()
        self._later: Iterator[tuple[int, Slice]] = iter(())
        self._rows_needed = 0
        self._most_ahead = _MOST_SLICES_AHEAD if clock and protocol_of(self._root) != "file" else 1

    def open(self, position: Position, rows_needed: int = 0) -> Iterator[Block]:
        """`rows_needed` is how many rows a resume is expected to read before it gives its first."""
        anchor = cast(SpanAnchor | None, position["at"]) or SpanAnchor(piece=0, read=0, bad_rows=0, bad_files=0)
        self._later, rows = self._span.slices_from(anchor["piece"]), rows_needed + position.get("skip", 0)
        if rows_needed and self._clock and (shape := self._corpus.shape):
            self._read_ahead.window_bytes = round(_MARGIN * rows * shape.row)
        elif rows_needed and position["at"] and anchor["piece"] < len(self._span.listed):
            self._rows_needed = rows
            self._expect(anchor)
        if self._open_next(anchor.get("place")) and self._clock:
            self._open_ahead(-anchor.get("into", 0))
        return resume(self._blocks(anchor), position, self._lane, one_file=True)

    def _expect(self, anchor: SpanAnchor) -> None:
        """Tell the read-ahead about the rows that are needed. Their bytes are guessed from those before the anchor."""
        place, read_ahead = anchor.get("place", {}), self._read_ahead
        first_row = self._span.listed[anchor["piece"]].row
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

    @property
    def _reach(self) -> int:
        """How many bytes should be on their way."""
        return max(self._read_ahead.ahead, self._read_ahead.window_left, FIRST_READ if self._clock else 0)

    def _open_ahead(self, left: int) -> None:
        """`left` bytes are still to be read before the upcoming slices."""
        upcoming, reach = self._upcoming, self._reach
        left += sum(each.slice_.size for each in upcoming)
        while left <= reach and len(upcoming) < self._most_ahead and self._open_next(None):
            left += upcoming[-1].slice_.size

    def _open_next(self, place: Anchor | None) -> bool:
        """Add a slice to the upcoming ones, and start its download. False if the span has no more."""
        number, slice_ = next(self._later, (0, None))
        if slice_ is None:
            return False
        early = None
        if slice_ is not READ and self._corpus.reader.seeks:
            shard = self._corpus.shard(slice_)
            if shard.recipe != GONE and protocol_of(shard.url) != "file":
                records, only_fetches = self._read(slice_, place), bool(self._clock)
                decodes = not (only_fetches and self._corpus.reader.offsets_are_bytes)
                early = Task(lambda: _primed(records, only_fetches), decodes=decodes)
        self._upcoming.append(_Upcoming(number, slice_, early))
        return True

    def _read(self, slice_: Slice, place: Anchor | None) -> Iterator[Records]:
        extent = self._corpus.extent(slice_, self._span.epoch)
        if self._clock:
            extent = extent._replace(visit=self._corpus.visit(slice_, min(self._reach, _MOST_AT_ONCE)))
        return self._corpus.read(slice_, extent, place or slice_.place, self._read_ahead)

    def _blocks(self, anchor: SpanAnchor) -> Iterator[Block]:
        while self._upcoming or self._open_next(None):
            number, slice_, _ = upcoming = self._upcoming.popleft()
            counts_damage = not slice_.share or slice_.share.lo == 0  # of the lanes that share a file, one does
            damaged = False
            try:
                for rows, origins, records, row in self._unread(upcoming, anchor):
                    bad = len(records.bad) if counts_damage else 0
                    after = self._after(anchor, upcoming, records.anchor, records.consumed, row)
                    after["bad_rows"] += bad
                    if self._clock:
                        self._set_times(self._clock, origins.place, slice_, records.pace, anchor, after)
                    self._skips.read(len(records.rows) + bad, after["read"] - anchor["read"])
                    if bad:
                        self._skips.skipped_rows(bad)
                    yield Block(rows, origins, at(anchor), at(after))
                    anchor = after
                    self._read_ahead.blocks += bool(rows)
                    if self._rows_needed:
                        self._went_on(anchor, len(rows))
                    if rows:
                        self._open_ahead(slice_.size - anchor["into"] if "into" in anchor else 0)
            except BadDataError as error:
                if isinstance(error, (LimitError, WrongOptionError)) or not self._corpus.reader.skip_bad:
                    raise
                # A file without a sound footer fails in all its slices, and the first of them reports that.
                if not self._clock or "place" in anchor or not slice_.lo:
                    logger.warning("Skipping the rest of a damaged file: %s", error)
                    damaged = counts_damage
            if anchor["piece"] <= number:
                after = self._after(anchor, upcoming, None, 0, 0)
                if damaged:
                    after["bad_files"] += 1
                    self._skips.skipped_file(after["read"] - anchor["read"])
                yield Block([], [], at(anchor), at(after))
                anchor = after

    def _set_times(
        self, clock: Clock, place: Place, slice_: Slice, pace: Pace | None, anchor: SpanAnchor, after: SpanAnchor
    ) -> None:
        pace = pace or Pace(slice_.lo, slice_.hi - slice_.lo, slice_.hi - slice_.lo)
        duration = clock.duration(slice_, pace)
        late = anchor.get("late", 0) + (0 if "place" in anchor else duration - (slice_.hi - slice_.lo))
        if late:
            after["late"] = late
        end = anchor["read"] - anchor.get("into", 0) + slice_.size + late
        place.times = clock.times(place.offsets(), pace, end - duration, duration)

    def _after(self, anchor: SpanAnchor, open_: _Upcoming, place: Anchor | None, consumed: int, row: int) -> SpanAnchor:
        """The anchor at a later `place` in the open slice. Without a place, the anchor after that slice."""
        number, slice_, _ = open_
        before, size, start = anchor["read"] - anchor.get("into", 0), slice_.size, slice_.start
        after = SpanAnchor(piece=number, read=before, bad_rows=anchor["bad_rows"], bad_files=anchor["bad_files"])
        if "late" in anchor:
            after["late"] = anchor["late"]
        if place is None:
            return {**after, "piece": number + 1, "read": before + size}
        into = size * (min(slice_.hi, max(start, consumed)) - start) // max(1, slice_.hi - start)
        shard = self._corpus.shard(slice_)
        file = self._root + shard.name
        return {
            **after,
            "read": before + into,
            "into": into,
            "row": row,
            "file": file,
            "size": shard.size,
            "place": place,
        }

    def _unread(self, open_: _Upcoming, anchor: SpanAnchor) -> Iterator[tuple[list[Row], OriginsInPlace, Records, int]]:
        """For each block of the reader: this lane's rows, their origins, the block, and the next row's number."""
        number, slice_, early = open_
        if slice_ is READ:
            return
        extent, reader = self._corpus.extent(slice_), self._corpus.reader_of(slice_)
        if extent.shard.recipe == GONE:
            self._lane.rebuilding.disturbances += 1
            return
        slice_id = SliceId(self._lane.route, self._span.number, number)
        row, unread = anchor.get("row", slice_.row), Unread(slice_)
        label = this_thread.activity.file = redact(extent.shard.url) or extent.shard.name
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


def _primed(records: Iterator[Records], only_fetches: bool) -> Iterator[Records]:
    """`records`, read as far as its first rows or its first skipped ones. Or only as far as a `Visit` fetches."""
    head: deque[Records] = deque()
    for each in records:
        head.append(each)
        if each.rows or each.bad or only_fetches:
            break
    return chain((head.popleft() for _ in range(len(head))), records)
