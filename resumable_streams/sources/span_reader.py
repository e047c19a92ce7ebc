"""Reading a span: a list of pieces, one after another, with the next one opened before it is needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import NamedTuple, TypedDict, cast

from ..core.block import Block, Row, resume
from ..core.lane import Lane
from ..core.origins import OriginsInFile, Place
from ..core.position import Position, at
from ..core.skips import SkipCounter
from ..errors import BadDataError, LimitError, logger
from ..formats.base import Anchor, Piece, Reader, Records
from ..storage.background import Task
from ..storage.file import ReadAhead
from ..storage.settings import protocol_of, redact
from .partition import keeps

GONE = "gone"  # the recipe of a shard that has been removed or changed since it was given to a lane


class _BetweenFiles(TypedDict):
    piece: int
    """The number of the piece that is open, or comes next."""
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
    """How many rows the reader has given for this piece."""


class _Kept(NamedTuple):
    """The rows of one block of a reader that belong to this lane."""

    rows: list[Row]
    offsets: Callable[[], Sequence[int]]
    records: Records
    rows_read: int


class SpanReader:
    def __init__(
        self, reader: Reader, root: str, pieces: Sequence[Piece], lane: Lane, read_ahead: ReadAhead, skips: SkipCounter
    ) -> None:
        self._reader, self._root, self._pieces, self._lane = reader, root, pieces, lane
        self._read_ahead, self._skips = read_ahead, skips
        self._early: dict[int, Task[Iterator[Records]]] = {}

    def open(self, position: Position) -> Iterator[Block]:
        anchor = cast(SpanAnchor | None, position["at"]) or SpanAnchor(piece=0, read=0, bad_rows=0, bad_files=0)
        self._open_early(anchor["piece"], anchor.get("place"))
        return resume(self._blocks(anchor), position, self._lane, one_file=True)

    def _open_early(self, number: int, place: Anchor | None) -> None:
        if number in self._early or number >= len(self._pieces) or not self._reader.seeks:
            return
        piece = self._pieces[number]
        if piece.shard.recipe != GONE and protocol_of(piece.shard.url) != "file":
            self._early[number] = Task(lambda: _primed(self._read(piece, place)), decodes=True)

    def _read(self, piece: Piece, place: Anchor | None) -> Iterator[Records]:
        whole = piece._replace(lo=0, hi=piece.shard.size)
        return self._reader.read(piece if self._reader.splits(piece.shard) else whole, place, self._read_ahead)

    def _is_shared(self, piece: Piece) -> bool:
        """Whether other lanes read the same bytes, and keep other rows of them."""
        return not self._reader.splits(piece.shard) and piece.hi - piece.lo < piece.shard.size

    def _blocks(self, anchor: SpanAnchor) -> Iterator[Block]:
        for number in range(anchor["piece"], len(self._pieces)):
            piece = self._pieces[number]
            place = Place(redact(piece.shard.url) or piece.shard.name, self._reader, self._skips)
            counts_damage = not self._is_shared(piece) or piece.lo == 0  # of the lanes that share a file, one does
            damaged = False
            try:
                for kept in self._kept(number, anchor):
                    bad = kept.records.bad if counts_damage else 0
                    after = self._after(anchor, kept.records.anchor, kept.records.consumed, kept.rows_read)
                    after["bad_rows"] += bad
                    self._skips.read(len(kept.records.rows) + bad, after["read"] - anchor["read"])
                    if bad:
                        self._skips.skipped_rows(bad)
                    origins = OriginsInFile(place, kept.offsets, range(len(kept.rows)))
                    yield Block(kept.rows, origins, at(anchor), at(after))
                    anchor = after
                    self._read_ahead.blocks += bool(kept.rows)
                    left = piece.hi - piece.lo - anchor["into"] if "into" in anchor else 0
                    if kept.rows and left <= self._read_ahead.ahead:
                        self._open_early(number + 1, None)
            except BadDataError as error:
                if isinstance(error, LimitError) or not self._reader.skip_bad:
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

    def _after(self, anchor: SpanAnchor, place: Anchor | None, consumed: int, rows_read: int) -> SpanAnchor:
        """The anchor at a later `place` in the same piece. Without a place, the anchor after that piece."""
        piece, before = self._pieces[anchor["piece"]], anchor["read"] - anchor.get("into", 0)
        size, bad_rows, bad_files = piece.hi - piece.lo, anchor["bad_rows"], anchor["bad_files"]
        if place is None:
            return SpanAnchor(piece=anchor["piece"] + 1, read=before + size, bad_rows=bad_rows, bad_files=bad_files)
        if self._reader.splits(piece.shard):
            into = min(piece.hi, max(piece.lo, consumed)) - piece.lo
        else:
            into = size * min(consumed, piece.shard.size) // piece.shard.size
        return SpanAnchor(
            piece=anchor["piece"],
            read=before + into,
            bad_rows=bad_rows,
            bad_files=bad_files,
            into=into,
            row=rows_read,
            file=self._root + piece.shard.name,
            size=piece.shard.size,
            place=place,
        )

    def _kept(self, number: int, anchor: SpanAnchor) -> Iterator[_Kept]:
        piece, row = self._pieces[number], anchor.get("row", 0)
        if piece.shard.recipe == GONE:
            self._lane.rebuilding.disturbances += 1
            return
        shared, early = self._is_shared(piece), self._early.pop(number, None)
        for records in early.result() if early else self._read(piece, anchor.get("place")):
            rows, first_row, row = records.rows, row, row + len(records.rows)
            find_offsets: Callable[[], Sequence[int]] = cache(records.offsets)
            if rows and (shared or piece.first or piece.stop is not None):
                offsets = find_offsets()
                chosen = [
                    i
                    for i, offset in enumerate(offsets)
                    if piece.first <= offset
                    and (piece.stop is None or offset < piece.stop)
                    and (not shared or keeps(piece, first_row + i))
                ]
                if piece.stop is not None and offsets[-1] + 1 >= piece.stop:
                    records = records._replace(anchor=None)
                rows, find_offsets = [rows[i] for i in chosen], [offsets[i] for i in chosen].copy
            yield _Kept(rows, find_offsets, records, row)
            if records.anchor is None:
                return


def _primed(records: Iterator[Records]) -> Iterator[Records]:
    """`records`, read as far as its first rows or its first skipped ones."""
    head = []
    for each in records:
        head.append(each)
        if each.rows or each.bad:
            break
    return chain(head, records)
