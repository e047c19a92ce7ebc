"""States on disk: readable JSON, replaced atomically.

A save is either one file with the whole job's state, or a set of files with one from each rank. A folder can hold
several saves, after a kill or from an earlier release. The newest one that is finished counts.
"""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, TypedDict

from ..errors import StateMismatchError, warn
from .atomic import replace_file, sync_folder
from .merging import merge_states
from .schema import State, window_names, without_windows
from .window_files import WindowFiles

Folder = str | os.PathLike[str]
Extra = dict[str, Any]
"""The caller's own JSON, kept beside the state."""

STATE_FILE = "data_state.json"
_SAVED_FILE = re.compile(r"data_state(?:\.rank-\d+-of-(\d+))?\.json")
_TEMPORARY_FILE = re.compile(rf"\.({_SAVED_FILE.pattern})\.[0-9a-f]+\.tmp")


class _Content(TypedDict):
    state: State
    extra: Extra
    manifest: dict[str, str]


def rank_file(rank: int, world_size: int) -> str:
    return f"data_state.rank-{rank:05d}-of-{world_size:05d}.json"


def write(folder: Folder, name: str, state: State, manifest: dict[str, str], extra: Mapping[str, object]) -> None:
    """Write one file of a save. A kill at any moment leaves either the previous file or the new one.

    The state's windows go first, into files of their own. The writer that finishes the save removes the folder's other
    saves, and their windows.
    """
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    text = json.dumps(_Content(state=without_windows(state), extra=dict(extra), manifest=manifest), indent=1)
    windows = WindowFiles(folder)
    windows.write(state.get("windows", {}))
    own = _names_in_save(name)
    superseded = [path for path in _saved_files(folder) if path.name not in own]
    _remove_temporary_files(folder, except_for=own - {name})  # the other ranks of this save remove their own
    replace_file(folder / name, text.encode())
    sync_folder(folder)
    files = [folder / each for each in sorted(own)]
    if (superseded or windows.folder.exists()) and not _is_unfinished(files):
        for path in superseded:
            path.unlink(missing_ok=True)
        sync_folder(folder)
        _remove_unused_windows(windows, files)


def _remove_unused_windows(windows: WindowFiles, files: list[Path]) -> None:
    """A window that is newer than one of the save's files may be of a rank that has gone on to its next save."""
    with suppress(OSError, StateMismatchError):  # another writer has replaced this save, and cleans up after it
        began = min(path.stat().st_mtime_ns for path in files)
        windows.remove_others({name for path in files for name in window_names(_read_file(path)["state"])}, began)


def _remove_temporary_files(folder: Path, except_for: set[str]) -> None:
    """A killed writer's file looks like that of a live one on another machine, so live writers try again."""
    for path in folder.glob(".data_state*.tmp"):
        if (match := _TEMPORARY_FILE.fullmatch(path.name)) and match[1] not in except_for:
            with suppress(OSError):  # another user's leftover must not prevent a save
                path.unlink()


def _saved_files(folder: Path) -> list[Path]:
    return [path for path in folder.glob("data_state*.json") if _SAVED_FILE.fullmatch(path.name)]


def _world_size(name: str) -> int:
    """The number of rank files in the save that has a file of this name; 0 for the whole job's file."""
    match = _SAVED_FILE.fullmatch(name)
    return int(match[1]) if match and match[1] else 0


def _names_in_save(name: str) -> set[str]:
    world_size = _world_size(name)
    return {rank_file(rank, world_size) for rank in range(world_size)} or {name}


def _saves_in(folder: Path) -> list[list[Path]]:
    """The files of each save, present or not, with the newest save first."""
    newest: dict[int, tuple[int, str]] = {}
    for path in _saved_files(folder):
        with suppress(FileNotFoundError):  # a writer has just removed it
            size = _world_size(path.name)
            newest[size] = max(newest.get(size, (0, "")), (path.stat().st_mtime_ns, path.name))
    files = list(newest.values())
    if len(files) > 1:  # some file systems and archives keep only whole seconds, so times can be equal
        files.sort(key=lambda file: (file[0], _how_far(folder / file[1])), reverse=True)
    return [[folder / each for each in sorted(_names_in_save(name))] for _, name in files]


def _how_far(path: Path) -> tuple[int, int]:
    try:
        state = _read_file(path)["state"]
        return state["epoch"], state["rows"]
    except (StateMismatchError, KeyError, TypeError):
        return 0, 0


def _is_unfinished(files: list[Path]) -> bool:
    """Whether some rank has not written its file of this save: the file is missing, or is from another step."""
    if not all(path.exists() for path in files):
        return True
    if len(files) > 1:
        try:
            merge_states(_read_file(path)["state"] for path in files)
        except StateMismatchError:
            return True
    return False


def files_in(folder: Folder) -> list[Path]:
    """The files that make up the folder's state, present or not; none if it has no state."""
    folder = Path(folder)
    if folder.is_file():
        return [folder]
    saves = _saves_in(folder)
    if len(saves) > 1:
        saves = [files for files in saves if not _is_unfinished(files)] or saves
    return saves[0] if saves else []


def read(folder: Folder) -> tuple[State, dict[str, str], Extra]:
    """The whole job's state, its manifest, and what was saved beside them."""
    files = files_in(folder) or [Path(folder) / STATE_FILE]
    if (saves := _saves_in(Path(folder))) and saves[0] != files:
        warn(f"{folder}: the newest save lacks a usable file from some rank, so the earlier {files[0].name} is loaded.")
    contents = [_read_file(path) for path in files]
    try:
        return merge_states(each["state"] for each in contents), contents[0]["manifest"], contents[0]["extra"]
    except StateMismatchError as error:
        raise StateMismatchError(f"{folder}: {error}") from None


def windows_of(folder: Folder) -> WindowFiles:
    """Those of the state that `read` gives."""
    return WindowFiles(Path(folder).parent if Path(folder).is_file() else folder)


def _read_file(path: Path) -> _Content:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StateMismatchError(f"{path} is missing. Check the path. Load a folder that save() completed.") from None
    except ValueError as error:
        raise StateMismatchError(f"{path} is cut off or damaged ({error}). Load an earlier checkpoint.") from None
    if isinstance(content, dict) and {"state", "manifest", "extra"} <= content.keys():
        return _Content(state=content["state"], extra=content["extra"], manifest=content["manifest"])
    return _Content(state=content, extra={}, manifest={})  # a bare state, from json.dump(loader.state_dict())
