"""A snapshot: a resolved plan with the position of each lane. A state is its saved form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

from ..core.plan import Plan
from ..core.position import START, Position
from ..errors import StateMismatchError
from .schema import State, sealed


class LaneSnapshot(NamedTuple):
    rows: int
    position: Position


@dataclass(frozen=True)
class Snapshot:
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
        return cls(plan, world_size, epoch, dict.fromkeys(lanes, LaneSnapshot(0, START)))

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
                "features": plan.features,
                "plan": plan.description,
                "lanes": {str(number): lane._asdict() for number, lane in self.lanes.items()},
            }
        )
