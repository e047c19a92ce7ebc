"""What `stream.documents` takes for a checkpoint: the saves of the loader and of each framework."""

import os
import pickle
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from resumable_streams_lightning import states_in

from ...errors import ResumableError, StateMismatchError
from ...state import checkpoint
from ...state.location import Location
from ...state.merging import merge_states
from ...state.schema import State

_ACCELERATE_FOLDER = "data_loader"


class Save(NamedTuple):
    state: State
    manifest: Mapping[str, str]
    extra: checkpoint.Extra
    folder: Location | None = None


def read_save(saved: object, *, needs_steps: bool = True) -> Save:
    """With `needs_steps` it must be that of an `rs.ResumableLoader`, whose steps can be worked out."""
    if isinstance(saved, (str, os.PathLike)):
        save = _of_lightning(_loaded(Path(saved))) if Path(saved).suffix == ".ckpt" else _in_folder(Location.of(saved))
    elif isinstance(saved, Mapping) and "loops" in saved:
        save = _of_lightning(saved)
    else:
        save = Save(_whole(saved) if needs_steps else merge_states([saved]), {}, {})
    if needs_steps and save.state["batches"] is None and save.state["world_size"] > 1:
        raise _other_order()
    return save


def _in_folder(folder: Location) -> Save:
    if checkpoint.files_in(folder / _ACCELERATE_FOLDER):
        folder /= _ACCELERATE_FOLDER
    elif not checkpoint.files_in(folder) and (own := [name for name in folder.names() if "checkpoint" in name]):
        raise StateMismatchError(f"{folder} has no data state of its own. Name one checkpoint, such as {max(own)}.")
    return Save(*checkpoint.read(folder), folder)


def _loaded(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)  # the weights are never read
    except pickle.UnpicklingError:
        raise ResumableError(
            f"{path} holds objects that only pickle can load. If you trust it, pass "
            'torch.load(path, map_location="cpu", weights_only=False) in its place.'
        ) from None


def _of_lightning(saved: Any) -> Save:
    loaders: list[Any] = states_in(saved)
    if len(loaders) != 1 or "data_state" not in loaders[0]:
        raise _other_order()
    own = loaders[0]
    extra = {"step": saved["global_step"], "global_batch": own["global_batch"], "has_ramp": own.get("has_ramp")}
    return Save(merge_states([own["data_state"]]), own["manifest"], extra)


def _whole(saved: object) -> State:
    states = saved if isinstance(saved, (list, tuple)) else [saved]
    if any(isinstance(each, Mapping) and ("_snapshot" in each or "dataset_state" in each) for each in states):
        raise _other_order()
    return merge_states(states)


def _other_order() -> ResumableError:
    return ResumableError(
        "This state is not that of one rs.ResumableLoader, and other loaders make their steps in other orders. Pass "
        "the origins of the step's batches to stream.fetch."
    )
