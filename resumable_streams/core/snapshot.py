"""A snapshot in a stream: a resolved plan with the position of each lane. States are made from it and into it."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from ..errors import StateMismatchError
from ..state.schema import State, anchors, as_one, sealed
from .block import START, Position
from .node import RestoreContext, another_pipeline
from .plan import Plan

_CHANGES = frozenset({"files", "weights"})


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
                "features": plan.features,
                "plan": plan.description,
                "lanes": {str(number): lane._asdict() for number, lane in self.lanes.items()},
            }
        )


def restore(
    plan: Plan, lanes: int | None, state: Any, allow: Collection[str], manifest: Mapping[str, str] | None
) -> Snapshot:
    """The snapshot that `state` stands for in `plan`, or a refusal that names the difference."""
    allow = frozenset([allow] if isinstance(allow, str) else allow)
    if allow - _CHANGES:
        raise ValueError(f"allow may hold {sorted(_CHANGES)}, and holds {sorted(allow - _CHANGES)}.")
    state = as_one(state)
    count = state["lane_count"]
    if lanes not in (None, count):
        raise StateMismatchError(f"This state has {count} lanes and the stream has lanes={lanes}. Leave lanes= out.")
    open_files = [anchor for anchor, _ in anchors(state["lanes"], "place")]
    context = RestoreContext(
        allow, count, state["epoch"], manifest or {}, open_files, whole=len(state["lanes"]) == count
    )
    root, move = plan.root.fit(state["plan"], context)
    changed = bool(context.additions or context.removals)
    if not changed and plan.features and state["features"] not in (None, plan.features):
        raise another_pipeline(f"the features were {state['features']} and are {plan.features} now")
    points = {}
    for number, lane in state["lanes"].items():
        position = move(lane["position"])
        points[int(number)] = LaneSnapshot(lane["rows"], _marked(position) if changed else position)
    plan = replace(plan, root=root.resolve(count), lanes=count, seed=state["seed"], seed_is_shared=True)
    fields = {key: state[key] for key in ("world_size", "epoch", "turn", "rows", "batches", "finished")}
    return Snapshot(plan, lanes=points, **fields)


def _marked(value: Any) -> Any:
    """Flag every position with a block in hand: it may not come out the same again."""
    if isinstance(value, list):
        return [_marked(item) for item in value]
    if not isinstance(value, dict):
        return value
    marked = {key: _marked(item) for key, item in value.items()}
    return {**marked, "changed": True} if "at" in value and (value.get("skip") or "of" in value) else marked
