"""Turning a saved state back into a snapshot of the present plan."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ..core.plan import Plan
from ..errors import StateMismatchError
from . import version1
from .changes.context import RestoreContext, another_pipeline
from .changes.fit import fit
from .lane_snapshot import LaneSnapshot
from .merging import as_one
from .positions import mark_blocks_in_hand, open_files
from .snapshot import Snapshot

_CHANGES = frozenset({"files", "weights"})


def restore(
    plan: Plan, lanes: int | None, saved: object, allow: Collection[str], manifest: Mapping[str, str] | None
) -> Snapshot:
    """The snapshot that `saved` stands for in `plan`, or a refusal that names the difference."""
    allow = frozenset([allow] if isinstance(allow, str) else allow)
    if allow - _CHANGES:
        raise ValueError(f"allow may hold {sorted(_CHANGES)}, and holds {sorted(allow - _CHANGES)}.")
    state = as_one(saved)
    count = state["lane_count"]
    if lanes not in (None, count):
        raise StateMismatchError(f"This state has {count} lanes and the stream has lanes={lanes}. Leave lanes= out.")
    if state.get("rules", 1) == 1:
        plan = version1.as_released(plan)
    opened = [anchor for lane in state["lanes"].values() for anchor in open_files(state["plan"], lane["position"])]
    context = RestoreContext(
        allow, count, state["epoch"], plan.rules, manifest or {}, opened, len(state["lanes"]) == count
    )
    root, move = fit(plan.root, state["plan"], context)
    changed = bool(context.additions or context.removals)
    if not changed and plan.features and state["features"] not in (None, plan.features):
        raise another_pipeline(f"the features were {state['features']} and are {plan.features} now")
    plan = replace(plan, root=root.resolve(count), lanes=count, seed=state["seed"], seed_is_shared=True)
    snapshots = {}
    for number, lane in state["lanes"].items():
        position = move(lane["position"])
        if changed:
            mark_blocks_in_hand(plan.description, position)
        snapshots[int(number)] = LaneSnapshot.of({**lane, "position": position})
    order = (state["turn"], state["rows"], state["batches"], state["finished"])
    return Snapshot(plan, state["world_size"], state["epoch"], snapshots, *order)
