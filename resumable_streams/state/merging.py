"""Joining the states of several ranks or workers into one."""

from collections.abc import Iterable, Mapping

from ..core.plan import digest
from ..errors import StateMismatchError
from .schema import LaneState, State, checked, sealed
from .upgrade import saved_snapshot

_OF_THE_PLAN = ("plan", "features", "seed", "lane_count", "rules", "excluded")


def as_one(state: object) -> State:
    """One state from any that we accept: ours, a StatefulDataLoader's, or a list of either."""
    if isinstance(state, (list, tuple)):
        return _joined([as_one(each) for each in state])
    if isinstance(state, Mapping) and "_snapshot" in state:
        if state["_steps_since_snapshot"]:
            raise StateMismatchError(
                f"This state is {state['_steps_since_snapshot']} batches past its last snapshot, which only "
                "StatefulDataLoader can replay. Save on a multiple of snapshot_every_n_steps."
            )
        snapshot = state["_snapshot"]
        workers = [checked(worker["dataset_state"]) for worker in snapshot["_worker_snapshots"].values()]
        return _of_stock_loader(_joined(workers), snapshot["_snapshot_step"], state)
    if isinstance(state, Mapping) and "dataset_state" in state and "_num_yielded" in state:
        return _of_stock_loader(checked(state["dataset_state"]), state["_num_yielded"], state)
    return checked(state)


def _of_stock_loader(state: State, batches: int, outer: Mapping[str, object]) -> State:
    return sealed({**state, "batches": batches, "finished": outer["_iterator_finished"]})


def merge_states(states: Iterable[object]) -> State:
    """The whole job's state, from the state of every rank. It loads on any layout."""
    merged = as_one(list(states))
    if missing := missing_lanes(merged, range(merged["lane_count"])):
        raise StateMismatchError(
            f"These states lack {missing}. Pass the state of each of the {merged['world_size']} ranks."
        )
    return merged


def missing_lanes(state: State, wanted: Iterable[int]) -> str | None:
    missing = [lane for lane in wanted if str(lane) not in state["lanes"]]
    return f"the lanes {missing[:8]}{' and more' * (len(missing) > 8)} of {state['lane_count']}" if missing else None


def _joined(states: list[State]) -> State:
    if not states:
        raise StateMismatchError("There are no states to merge. Pass the state of every rank.")
    first = states[0]
    lanes: dict[str, LaneState] = {}
    plans = {digest([each.get(key) for key in _OF_THE_PLAN]): each for each in states}
    prints = {saved_snapshot({**each, "lanes": {}}).plan.fingerprint for each in plans.values()}
    if len(prints) > 1:
        raise StateMismatchError("These states are of different pipelines, files or lanes. Merge those of one job.")
    # A rank that has run out stays at its last step while the others go on.
    steps = {(each["epoch"], each["batches"]) for each in states if not each["finished"]}
    if len(steps) > 1 or len({each["epoch"] for each in states}) > 1:
        found = sorted({(each["epoch"], each["batches"]) for each in states}, key=str)
        raise StateMismatchError(
            f"These states are of different steps: (epoch, batches) = {found}. Save all at one step."
        )
    for each in states:
        for number, lane in each["lanes"].items():
            if lanes.setdefault(number, lane) != lane:
                raise StateMismatchError(f"These states give lane {number} two positions. Merge those of one step.")
    # torchdata's workers each have a turn of their own. The row count gives the one that a single reader would have.
    turns, rows = {each["turn"] for each in states}, sum(lane["rows"] for lane in lanes.values())
    return sealed(
        {
            **first,
            "finished": all(each["finished"] for each in states),
            "batches": None if first["batches"] is None else max(each["batches"] or 0 for each in states),
            "rows": rows,
            "turn": first["turn"] if len(turns) == 1 else rows % first["lane_count"],
            "lanes": dict(sorted(lanes.items(), key=lambda item: int(item[0]))),
            "windows": {name: window for each in states for name, window in each.get("windows", {}).items()},
        }
    )
