"""The files of a checkpoint's folder, and which of them make up a save.

A save is either one file with the whole job's state, or a file from each rank. A folder can hold several, after a kill
or because it is a copy that is never cleaned. What they hold decides between them. The files' times never do, since a
download sets those anew.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple, TypedDict

from ..errors import StateMismatchError
from .location import Location
from .merging import merge_states
from .schema import State, checked

Extra = dict[str, Any]
"""The caller's own JSON, kept beside the state."""
Step = tuple[int, int]
"""An epoch, and the batches given in it."""

STATE_FILE = "data_state.json"
TRAINER_STATE = "trainer_state.json"
SAVED_FILE = re.compile(r"data_state(?:\.rank-(\d+)-of-(\d+)(\.at-\d+-\d+)?)?\.json")


class Content(TypedDict):
    state: State
    extra: Extra
    manifest: dict[str, str]


def rank_file(rank: int, world_size: int) -> str:
    return f"data_state.rank-{rank:05d}-of-{world_size:05d}.json"


class SavedFile(NamedTuple):
    file: Location
    content: Content

    @property
    def step(self) -> Step:
        return step_of(self.content["state"])

    @property
    def name_aside(self) -> str:
        """Under which a rank keeps this file while it writes its next, until the other ranks have written theirs."""
        return rank_file(*place_of(self.file.name)).replace(".json", ".at-{}-{}.json".format(*self.step))

    @property
    def is_aside(self) -> bool:
        return ".at-" in self.file.name


def step_of(state: State) -> Step:
    return state["epoch"], state["batches"] or 0


def place_of(name: str) -> tuple[int, int]:
    """The rank and the world size in a file's name. The whole job's file has (0, 0)."""
    match = SAVED_FILE.fullmatch(name)
    return (int(match[1]), int(match[2])) if match and match[1] else (0, 0)


def names_in_save(name: str) -> list[str]:
    """Of the files that belong with one that has just been written."""
    _, world_size = place_of(name)
    return [rank_file(rank, world_size) for rank in range(world_size)] or [name]


def read_file(file: Location) -> Content:
    try:
        content = json.loads(file.read())
    except FileNotFoundError:
        raise StateMismatchError(f"{file} is missing. Check the path. Load a folder that save() completed.") from None
    except ValueError as error:
        raise StateMismatchError(f"{file} is cut off or damaged ({error}). Load an earlier checkpoint.") from None
    if isinstance(content, dict) and {"state", "manifest", "extra"} <= content.keys():
        return Content(state=content["state"], extra=content["extra"], manifest=content["manifest"])
    return Content(state=content, extra={}, manifest={})  # a bare state, from json.dump(loader.state_dict())


def sound_files(folder: Location, names: Iterable[str]) -> list[SavedFile]:
    files = []
    for name in names:
        with suppress(StateMismatchError):  # it is damaged, or a writer has just removed it
            content = read_file(folder / name)
            checked(content["state"])
            files.append(SavedFile(folder / name, content))
    return files


def finished_saves(files: Iterable[SavedFile]) -> list[list[SavedFile]]:
    """The one that has come furthest is first."""
    by_size: dict[int, list[SavedFile]] = defaultdict(list)
    for each in files:
        by_size[place_of(each.file.name)[1]].append(each)
    saves = [[each] for each in by_size.pop(0, [])]
    for world_size, own in by_size.items():
        for step in {each.step for each in own}:
            save = _of_each_rank(own, step)
            with suppress(StateMismatchError):
                merge_states(each.content["state"] for each in save)
                if len(save) == world_size:
                    saves.append(save)
    return sorted(saves, key=_how_far, reverse=True)


def _of_each_rank(files: list[SavedFile], step: Step) -> list[SavedFile]:
    """A rank that has run out stays at its last step while the others go on."""
    by_rank = {}
    for each in sorted(files, key=lambda each: (each.step, not each.is_aside)):
        if each.step == step or (each.content["state"]["finished"] and (step[0], 0) <= each.step < step):
            by_rank[place_of(each.file.name)[0]] = each
    return [by_rank[rank] for rank in sorted(by_rank)]


def _how_far(save: list[SavedFile]) -> tuple[int, int, bool, int]:
    states, step = [each.content["state"] for each in save], save[0].content["extra"].get("step")
    rows = sum(lane["rows"] for state in states for lane in state["lanes"].values())
    return states[0]["epoch"], rows, states[0]["finished"], step if isinstance(step, int) else 0


def trainers_step(folder: Location) -> int | None:
    """That of the weights, if the folder is a checkpoint of Trainer."""
    try:
        return int(json.loads((folder / TRAINER_STATE).read())["global_step"])
    except (OSError, ValueError, KeyError):
        return None
