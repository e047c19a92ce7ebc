"""The saved form of a position: plain JSON with a version and a checksum. See docs/state.md."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import msgspec
import xxhash

from ..errors import StateMismatchError

FORMAT = "resumable_streams"
VERSION = 2
State = dict[str, Any]

_KEYS = (
    *("plan", "features", "seed", "lane_count", "world_size", "epoch", "finished"),
    *("batches", "rows", "turn", "lanes", "checksum"),
)
_UNBINDING = ("root", "revision", "tags", "list")  # these may differ between ranks of one job
_encode = msgspec.json.Encoder(order="sorted").encode


def sealed(fields: Mapping[str, Any]) -> State:
    """A fresh copy of `fields`, with version and checksum."""
    content = {"version": VERSION, **fields, "format": FORMAT}
    content.pop("checksum", None)
    return {**msgspec.json.decode(msgspec.json.encode(content)), "checksum": _digest(content)}


def _digest(value: Any) -> str:
    return xxhash.xxh3_64_hexdigest(_encode(value))


def checked(state: Any) -> State:
    """A private copy of one state of ours, or a refusal."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"a dict with the keys {list(state)[:6]}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise StateMismatchError(f"This is not a state of resumable_streams, but {found}. Pass what state_dict() gave.")
    if state.get("version") not in range(1, VERSION + 1):
        raise StateMismatchError(
            f"This state has format version {state.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade resumable_streams."
        )
    if missing := [key for key in _KEYS if key not in state]:
        raise StateMismatchError(f"This state is malformed: it lacks {missing}. Load it whole, or an earlier one.")
    try:
        copy = sealed(state)
    except (TypeError, OverflowError) as error:
        raise StateMismatchError(f"This state is malformed: {error}. Load it as it was saved.") from None
    if copy["checksum"] != state["checksum"]:
        raise StateMismatchError(
            f"This state is malformed: its checksum is {state['checksum']}, and its content's {copy['checksum']}. "
            "It was edited or lost a part on the way. Load it as it was saved, or an earlier one."
        )
    return copy


def fingerprint(plan: Any, features: str | None, seed: int, lanes: int) -> str:
    def binding(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: binding(item) for key, item in value.items() if key not in _UNBINDING}
        return [binding(item) for item in value] if isinstance(value, list) else value

    return _digest([binding(plan), features, seed, lanes])


def as_one(state: Any) -> State:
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


def _of_stock_loader(state: State, batches: int, outer: Mapping[str, Any]) -> State:
    return sealed({**state, "batches": batches, "finished": outer["_iterator_finished"]})


def merge_states(states: Iterable[Any]) -> State:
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
    lanes: dict[str, Any] = {}
    prints = {fingerprint(each["plan"], each["features"], each["seed"], each["lane_count"]) for each in states}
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
    # Readers that never agreed on a turn were, while all lanes lived, where the row count puts them.
    turns, rows = {each["turn"] for each in states}, sum(lane["rows"] for lane in lanes.values())
    return sealed(
        {
            **first,
            "finished": all(each["finished"] for each in states),
            "batches": None if first["batches"] is None else max(each["batches"] or 0 for each in states),
            "rows": rows,
            "turn": first["turn"] if len(turns) == 1 else rows % first["lane_count"],
            "lanes": dict(sorted(lanes.items(), key=lambda item: int(item[0]))),
        }
    )


def anchors(value: Any, key: str, weight: float = 1.0) -> Iterator[tuple[dict[str, Any], float]]:
    """The dicts within a position that have `key`, each with the share of its reading that is this lane's."""
    if isinstance(value, dict):
        if key in value:
            yield value, weight
            return
        weight /= value.get("stride", 1)
    for item in value.values() if isinstance(value, dict) else value if isinstance(value, list) else ():
        yield from anchors(item, key, weight)
