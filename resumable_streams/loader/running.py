"""One stretch of iteration: its workers, the batches made ahead, and how far the yielded ones reach."""

from collections import deque
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

from ..core.block import Block, Row
from ..core.progress import Counts
from ..core.ramp import Ramp
from ..ledger.counters import UNCOLLATED, total
from ..ledger.origins import Origin, RowOrigin
from ..randomness import key_of
from ..state.counts import counts_in
from ..state.snapshot import Snapshot
from .bad_rows import BadRowsInBatches
from .collate import Collator, Seed
from .missed_calls import MissedCall, announce
from .peers import NoPeers, Tag
from .profile import Timings
from .steps import LaneFailed, LastRows, Step, Steps
from .supply import Workers

NO_BATCH = object()
"""What a rank has in a short last step that gives it no rows."""


class Reached(NamedTuple):
    """How far the yielded batches have come. It is replaced whole, so a snapshot is right at any moment."""

    start: Snapshot
    step: Step | None
    batches: int
    used: Mapping[int, tuple[int, Block, int]]
    """For each own lane that has given rows: how many, and the last one's block and its count in it."""
    origins: list[RowOrigin] | None = None
    """Of this rank's last batch."""
    skipped: int = 0
    """The bad rows that its batches went without."""


_Collated = tuple[object, int]
"""A batch, and how many bad rows it goes without."""


class _Depth(NamedTuple):
    """Batches to make ahead: `least` keep the workers busy, and up to `most` are made if they are small enough."""

    least: int
    most: int


