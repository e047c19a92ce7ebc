"""The saved form of a snapshot: plain JSON with a version and a checksum. See docs/state.md."""

from collections.abc import Mapping
from typing import TypedDict, cast

import msgspec

from ..core.config import Description
from ..core.plan import digest
from ..core.position import Position
from ..errors import StateMismatchError
from ..ledger.counters import Counters
from .windows import Windows

FORMAT = "resumable_streams"
VERSION = 3


class _LaneSinceVersion1(TypedDict):
    rows: int
    position: Position


class LaneState(_LaneSinceVersion1, total=False):
    ledger: dict[str, dict[str, str]]
    """See `SavedLedger`."""
    inherited: Mapping[str, object]
    """A `Carryover`."""
    counters: Counters
    windows: list[str]
    """The names of the windows that the lane's hints refer to."""


class _SinceVersion1(TypedDict):
    format: str
    version: int
    checksum: str
    plan: Description
    features: str | None
    seed: int
    lane_count: int
    world_size: int
    epoch: int
    finished: bool
    batches: int | None
    rows: int
    turn: int
    lanes: dict[str, LaneState]


class State(_SinceVersion1, total=False):
    rules: int
    """The version of the rules that decide the order. Without it, 1."""
    began: int
    """As in `Plan`. Without it, 2."""
    excluded: str
    weights: Mapping[str, float]
    """These two are as in `Plan`."""
    windows: Windows
    """Outside the checksum: any of them may be missing, and its name shows whether one is damaged."""


def sealed(fields: Mapping[str, object]) -> State:
    """A fresh copy of `fields`, with version and checksum. The windows are neither copied nor hashed."""
    content = {"version": VERSION, **fields, "format": FORMAT}
    content.pop("checksum", None)
    windows = content.pop("windows", None)
    state = cast(State, {**msgspec.json.decode(msgspec.json.encode(content)), "checksum": digest(content)})
    if windows and isinstance(windows, Mapping):
        state["windows"] = dict(windows)
    return state


def without_windows(state: State) -> State:
    bare = state.copy()
    bare.pop("windows", None)
    return bare


def window_names(state: State) -> set[str]:
    """Of the windows that the state refers to, whether it holds them or not."""
    return {name for lane in state["lanes"].values() for name in lane.get("windows", [])}


def checked(state: object) -> State:
    """A private copy of one state of ours, or a refusal."""
    if not isinstance(state, Mapping) or state.get("format") != FORMAT:
        found = f"a dict with the keys {list(state)[:6]}" if isinstance(state, Mapping) else f"a {type(state).__name__}"
        raise StateMismatchError(f"This is not a state of resumable_streams, but {found}. Pass what state_dict() gave.")
    if state.get("version") not in range(1, VERSION + 1):
        raise StateMismatchError(
            f"This state has format version {state.get('version')!r}, and this release reads up to {VERSION}. "
            "Upgrade resumable_streams."
        )
    if missing := sorted(State.__required_keys__ - state.keys()):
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
