"""Keeping a loader's state in torch.distributed.checkpoint."""

import json
from collections.abc import Collection
from typing import TypedDict

from ..errors import StateMismatchError
from ..loader.loader import ResumableLoader
from ..state.checkpoint import Folder
from .resuming import Resuming


class Entry(TypedDict):
    """A load fails on a key that the checkpoint lacks, so this can never gain another."""

    json: str
    """The state and its manifest. The first release wrote the bare state."""


class CheckpointEntry:
    """Put `CheckpointEntry(loader)` in the dict that `dcp.save` and `dcp.load` get. The world size may change.

    That library drops keys which the loading side lacks, and keeps one rank's value for a key that all have. So
    this is one string that holds the whole job's state, and is the same on every rank.

    Args:
        allow: As in `ResumableLoader.load_state_dict`.
        windows: As in `ResumableLoader.gather_state`. The checkpoint's own folder will do.
    """

    def __init__(self, loader: ResumableLoader, *, allow: Collection[str] = (), windows: Folder | None = None) -> None:
        self._loader, self._windows = loader, windows
        self._resuming = Resuming("rs.CheckpointEntry(loader, ...)", allow)

    def state_dict(self) -> Entry:
        return entry_of(self._loader, self._windows)

    def load_state_dict(self, state: Entry) -> None:
        load_entry(self._loader, state, self._resuming, self._windows)


def entry_of(loader: ResumableLoader, windows: Folder | None) -> Entry:
    """Collective. `dcp.save`, `async_save` and `load` all ask for it on every rank, in the thread that called them."""
    saved = {"state": loader.gather_state(windows=windows), "manifest": loader.dataset.manifest()}
    return Entry(json=json.dumps(saved))


def load_entry(loader: ResumableLoader, entry: Entry, resuming: Resuming, windows: Folder | None) -> None:
    saved = json.loads(entry["json"])
    state, manifest = (saved["state"], saved["manifest"]) if "state" in saved else (saved, None)
    try:
        loader.load_state_dict(state, resuming.allow, manifest, windows=windows)
    except StateMismatchError as error:
        raise resuming.with_remedy(error) from None
