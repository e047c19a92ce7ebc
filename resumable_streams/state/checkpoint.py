"""States on disk: readable JSON, replaced atomically."""

import json
import os
import re
import secrets
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import StateMismatchError
from .schema import State, merge_states

Folder = str | os.PathLike[str]
STATE_FILE = "data_state.json"
_RANK_FILE = re.compile(r"data_state\.rank-\d+-of-(\d+)\.json")


def rank_file(rank: int, world_size: int) -> str:
    return f"data_state.rank-{rank:05d}-of-{world_size:05d}.json"


def write(folder: Folder, name: str, state: State, manifest: dict[str, str], extra: Mapping[str, object]) -> None:
    """A kill at any moment leaves either the previous file or the new one."""
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    temporary = folder / f".{name}.{secrets.token_hex(4)}.tmp"
    try:
        with temporary.open("w", encoding="utf-8") as file:
            json.dump({"state": state, "extra": extra, "manifest": manifest}, file, indent=1)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary, folder / name)
    finally:
        temporary.unlink(missing_ok=True)
    if os.name == "posix":
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def files_in(folder: Folder) -> list[Path]:
    """The files that make up the folder's state, present or not; none if it has no state."""
    folder = Path(folder)
    if folder.is_file() or (folder / STATE_FILE).is_file():
        return [folder if folder.is_file() else folder / STATE_FILE]
    matches = [match for path in folder.glob("data_state.rank-*") if (match := _RANK_FILE.fullmatch(path.name))]
    if not matches:
        return []
    world_size = int(max(matches, key=lambda match: (folder / match[0]).stat().st_mtime)[1])
    return [folder / rank_file(rank, world_size) for rank in range(world_size)]


def read(folder: Folder) -> tuple[State, dict[str, str], dict[str, Any]]:
    """The whole job's state, its manifest, and what was saved beside them."""
    contents = [_read_file(path) for path in files_in(folder) or [Path(folder) / STATE_FILE]]
    try:
        return merge_states(each["state"] for each in contents), contents[0]["manifest"], contents[0]["extra"]
    except StateMismatchError as error:
        raise StateMismatchError(f"{folder}: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise StateMismatchError(f"{path} is missing. Load a folder that save() completed.") from None
    except ValueError as error:
        raise StateMismatchError(f"{path} is cut off or damaged ({error}). Load an earlier checkpoint.") from None
    # A bare state, as json.dump(loader.state_dict()) writes it, is welcome too.
    complete = isinstance(content, dict) and {"state", "manifest", "extra"} <= content.keys()
    return content if complete else {"state": content, "manifest": {}, "extra": {}}
