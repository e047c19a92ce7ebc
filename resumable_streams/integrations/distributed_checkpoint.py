"""Keeping a loader's state in torch.distributed.checkpoint."""

import json
from typing import Any

from ..loader.loader import ResumableLoader
from ..state.checkpoint import Folder


class CheckpointEntry:
    """Put `CheckpointEntry(loader)` in the dict that `dcp.save` and `dcp.load` get. The world size may change.

    That library drops keys which the loading side lacks, and keeps one rank's value for a key that all have. So
    this is one string that holds the whole job's state, and is the same on every rank.

    Args:
        windows: As in `ResumableLoader.gather_state`. The checkpoint's own folder will do.
    """

    def __init__(self, loader: ResumableLoader, *, windows: Folder | None = None) -> None:
        self._loader, self._windows = loader, windows

    def state_dict(self) -> dict[str, Any]:
        return {"json": json.dumps(self._loader.gather_state(windows=self._windows))}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._loader.load_state_dict(json.loads(state["json"]), windows=self._windows)
