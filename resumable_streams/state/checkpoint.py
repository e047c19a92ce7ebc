"""Writing a state to a folder as readable JSON, and reading it again."""

import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress

from ..errors import StateMismatchError, warn
from .location import Folder as Folder
from .location import Location
from .merging import merge_states
from .saves import (
    SAVED_FILE,
    Content,
    SavedFile,
    finished_saves,
    names_in_save,
    place_of,
    read_file,
    sound_files,
    step_of,
    trainers_step,
)
from .saves import STATE_FILE as STATE_FILE
from .saves import Extra as Extra
from .saves import rank_file as rank_file
from .schema import State, window_names, without_windows
from .window_files import WindowFiles

_TEMPORARY_FILE = re.compile(rf"\.({SAVED_FILE.pattern})\.[0-9a-f]+\.tmp")


def write(place: Folder, name: str, state: State, manifest: dict[str, str], extra: Mapping[str, object]) -> None:
    """Write one file of a save. A kill at any moment leaves a save that loads, if the folder had one.

    The state's windows go first, into files of their own. The writer that finishes the save removes the folder's other
    saves, and their windows.
    """
    folder, (_, world_size) = Location.of(place), place_of(name)
    text = json.dumps(Content(state=without_windows(state), extra=dict(extra), manifest=manifest), indent=1)
    windows = WindowFiles(folder)
    windows.write(state.get("windows", {}))
    _remove_temporary_files(folder, name)
    for earlier in sound_files(folder, [name] if world_size > 1 else []):
        if earlier.step != step_of(state):
            (folder / earlier.name_aside).write(json.dumps(earlier.content).encode())
            folder.sync()
    (folder / name).write(text.encode())
    folder.sync()
    names = _saved_names(folder)
    if not set(names) <= set(names_in_save(name)) or windows.folder.names():
        _clean_up(folder, name, names)


def _remove_temporary_files(folder: Location, name: str) -> None:
    """A killed writer's file looks like that of a live one on another machine, so live writers try again."""
    rank, world_size = place_of(name)
    for each in folder.names():
        if match := _TEMPORARY_FILE.fullmatch(each):
            its_rank, its_size = place_of(match[1])
            if its_size != world_size or its_rank == rank:  # the other ranks of this save remove their own
                with suppress(OSError):  # another user's leftover must not prevent a save
                    (folder / each).remove()


def _clean_up(folder: Location, written: str, names: list[str]) -> None:
    files = sound_files(folder, names)
    saves = finished_saves(files)
    own = next((save for save in saves if any(each.file.name == written for each in save)), None)
    if own is None:  # other ranks are behind this one
        unused = [each.file.name for each in files if saves and _is_behind(each, saves[0], place_of(written))]
    else:
        kept = [each for each in files if each in own or _may_be_needed(each, own)]
        unused = sorted(set(names).difference(each.file.name for each in kept))
    for name in unused:
        (folder / name).remove()
    folder.sync()
    if own is not None:
        with suppress(OSError):  # another writer has replaced this save, and cleans up after it
            # A window that is newer than a rank's file may be of a rank that has gone on to its next save.
            began = min(each.file.modified() for each in own) if len(own) > 1 else math.inf
            names_in_use = {name for each in kept for name in window_names(each.content["state"])}
            WindowFiles(folder).remove_others(names_in_use, began)


def _is_behind(file: SavedFile, save: list[SavedFile], place: tuple[int, int]) -> bool:
    is_own = file.is_aside and place_of(file.file.name) == place == (place[0], len(save))
    return is_own and file.step < save[place[0]].step


def _may_be_needed(file: SavedFile, save: list[SavedFile]) -> bool:
    """Whether a file outside the save is of a rank that has gone on since, or is about to."""
    rank, world_size = place_of(file.file.name)
    if not world_size or world_size != place_of(save[0].file.name)[1]:
        return False
    if not file.is_aside or file.step == save[rank].step:
        return True
    return save[rank].is_aside and file.step > save[rank].step


def _saved_names(folder: Location) -> list[str]:
    return list(filter(SAVED_FILE.fullmatch, folder.names()))


def files_in(place: Folder) -> list[Location]:
    """The files that make up the folder's state, present or not; none if it has no state."""
    return _choose(Location.of(place))[0]


def _choose(folder: Location) -> tuple[list[Location], bool]:
    """Also tells whether a later save, or one that is damaged, is passed over."""
    if not (names := _saved_names(folder)):
        return [folder] if folder.is_file() else [], False
    only = names_in_save(names[0])
    files = [] if set(names) <= set(only) else sound_files(folder, names)
    if not (saves := finished_saves(files)):
        return [folder / name for name in only], False
    step = trainers_step(folder)
    if of_step := [save for save in saves if step is not None and save[0].content["extra"].get("step") == step]:
        return [each.file for each in of_step[0]], False
    has_later = len(files) < len(names) or max(each.step for each in files) > max(each.step for each in saves[0])
    is_in_a_save = all(any(each in save for save in saves) for each in files) and len(files) == len(names)
    return [each.file for each in saves[0]], has_later and not is_in_a_save


def read(place: Folder) -> tuple[State, dict[str, str], Extra]:
    """The whole job's state, its manifest, and what was saved beside them."""
    folder = Location.of(place)
    files, passes_over = _choose(folder)
    if passes_over:
        warn(f"{folder}: the newest save lacks a usable file from some rank, so the earlier {files[0].name} is loaded.")
    contents = list(map(read_file, files or [folder / STATE_FILE]))
    try:
        return merge_states(each["state"] for each in contents), contents[0]["manifest"], contents[0]["extra"]
    except StateMismatchError as error:
        raise StateMismatchError(f"{folder}: {error}") from None


def windows_of(place: Folder) -> WindowFiles:
    """Those of the state that `read` gives."""
    folder = Location.of(place)
    return WindowFiles(folder.parent if folder.is_file() else folder)
