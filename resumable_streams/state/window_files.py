"""Windows on disk, beside a state. Each has a binary file, so a load on any layout reads only those that it needs."""

import base64
import math
import re
from collections.abc import Collection, Mapping
from contextlib import suppress

from ..errors import warn
from .location import Folder, Location

_NAME = r"[0-9a-f]{32}"
_OWN_FILE = re.compile(rf"({_NAME})\.bin|\.{_NAME}\.bin\.[0-9a-f]+\.tmp")


class WindowFiles:
    def __init__(self, state_folder: Folder) -> None:
        self.folder = Location.of(state_folder) / "data_windows"

    def write(self, windows: Mapping[str, str]) -> None:
        """Only warns if it fails, because the state is right without them."""
        if not (new := {name: window for name, window in windows.items() if self.read(name) != window}):
            return
        try:
            for name, window in new.items():
                (self.folder / f"{name}.bin").write(base64.b64decode(window))
            self.folder.sync()
        except OSError as error:
            warn(
                f"Could not write to {self.folder} ({error}). A resume from this save is exact, but decodes open gzip "
                "and zstd files from their start. To avoid that, save where every rank can write."
            )

    def read(self, name: str) -> str | None:
        if re.fullmatch(_NAME, name):
            with suppress(OSError):
                return base64.b64encode((self.folder / f"{name}.bin").read()).decode()
        return None

    def remove_others(self, kept: Collection[str], written_until: float = math.inf) -> None:
        """Remove the windows that are not `kept`, and temporary files."""
        for name in self.folder.names():
            if (match := _OWN_FILE.fullmatch(name)) and match[1] not in kept:
                with suppress(OSError):  # another writer was first, or it is another user's
                    if written_until == math.inf or (self.folder / name).modified() <= written_until:
                        (self.folder / name).remove()
