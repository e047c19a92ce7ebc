"""Windows on disk, beside a state. Each has a binary file, so a load on any layout reads only those that it needs."""

import base64
import math
import os
import re
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ..errors import warn
from .atomic import replace_file, sync_folder

_NAME = r"[0-9a-f]{32}"
_OWN_FILE = re.compile(rf"({_NAME})\.bin|\.{_NAME}\.bin\.[0-9a-f]+\.tmp")


class WindowFiles:
    def __init__(self, state_folder: str | os.PathLike[str]) -> None:
        self.folder = Path(state_folder, "data_windows")

    def write(self, windows: Mapping[str, str]) -> None:
        """Only warns if it fails, because the state is right without them."""
        if not (new := {name: window for name, window in windows.items() if self.read(name) != window}):
            return
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            for name, window in new.items():
                replace_file(self.folder / f"{name}.bin", base64.b64decode(window))
            sync_folder(self.folder)
        except OSError as error:
            warn(
                f"Could not write to {self.folder} ({error}). A resume from this save is exact, but decodes open gzip "
                "and zstd files from their start. To avoid that, save where every rank can write."
            )

    def read(self, name: str) -> str | None:
        if re.fullmatch(_NAME, name):
            with suppress(OSError):
                return base64.b64encode((self.folder / f"{name}.bin").read_bytes()).decode()
        return None

    def remove_others(self, kept: Collection[str], written_until: float = math.inf) -> None:
        """Remove the windows that are not `kept`, and temporary files. `written_until` is a time in nanoseconds."""
        for path in self.folder.glob("*"):
            if (match := _OWN_FILE.fullmatch(path.name)) and match[1] not in kept:
                with suppress(OSError):  # another writer was first, or it is another user's
                    if path.stat().st_mtime_ns <= written_until:
                        path.unlink()
