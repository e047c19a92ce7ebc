"""Reading the lanes of one process in turn."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from operator import length_hint
from typing import NamedTuple

from ..core.block import Block, Row
from ..core.cursor import Cursor
from ..core.round_robin import RoundRobin
from ..state.snapshot import Snapshot

_NO_ROWS: Iterator[Row] = iter(())


class _Round(NamedTuple):
    """Rows that are ready to hand out, with all that a snapshot needs.

    A reader replaces its round in one assignment, and taking a row changes only `rows`. So a snapshot is right at any
    moment: in a signal handler too, and after a KeyboardInterrupt.
    """

    start: Snapshot
    """Where the cursors were opened."""
    in_hand: Mapping[int, tuple[Block, int]]
    given: Mapping[int, int]
    """Each lane's rows from `start` to this round."""
    live: list[int]
    turn: int
    rows: Iterator[Row]
    size: int

    def taken(self) -> tuple[dict[int, int], int]:
        """How many of the round's rows each lane has given, and the turn after them."""
        if not (count := self.size - length_hint(self.rows)):
            return {}, self.turn
        rounds, extra = divmod(count, len(self.live))
        return {lane: rounds + (place < extra) for place, lane in enumerate(self.live)}, self.live[extra - 1] + 1

    def snapshot(self) -> Snapshot:
        if not self.in_hand:
            return self.start
        (taken, turn), lanes = self.taken(), {}
        for lane, (block, used) in self.in_hand.items():
            more = taken.get(lane, 0)
            lanes[lane] = self.start.lanes[lane].after(self.given[lane] + more, block, used + more)
        rows = sum(lane.rows for lane in lanes.values())
        return replace(self.start, lanes=lanes, turn=turn, rows=rows, batches=None, finished=not self.size)


def _before(start: Snapshot) -> _Round:
    return _Round(start, {}, dict.fromkeys(start.lanes, 0), [], start.turn, _NO_ROWS, 0)


class LaneReader:
    def __init__(self, start: Snapshot) -> None:
        self.rows = _NO_ROWS
        """Rows that may be taken without a call to `more`."""
        self._round = _before(start)
        self._cursors: dict[int, Cursor] = {}
        self._order: RoundRobin | None = None

    def more(self) -> bool:
        """Put rows into `rows`, unless the lanes have ended."""
        last = self._round
        if not length_hint(last.rows):
            # If this is interrupted, the cursors stand anywhere, and the next call opens them again.
            order, self._order = self._order, None
            if order is None:
                order, last = self._open(), self._round
            order.advance(last.size)
            taken, _ = last.taken()
            given = {lane: count + taken.get(lane, 0) for lane, count in last.given.items()}
            rows = order.look()
            in_hand = {lane: cursor.in_hand() for lane, cursor in order.cursors.items()}
            self._round = _Round(last.start, in_hand, given, order.live, order.turn, iter(rows), len(rows))
            self._order = order
        self.rows = self._round.rows
        return bool(self._round.size)

    def _open(self) -> RoundRobin:
        self.close()
        start = self._round.start
        self._cursors = {lane: start.open(lane, start.ledger_tracker(lane)) for lane in start.lanes}
        return RoundRobin(self._cursors, start.turn)

    def __iter__(self) -> Iterator[Row]:
        while self.more():
            yield from self.rows

    def snapshot(self) -> Snapshot:
        return self._round.snapshot()

    @property
    def is_open(self) -> bool:
        return bool(self._cursors)

    def pause(self) -> None:
        self.rows = _NO_ROWS

    def close(self) -> None:
        """Close all files and drop the rows read ahead. The position is kept."""
        self.pause()
        self._round, self._order = _before(self.snapshot()), None
        while self._cursors:
            self._cursors.popitem()[1].close()
