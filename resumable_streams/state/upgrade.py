"""The door: a state of any format becomes the present types here, and nothing behind it asks for the format.

A run also keeps what it began with, which `Rules` and each stage's `Defaults` hold from here on.
"""

from ..core.node import Node, saved_node
from ..core.plan import Plan
from ..core.rules import Rules
from ..stages import version1
from .lane_snapshot import LaneSnapshot
from .schema import State
from .snapshot import Snapshot


def saved_plan(state: State) -> Node:
    """The state's own nodes. They tell what its positions mean, and cannot read."""
    root = saved_node(state["plan"])
    if state["version"] == 1:
        return version1.with_sizes_marked(root)
    return root


def saved_snapshot(state: State) -> Snapshot:
    plan = Plan(
        saved_plan(state),
        state["features"],
        lanes=state["lane_count"],
        seed=state["seed"],
        seed_is_shared=True,
        rules=version1.RULES if state.get("rules", 1) == 1 else Rules(),
        began=state.get("began", 2),
    )
    lanes = {int(number): LaneSnapshot.of(lane) for number, lane in state["lanes"].items()}
    order = (state["turn"], state["rows"], state["batches"], state["finished"])
    return Snapshot(plan, state["world_size"], state["epoch"], lanes, *order)
