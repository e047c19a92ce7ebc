"""Reading the lanes of one process in turn."""

from collections.abc import Iterator
from dataclasses import replace
from operator import length_hint
from typing import Any

from ..errors import ResumableError
from .round_robin import RoundRobin
from .snapshot import LaneSnapshot, Snapshot


class LaneReader(Iterator[Any]):
    """With `fresh`, a snapshot that has no rows left gives way to it instead of making an empty pass."""

    def __init__(self, start: Snapshot, fresh: Snapshot | None = None) -> None:
        self._start, self._fresh = start, fresh
        self._turns: RoundRobin | None = None
        self._rows: Iterator[Any] = iter(())
        self._left = 0  # of `_rows`, when the cursors were last moved
        self._ended = self._failed = False

    def __next__(self) -> Any:
        for row in self._rows:
            return row
        try:
            return self._refill()
        except BaseException as error:
            self._failed = not isinstance(error, StopIteration)
            raise

    def _refill(self) -> Any:
        start = self._start
        if self._turns is None:
            cursors = {lane: start.plan.open(lane, start.epoch, at.position) for lane, at in start.lanes.items()}
            self._turns = RoundRobin(cursors, start.turn)
        self._catch_up(self._turns)
        rows, fresh, self._fresh = self._turns.look(), self._fresh, None
        if rows:
            self._rows, self._left = iter(rows), len(rows)
            return next(self._rows)
        if fresh:
            self._start, self._turns = fresh, None
            return self._refill()
        self._ended = True
        raise StopIteration

    def _catch_up(self, turns: RoundRobin) -> None:
        # Rows are counted only when a state is wanted, which keeps __next__ as short as it can be.
        left = length_hint(self._rows)
        turns.advance(self._left - left)
        self._left = left

    def state_dict(self) -> None:
        """Only StatefulDataLoader asks the iterator. It drops the rows of a batch in which an error came."""
        if self._failed:
            raise ResumableError(
                "The loader dropped part of a batch at the error, and a state taken now would lose those rows. "
                "Resume from the last state taken before it, or use rs.ResumableLoader, which can save after an error."
            )

    def load_state_dict(self, state: None) -> None:
        """The stream holds the state; torchdata only asks objects that have both methods."""

    def snapshot(self) -> Snapshot:
        start, turns = self._start, self._turns
        if turns is None:
            return start
        self._catch_up(turns)
        lanes = {
            lane: LaneSnapshot(start.lanes[lane].rows + turns.given[lane], cursor.position())
            for lane, cursor in turns.cursors.items()
        }
        rows = sum(lane.rows for lane in lanes.values())
        return replace(start, lanes=lanes, turn=turns.turn, rows=rows, batches=None, finished=self._ended)
