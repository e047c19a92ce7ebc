"""Turning the lanes of all ranks into micro-steps."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from time import perf_counter
from typing import Any, Literal, NamedTuple

import numpy as np

from ..core.block import Row
from ..core.ramp import Ramp
from ..core.round_robin import ENDLESS, shares_of
from ..errors import ResumableError, logger
from ..randomness import Indices
from ..state.snapshot import Snapshot
from . import order
from .lanes import Need
from .peers import NoPeers, Tag
from .profile import EXCHANGE, OTHER_RANKS, Timings
from .supply import AHEAD_BYTES, ChunkRows, HeldRow, RowsByLane, Supply, Workers, WorkerSupply

LastRows = Literal["drop", "even", "uneven"]
"""What becomes of rows that are too few for a full step. "even" gives every rank a batch, and "uneven" may not."""


class Step(NamedTuple):
    rows: list[Row]
    """This rank's."""
    used: dict[int, list[HeldRow]]
    """The rows that each own lane gives to this step, on whichever rank."""
    turn_before: int
    turn_after: int
    rows_before: int
    rows_after: int


class LaneFailed(Exception):
    """All ranks have reached a lane's error together, so they can still talk."""

    def __init__(self, error: Exception) -> None:
        self.error = error


class Steps:
    """Once in many steps the ranks agree on each lane's rows at hand, and those with a surplus pass rows on."""

    def __init__(
        self,
        snapshot: Snapshot,
        ramp: Ramp,
        last_rows: LastRows,
        peers: NoPeers,
        workers: Workers,
        timings: Timings,
        gossip: Callable[[], Any],
        trained: RowsByLane,
        collates_own_way: bool,
    ) -> None:
        self._ramp, self._peers = ramp.in_epoch(snapshot.epoch), peers
        self._last_rows, self._timings, self._gossip = last_rows, timings, gossip
        self.heard: list[Any] = []
        """What `gossip` gave on each rank at the last agreement."""
        self._row_bytes = 0
        """The mean size of a row in the lane that has the largest, over all ranks."""
        self._begin_at(snapshot)
        if workers.count and snapshot.lanes:
            first, rows = self._first_needs(), self._chunk_rows()
            self._supply: Supply = WorkerSupply(snapshot, timings, trained, workers, first, rows)
        else:
            self._supply = Supply(snapshot, timings, trained, rows_may_be_changed=collates_own_way)

    def _begin_at(self, snapshot: Snapshot) -> None:
        peers, self._snapshot, self._turn, self._rows = self._peers, snapshot, snapshot.turn, snapshot.rows
        self._batch_size = self._ramp.size_at(self._rows)
        """Of the steps that are dealt next."""
        self._dealt: deque[Step] = deque()
        """Those that the iteration has not come to."""
        self.short_step: Step | None = None
        """The last step, if it has been dealt and is not full."""
        self._live = snapshot.plan.lanes if peers.size > 1 else len(snapshot.lanes)
        self._sizes = np.full(snapshot.plan.lanes, ENDLESS if peers.size > 1 else 0)
        """The rows that each lane had left at the last agreement, if it is known to have ended."""
        self._sizes[list(snapshot.lanes)] = ENDLESS

    def go_back(self, snapshot: Snapshot) -> None:
        """As `Supply.go_back`. A new iteration goes on from there."""
        self._begin_at(snapshot)
        self._supply.go_back(snapshot, self._first_needs())
        self._supply.expect(self._chunk_rows())

    @property
    def _step_rows(self) -> int:
        return self._batch_size * self._peers.size

    @property
    def _horizon(self) -> int:
        """Steps between agreements."""
        return max(2, min(16, 256 // self._batch_size))

    def _chunk_rows(self) -> ChunkRows:
        return ChunkRows(self._need(1), max(8, self._need(self._horizon)))

    @property
    def batches_that_fit(self) -> int:
        """How many batches the bound in bytes allows to be made ahead. It is the same on all ranks."""
        return AHEAD_BYTES // max(1, self._row_bytes * self._batch_size)

    def _first_needs(self) -> dict[int, Need]:
        """A resume waits for its first step only, so each lane gives just its rows of that step, and many give none."""
        shares = shares_of(self._step_rows, self._sizes, self._turn)[0].tolist()
        return {lane: Need(shares[lane], shares[lane]) for lane in self._snapshot.lanes}

    def _needs(self, steps: int, part: float = 1.0) -> dict[int, Need]:
        """For `steps` if the rows are small enough, and else for fewer, down to one. Or a `part` of that."""
        return dict.fromkeys(self._snapshot.lanes, Need(int(self._need(1) * part), int(self._need(steps) * part)))

    def _need(self, steps: int) -> int:
        """Rows at hand in each lane that fill `steps`. When few lanes are left, their owners' memory bounds it."""
        one, wanted = (-(-count * self._step_rows // max(1, self._live)) for count in (1, steps))
        return max(one, min(wanted, 4 * steps * self._batch_size))

    def __iter__(self) -> Iterator[Step]:
        horizon = 1
        while True:
            size, steps_of_size = next(self._ramp.stretches(self._rows, self._snapshot.world_size))
            if size != self._batch_size:
                self._batch_size, horizon = size, 1
                self._supply.expect(self._chunk_rows())
            # A lane that is found to have ended raises the others' need, so this cannot spin.
            is_first = self._rows == self._snapshot.rows
            reports = self._agree(self._first_needs() if is_first else self._needs(horizon))
            lanes, waiting = order.sequence(reports, self._turn)
            if count := min(steps_of_size, len(lanes) // self._step_rows):
                horizon = min(2 * horizon, self._horizon)
                self._dealt.extend(self._deal(lanes[: count * self._step_rows].reshape(count, -1)))
                for number in range(count):
                    self._supply.fill(self._needs(horizon, number / count))  # spreads the wait over the steps
                    yield self._dealt.popleft()
            elif waiting is None:
                if len(lanes) and self._last_rows != "drop":
                    self.short_step = self._last_step(lanes)
                    yield self.short_step
                elif len(lanes):
                    logger.warning(
                        "%d rows are too few for a last step of %d; they stay in the state.",
                        len(lanes),
                        self._step_rows,
                    )
                return
            elif order.has_failed(reports, waiting):
                raise LaneFailed(self._error_of(waiting))

    def _last_step(self, lanes: Indices) -> Step:
        """A rank without a batch would leave the others waiting in the model's own collective calls."""
        (step,), peers = self._deal(lanes[None]), self._peers
        if self._last_rows == "uneven" or len(lanes) >= peers.size:
            return step
        logger.warning(
            "The last step has %d rows for %d ranks, so the other ranks repeat them. To evaluate on each row exactly "
            "once, pass even_batches=False.",
            len(lanes),
            peers.size,
        )
        of_ranks = peers.gather(self._tag(), step.rows)
        return step if step.rows else step._replace(rows=of_ranks[peers.rank % len(lanes)])

    def take_back(self, unused: Sequence[Step], ramp: Ramp) -> None:
        """Return the rows of the last steps to their lanes, for a new iteration to deal them by `ramp`."""
        for step in reversed([*unused, *self._dealt]):
            for lane, rows in step.used.items():
                self._supply.buffers[lane].rows.extendleft(reversed(rows))
            self._turn, self._rows = step.turn_before, step.rows_before
        self._dealt.clear()
        self._ramp = ramp.in_epoch(self._snapshot.epoch)

    def _tag(self) -> Tag:
        return Tag.of("iterate", self._snapshot, self._ramp, self._rows)

    def hear(self) -> None:
        """Only the gossip of an agreement."""
        if self._peers.size > 1:
            self.heard = self._peers.gather(self._tag(), self._gossip())

    def _agree(self, needs: Mapping[int, Need]) -> Indices:
        self._supply.fill(needs)
        buffers, peers = self._supply.buffers, self._peers
        mine = [buffers[lane].report(needs[lane].most) for lane in sorted(buffers)]
        row_bytes = [max((buffer.row_bytes for buffer in buffers.values()), default=0)]
        reports = np.full(self._snapshot.plan.lanes, order.report(0, order.ENDED))
        if peers.size == 1:
            reports[sorted(buffers)] = mine
        else:
            start = perf_counter()
            answers = peers.gather(self._tag(), (mine, row_bytes[0], self._gossip()))
            self._timings.add(OTHER_RANKS, perf_counter() - start)
            told, row_bytes, self.heard = map(list, zip(*answers))
            for rank, theirs in enumerate(told):
                reports[rank :: peers.size] = theirs
        self._live, self._sizes, self._row_bytes = order.live_lanes(reports), order.sizes(reports), max(row_bytes)
        return reports

    def _deal(self, lanes: Any) -> list[Step]:
        """The steps whose rows come from `lanes`, of shape (steps, rows)."""
        rank, buffers = self._peers.rank, self._supply.buffers
        owners = lanes % self._peers.size
        targets = order.destinations(owners, self._peers.size)
        outgoing: dict[int, list[Row]] = {}
        used: list[dict[int, list[HeldRow]]] = [{} for _ in lanes]
        own = owners == rank
        for step, lane, target in zip(np.nonzero(own)[0].tolist(), lanes[own].tolist(), targets[own].tolist()):
            held = buffers[lane].rows.popleft()
            outgoing.setdefault(target, []).append(held[0])
            used[step].setdefault(lane, []).append(held)
        kept = outgoing.pop(rank, [])
        incoming = self._exchange(outgoing) if (owners != targets).any() else {}
        sources = {owner: iter(rows) for owner, rows in {**incoming, rank: kept}.items()}
        steps = []
        for step, senders in enumerate(owners[targets == rank].reshape(len(lanes), -1).tolist()):
            turn, before, self._turn = self._turn, self._rows, int(lanes[step, -1]) + 1
            self._rows += lanes.shape[1] * self._snapshot.world_size // self._peers.size
            rows = [next(sources[sender]) for sender in senders]
            steps.append(Step(rows, used[step], turn, self._turn, before, self._rows))
        return steps

    def _exchange(self, outgoing: Mapping[int, list[Row]]) -> dict[int, list[Row]]:
        start = perf_counter()
        incoming = self._peers.exchange(outgoing)
        self._timings.add(EXCHANGE, perf_counter() - start)
        return incoming

    def _error_of(self, lane: int) -> Exception:
        error = self._supply.buffers[lane].error if lane in self._supply.buffers else None
        told = error and (
            type(error) if isinstance(error, ResumableError) else ResumableError,
            f"{type(error).__name__}: {error}",
        )
        owner = lane % self._peers.size
        kind, text = self._peers.gather(self._tag(), told)[owner]
        return error or kind(f"Lane {lane}, on rank {owner}, failed with {text}")

    def collect_times(self) -> None:
        self._supply.collect_times()

    def close(self) -> None:
        self._supply.close()
