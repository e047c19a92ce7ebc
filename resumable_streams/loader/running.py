"""One stretch of iteration: its workers, the batches made ahead, and how far the yielded ones reach."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ..core.block import Block
from ..core.randomness import key_of
from ..core.snapshot import LaneSnapshot, Snapshot
from ..state.progress import counts_in
from .collate import Collator
from .peers import NoPeers
from .steps import LaneFailed, Step, Steps
from .supply import Workers


class Running:
    def __init__(
        self,
        snapshot: Snapshot,
        rank: int,
        batch_size: int,
        drop_last: bool,
        peers: NoPeers,
        workers: Workers,
        collator: Collator,
    ) -> None:
        self._start, self._rank, self._peers, self._collator = snapshot, rank, peers, collator
        self._depth = workers.count and max(2, workers.count)
        self._used: dict[int, tuple[int, Block, int]] = {}
        self._last: Step | None = None
        self.yielded = 0
        self._ahead: deque[tuple[Step, Callable[[], Any]]] = deque()
        self._ending: Exception | None = None
        self._steps = Steps(snapshot, batch_size, drop_last, peers, workers, lambda: (self._depth, self.own_counts()))
        self._upcoming = iter(self._steps)

    def next_batch(self) -> Any:
        """Raises StopIteration at the end, and LaneFailed at a lane's error."""
        while not self._ending and len(self._ahead) <= min(self._depth, self.yielded):
            try:
                step = next(self._upcoming)
            except (StopIteration, LaneFailed) as ending:
                self._ending = ending
            else:
                self._ahead.append(
                    (step, self._collator.submit(step.rows, batch_key(self._start, step.rows_before, self._rank)))
                )
            if not self.yielded:  # ranks must make their collective calls at the same steps
                self._depth = max([self._depth, *(depth for depth, _ in self._steps.heard)])
        if not self._ahead:
            raise self._ending or StopIteration
        batch = self._ahead[0][1]()
        self._last, self.yielded = self._ahead.popleft()[0], self.yielded + 1
        for lane, (count, block, place) in self._last.used.items():
            self._used[lane] = (count + self._used.get(lane, (0,))[0], block, place)
        return batch

    def upcoming_batch(self) -> Callable[[], Any] | None:
        return self._ahead[0][1] if self._ahead else None

    def snapshot(self) -> Snapshot:
        start, last = self._start, self._last
        if last is None:
            return start
        lanes = dict(start.lanes)
        for lane, (count, block, place) in self._used.items():
            lanes[lane] = LaneSnapshot(lanes[lane].rows + count, block.position(place))
        batches = (start.batches or 0) + self.yielded
        return replace(start, lanes=lanes, turn=last.turn, rows=last.rows_after, batches=batches, finished=False)

    def own_counts(self) -> tuple[int, int, int]:
        return counts_in(lane.position for lane in self.snapshot().lanes.values())

    def others_counts(self) -> list[tuple[int, int, int]]:
        return [counts for rank, (_, counts) in enumerate(self._steps.heard) if rank != self._peers.rank]

    def close(self) -> None:
        self._steps.close()
        self._collator.close()


def batch_key(snapshot: Snapshot, rows_before: int, rank: int) -> int:
    return key_of("collate", snapshot.plan.seed, snapshot.plan.root.salt, snapshot.epoch, rows_before, rank)
