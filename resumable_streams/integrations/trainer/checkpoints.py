"""Telling a complete checkpoint from one that a kill left behind."""

import re
import zipfile
from pathlib import Path

from ...errors import StateMismatchError, warn
from ...state import checkpoint
from ...state.location import Location
from ...state.saves import TRAINER_STATE, trainers_step

SENTINEL = "checkpoint-is-incomplete.txt"  # Trainer's own, around a SIGTERM save


def what_is_missing(folder: Path, all_ranks_here: bool) -> str | None:
    if (folder / SENTINEL).exists():
        return f"it still holds {SENTINEL}"
    if (step := trainers_step(Location.of(folder))) is None:  # Trainer writes it last
        return f"{TRAINER_STATE} is missing or cut off"
    if not checkpoint.files_in(folder):
        return None  # stock Trainer's: ours get their data state first
    if absent := [path.name for path in checkpoint.files_in(folder) if not path.is_file()]:
        return f"{absent[0]} is missing"
    if not all_ranks_here:
        return None
    # Each rank writes its generators last. A state that is there but damaged was not left by a kill, so this raises.
    extra = checkpoint.read(folder)[2]
    if extra.get("step", step) != step:
        return f"its weights are of step {step}, and its data state is of step {extra['step']}"
    for name in extra.get("last_files", []):
        if not zipfile.is_zipfile(folder / name):
            return f"{name} is missing or cut off"
    return None


def choose(wanted: str | Path | bool, output_dir: str, all_ranks_here: bool) -> Path:
    """The checkpoint that `resume_from_checkpoint` means."""
    if not isinstance(wanted, bool):
        if missing := what_is_missing(Path(wanted), all_ranks_here):
            raise StateMismatchError(
                f"{wanted} is incomplete: {missing}. Pass resume_from_checkpoint=True, or an earlier one."
            )
        return Path(wanted)
    folders = [path for path in Path(output_dir).glob("checkpoint-*") if re.fullmatch(r"checkpoint-\d+", path.name)]
    for folder in sorted(folders, key=lambda path: -int(path.name.partition("-")[2])):
        if not (missing := what_is_missing(folder, all_ranks_here)):
            return folder
        warn(f"Passing over {folder}, which is incomplete: {missing}.")
    raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
