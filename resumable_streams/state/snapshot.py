"""A snapshot: a resolved plan with the position of each lane. A state is its saved form."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace

from ..core.block import Block
from ..core.cursor import Cursor
from ..core.lane import Lane
from ..core.plan import Plan
from ..errors import StateMismatchError
from ..ledger.check import LedgerCheck
from .lane_snapshot import LaneSnapshot
from .lazy_ledger import LazyLedger, LedgerTracker
from .schema import State, sealed
from .windows import Windows


@dataclass(frozen=True)
class Snapshot:
    """Where a job stands, or that part of it whose lanes are in `lanes`.

    >>> plan = rs.resumable([{"n": n} for n in range(6)]).run.plan.resolve(lanes=2, world_size=1)
    >>> Snapshot.start(plan, world_size=1, epoch=0, lanes=[1]).state()["lanes"]
    {'1': {'rows': 0, 'position': {'at': None}, 'ledger': {}}}
    """

    plan: Plan
    world_size: int
    epoch: int
    lanes: Mapping[int, LaneSnapshot]
    turn: int = 0
    """The next row comes from the first lane at or after this one that has rows."""
    rows: int = 0
    batches: int | None = None
    finished: bool = False
    """Whether the iteration had ended, so that the next one starts a new pass."""

    @classmethod
    def start(cls, plan: Plan, world_size: int, epoch: int, lanes: Iterable[int]) -> "Snapshot":
        return cls(plan, world_size, epoch, dict.fromkeys(lanes, LaneSnapshot()))

    def lane(self, number: int) -> Lane:
        at = self.lanes[number]
        return self.plan.lane(number, self.epoch, at.carryover, recovering=at.lazy_ledger is None)

    def open(self, number: int, top: Callable[[Block], Block] | None = None) -> Cursor:
        """A lane at its position. Each of its blocks goes through `top`."""
        lane, position = self.lane(number), self.lanes[number].position
        lane.rebuilding.check = self.ledger_check(number)
        blocks = self.plan.open(lane, position)
        return Cursor(map(top, blocks) if top else blocks, position, lane.close)

    def on_scratch(self) -> "Snapshot":
        """For reading rows that the run itself has still to read: see `Node.on_scratch`."""
        return replace(self, plan=replace(self.plan, root=self.plan.root.on_scratch()))

    def ledger_check(self, number: int) -> LedgerCheck | None:
        _, position, lazy_ledger, *_ = self.lanes[number]
        if lazy_ledger is None or not position["at"] or self.plan.root.has_fixed_rows:
            return None
        # A stage that skips bad rows has the position of the node below it, which passes over those too.
        top = None if "bad" in position else position["at"]
        return LedgerCheck(LazyLedger(lazy_ledger).beyond(self.plan.root, position), top)

    def ledger_tracker(self, number: int) -> LedgerTracker:
        # `beyond` drops the rows before a later position for good, so the reader must not have this snapshot's ledger.
        lane = self.lanes[number]
        return LedgerTracker(self.plan.root, lane.lazy_ledger and LazyLedger(lane.lazy_ledger), lane.counters)

    def only(self, lanes: Iterable[int], remedy: str) -> "Snapshot":
        lanes = list(lanes)
        if missing := [lane for lane in lanes if lane not in self.lanes]:
            raise StateMismatchError(
                f"This state has the lanes {sorted(self.lanes)[:8]} of {self.plan.lanes}, saved on {self.world_size} "
                f"ranks, and this process needs {missing[:8]}. {remedy}"
            )
        return replace(self, lanes={lane: self.lanes[lane] for lane in lanes})

    def state(self) -> State:
        plan = self.plan
        windows: Windows = {}
        lanes = {str(number): lane.state(plan.root, windows) for number, lane in self.lanes.items()}
        return sealed(
            {
                "epoch": self.epoch,
                "finished": self.finished,
                "batches": self.batches,
                "rows": self.rows,
                "turn": self.turn,
                "world_size": self.world_size,
                "lane_count": plan.lanes,
                "seed": plan.seed,
                "rules": plan.rules.version,
                "began": plan.began,
                "features": plan.features,
                "plan": plan.description,
                **({"excluded": plan.excluded} if plan.excluded else {}),
                **({} if plan.weights is None else {"weights": plan.weights}),
                "lanes": lanes,
                "windows": windows,
            }
        )
