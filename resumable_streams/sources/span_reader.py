"""Reading a list of pieces one after another, with the next one opened before it is needed."""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import chain
from typing import Any

from ..core.block import Block, Lane, Position, resume
from ..core.origins import OriginsInFile, Place
from ..core.skips import SkipCounter
from ..errors import BadDataError, LimitError, logger
from ..formats.base import Piece, Reader, Records
from ..storage.background import Task
from ..storage.file import ReadAhead
from ..storage.settings import protocol_of, redact
from .partition import keeps

GONE = "gone"  # the recipe of a shard that was dealt and has since been removed or changed
_FIRST = {"piece": 0, "read": 0, "bad_rows": 0, "bad_files": 0}


class SpanReader:
    """Its anchor counts bytes read and damage skipped, and while a file is open names it and holds its reader's."""

    def __init__(
        self, reader: Reader, root: str, pieces: Sequence[Piece], lane: Lane, read_ahead: ReadAhead, skips: SkipCounter
    ) -> None:
        self._reader, self._root, self._pieces, self._lane = reader, root, pieces, lane
        self._read_ahead, self._skips = read_ahead, skips
        self._early: dict[int, Task[Iterator[Records]]] = {}

    def open(self, position: Position) -> Iterator[Block]:
        anchor = position["at"] or _FIRST
        self._open_early(anchor["piece"], anchor.get("place"))
        return resume(self._blocks(anchor), position, self._lane, one_file=True)

    def _open_early(self, number: int, place: Any) -> None:
        if number in self._early or number >= len(self._pieces) or not self._reader.seeks:
            return
        piece = self._pieces[number]
        if piece.shard.recipe != GONE and protocol_of(piece.shard.url) != "file":
            self._early[number] = Task(lambda: _primed(self._read(piece, place)), decodes=True)

    def _read(self, piece: Piece, place: Any) -> Iterator[Records]:
        whole = piece._replace(lo=0, hi=piece.shard.size)
        return self._reader.read(piece if self._reader.splits(piece.shard) else whole, place, self._read_ahead)

    def _blocks(self, anchor: dict[str, Any]) -> Iterator[Block]:
        for number in range(anchor["piece"], len(self._pieces)):
            piece = self._pieces[number]
            before = anchor["read"] - anchor.get("into", 0)
            done = {"piece": number + 1, "read": before + piece.hi - piece.lo}
            damaged, place = 0, Place(redact(piece.shard.url) or piece.shard.name, self._reader, self._skips)
            try:
                for rows, offsets, records, row in self._rows(number, anchor):
                    counts = {"bad_rows": anchor["bad_rows"] + records.bad, "bad_files": anchor["bad_files"]}
                    after = {**done, **counts}
                    if records.anchor is not None:
                        into = self._progress(piece, records.consumed)
                        after |= {"piece": number, "read": before + into, "into": into, "row": row}
                        after |= {
                            "file": self._root + piece.shard.name,
                            "size": piece.shard.size,
                            "place": records.anchor,
                        }
                    self._skips.read(len(rows) + records.bad, after["read"] - anchor["read"])
                    if records.bad:
                        self._skips.skipped_rows(records.bad)
                    yield Block(rows, OriginsInFile(place, offsets, range(len(rows))), {"at": anchor}, {"at": after})
                    anchor = after
                    self._read_ahead.blocks += bool(rows)
                    if rows and piece.hi - piece.lo - anchor.get("into", piece.hi - piece.lo) <= self._read_ahead.ahead:
                        self._open_early(number + 1, None)
            except BadDataError as error:
                if isinstance(error, LimitError) or not self._reader.skip_bad:
                    raise
                logger.warning("Skipping the rest of a damaged file: %s", error)
                self._skips.skipped_file(done["read"] - anchor["read"])
                damaged = 1
            if anchor["piece"] == number:
                after = {**done, "bad_rows": anchor["bad_rows"], "bad_files": anchor["bad_files"] + damaged}
                yield Block([], [], {"at": anchor}, {"at": after})
                anchor = after

    def _progress(self, piece: Piece, consumed: int) -> int:
        if self._reader.splits(piece.shard):
            return min(piece.hi, max(piece.lo, consumed)) - piece.lo
        return (piece.hi - piece.lo) * min(consumed, piece.shard.size) // piece.shard.size

    def _rows(
        self, number: int, anchor: dict[str, Any]
    ) -> Iterator[tuple[list[Any], Callable[[], Sequence[int]], Records, int]]:
        """The piece's own rows of each of its reader's blocks, with how many rows the reader has given."""
        piece, row = self._pieces[number], anchor.get("row", 0)
        if piece.shard.recipe == GONE:
            self._lane.rebuilding.disturbances += 1
            return
        shared = not self._reader.splits(piece.shard) and piece.hi - piece.lo < piece.shard.size
        early = self._early.pop(number, None)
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
            yield rows, find_offsets, records, row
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