class Running:
    def __init__(
        self,
        snapshot: Snapshot,
        rank: int,
        ramp: Ramp,
        last_rows: LastRows,
        peers: NoPeers,
        workers: Workers,
        collator: Collator,
        timings: Timings,
        skips_bad: bool,
    ) -> None:
        self._bad_rows = BadRowsInBatches(skips_bad)
        self._rank, self._peers, self._collator = rank, peers, collator
        collating = workers.count if workers.collate_in == "workers" else 1
        self._depth = _Depth(collating, max(2, workers.count)) if workers.count else _Depth(0, 0)
        self.reached = Reached(snapshot, None, 0, {})
        self.has_gone_back = False
        self._ahead: deque[tuple[Step, Callable[[], _Collated]]] = deque()
        self._ending: Exception | None = None
        self.ramp, self._missed_call = ramp, MissedCall(peers)
        self._shown: Step | None = None
        """The last step whose rows the user's code has had in this process, and may have changed."""
        self._steps = Steps(
            snapshot, ramp, last_rows, peers, workers, timings, self._gossip, self._trained, collator.is_custom
        )
        self._upcoming = iter(self._steps)

    @property
    def _start(self) -> Snapshot:
        return self.reached.start

    def _gossip(self) -> tuple[_Depth, Counts]:
        return self._depth, self.own_counts()

    def _trained(self) -> dict[int, int]:
        start, _, _, used, *_ = self.reached
        return {number: lane.rows + (used[number][0] if number in used else 0) for number, lane in start.lanes.items()}

    def next_batch(self) -> tuple[object, Reached]:
        """The batch counts once the caller has set `reached`. Raises StopIteration, or LaneFailed at a lane's error."""
        reached = self.reached
        self._drop_yielded()
        while not self._ending and len(self._ahead) <= min(self._batches_ahead, reached.batches):
            try:
                step = next(self._upcoming)
            except (StopIteration, LaneFailed) as ending:
                self._ending = ending
            else:
                self._ahead.append((step, self._submit(step)))
            if not reached.batches:  # ranks must make their collective calls at the same steps
                depths = [self._depth, *(depth for depth, _ in self._steps.heard)]
                self._depth = _Depth(max(each.least for each in depths), max(each.most for each in depths))
        if not self._ahead:
            if isinstance(self._ending, StopIteration):
                self._steps.hear()  # so that the counts at the end are exact
            raise self._ending or StopIteration
        (step, make_batch), used = self._ahead[0], dict(reached.used)
        for lane, rows in step.used.items():
            _, block, place = rows[-1]
            used[lane] = (len(rows) + (used[lane][0] if lane in used else 0), block, place)
        self._shown = step
        self._missed_call.had_step(step.rows_before)
        column = self._collator.origins
        origins = column.of(step.rows) if column and step.rows else reached.origins
        batch, skipped = make_batch()
        return batch, Reached(reached.start, step, reached.batches + 1, used, origins, reached.skipped + skipped)

    def _submit(self, step: Step) -> Callable[[], _Collated]:
        if not step.rows:
            return lambda: (NO_BATCH, 0)
        seed = batch_seed(self._start, step.rows_before, self._rank)
        make_batch, bad_rows = self._collator.submit(step.rows, seed), self._bad_rows
        collate, origin_of = partial(self._collator.collate_here, seed=seed), partial(_origin_of, self._start, step)
        bad_rows.rows_seen += len(step.rows)

        def collated() -> _Collated:
            try:
                return make_batch(), 0
            except Exception as error:
                return bad_rows.batch_without(error, step.rows, collate, origin_of)

        return cache(collated)

    def resize(self, ramp: Ramp) -> bool:
        """Make the next batches by `ramp`, on all ranks. False if their rows must be read again for that."""
        self._drop_yielded()
        if self._steps.short_step and self._steps.short_step is self.reached.step:
            self.ramp = ramp  # no rows are left, and the ranks that got none of that step have already gone on
            return True
        unused = [step for step, _ in self._ahead]
        tag = Tag.of("resize", self.snapshot(), ramp)
        announce(self._peers, tag.rows, f"batch_size={tag.batch_size}")
        if any(self._peers.gather(tag, any(step is self._shown for step in unused))):
            return False
        self._steps.take_back(unused, ramp)
        self._ahead.clear()
        self.ramp, self._upcoming, self._ending = ramp, iter(self._steps), None
        return True

    def go_back(self, snapshot: Snapshot) -> None:
        """Drop what was made ahead. `snapshot` is the present one, with a call of `set_weights`."""
        self.reached, self.has_gone_back = Reached(snapshot, None, 0, {}, self.reached.origins), True
        self._ahead.clear()
        self._steps.go_back(snapshot)
        self._upcoming, self._ending = iter(self._steps), None

    @property
    def _batches_ahead(self) -> int:
        return max(self._depth.least, min(self._depth.most, self._steps.batches_that_fit))

    def _drop_yielded(self) -> None:
        if self._ahead and self._ahead[0][0] is self.reached.step:
            self._ahead.popleft()

    def upcoming_batch(self) -> Callable[[], object] | None:
        self._drop_yielded()
        if not (self._ahead and self._ahead[0][0].rows):
            return None
        self._shown, make_batch = self._ahead[0]
        return lambda: make_batch()[0]

    def snapshot(self) -> Snapshot:
        start, last, batches, used, _, skipped = self.reached
        if last is None:
            return start
        lanes = dict(start.lanes)
        for lane, (count, block, place) in used.items():
            lanes[lane] = lanes[lane].after(count, block, place)
        if skipped and lanes:
            first = min(lanes)
            lanes[first] = lanes[first]._replace(counters=total([lanes[first].counters, {UNCOLLATED: (skipped, 0)}]))
        batches += start.batches or 0
        return replace(start, lanes=lanes, turn=last.turn_after, rows=last.rows_after, batches=batches, finished=False)

    def pause(self) -> None:
        """A loader is the only reader of its own run, so there is nothing to hold back."""

    def own_counts(self) -> Counts:
        return counts_in(self._start.plan.root, self.snapshot().lanes.values())

    def others_counts(self) -> list[Counts]:
        """As of the last agreement."""
        return [counts for rank, (_, counts) in enumerate(self._steps.heard) if rank != self._peers.rank]

    def collect_times(self) -> None:
        self._steps.collect_times()

    def close(self) -> None:
        self._missed_call.close()
        self._steps.close()
        self._collator.close()


def _origin_of(start: Snapshot, step: Step, row: Row) -> Origin | None:
    """Origins stay in their lane, so the row is read again. None if it came from another rank."""
    for number, held in step.used.items():
        for own, block, used in held:
            if own is row:
                with closing(start.lane(number)) as lane:
                    return start.plan.root.cursor(lane, block.position(used - 1)).take(1).origins[0]
    return None


def batch_seed(snapshot: Snapshot, rows_before: int, rank: int) -> Seed:
    plan = snapshot.plan
    return Seed(
        key_of("collate", plan.seed, plan.root.salt, snapshot.epoch, rows_before, rank), plan.rules.numpy_as_usual
    )
