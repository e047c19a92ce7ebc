"""Windows: the decoded bytes that a restart inside gzip or zstd data needs. A resume is exact without them.

In a position, a restart holds its window. A state holds a restart from the start of the file instead, and under its
key "hint" the real one, with the window's name in place of the window. So a state is right as it stands, and a load
puts a hint to use only once it has the window.
"""

from collections.abc import Callable, Mapping
from typing import TypeVar, cast

import xxhash

from ..storage.anchors import Restart

Windows = dict[str, str]
"""In base64, by name."""
_T = TypeVar("_T")
_MOST_NAMES = 1 << 14
_names: dict[tuple[int, int], str] = {}


class HintedRestart(Restart, total=False):
    hint: Restart


def name_of(window: str) -> str:
    """A hash of the window, which is computed once."""
    key = (hash(window), len(window))  # a str remembers its own hash, and this key does not keep it in memory
    if (name := _names.get(key)) is None:
        if len(_names) >= _MOST_NAMES:
            _names.clear()
        name = _names[key] = xxhash.xxh3_128_hexdigest(window.encode(errors="replace"))
    return name


def with_restarts(value: _T, change: Callable[[HintedRestart], HintedRestart]) -> _T:
    """A copy of a position or of a saved inheritance, in which each file's restart has been through `change`."""

    def copy(item: object) -> object:
        if isinstance(item, dict):
            place = item.get("place")
            # A place is a stage's position or a reader's anchor. An anchor can hold a user's own state, so stop there.
            if isinstance(place, dict) and "at" not in place:
                return {**item, "place": {**place, "restart": change(place["restart"])}} if "restart" in place else item
            return {key: copy(each) for key, each in item.items()}
        return [copy(each) for each in item] if isinstance(item, (list, tuple)) else item

    return cast(_T, copy(value))


def window_in(restart: Restart) -> str | None:
    return restart.get("inner", restart).get("window")


def hinted_window(restart: Restart) -> str | None:
    """The name of the window that a saved restart waits for."""
    return window_in(cast(HintedRestart, restart).get("hint", {}))


def _with_window(restart: Restart, window: str) -> HintedRestart:
    copy = cast(HintedRestart, restart.copy())
    if "inner" in restart:
        copy["inner"] = {**restart["inner"], "window": window}
    else:
        copy["window"] = window
    return copy


class Detacher:
    """Turns restarts into their saved form, and collects their windows."""

    def __init__(self, windows: Windows) -> None:
        self._windows = windows
        self.names: set[str] = set()
        """Also of the hints that were never put to use."""

    def __call__(self, restart: HintedRestart) -> HintedRestart:
        if window := window_in(restart):
            name = name_of(window)
            if "sealed" in restart.get("inner", restart):  # a load seals those of earlier formats, if it can
                self._windows[name] = window
            restart = {"raw": 0, "out": 0, "hint": _with_window(restart, name)}
        if hinted := hinted_window(restart):
            self.names.add(hinted)
        return restart


class Attacher:
    """Gives saved restarts their windows again: those that a state holds, or else those that `read` finds."""

    def __init__(self, held: Mapping[str, str], read: Callable[[str], str | None] | None) -> None:
        self._held, self._read = held, read
        self._found: dict[str, str | None] = {}

    def if_held(self, restart: HintedRestart) -> HintedRestart:
        """For a lane of another process. Nothing is read, and a hint without a window stays."""
        name = hinted_window(restart)
        if name and (window := if_sound(name, self._held.get(name))):
            return _with_window(restart["hint"], window)
        return restart

    def needed(self, restart: HintedRestart) -> HintedRestart:
        """For a lane that will be opened. A hint without a window stays, so that a load of the next save warns too."""
        restart = self.if_held(restart)
        if not (name := hinted_window(restart)):
            return restart
        if name not in self._found:
            self._found[name] = if_sound(name, self._read(name)) if self._read else None
        window = self._found[name]
        return _with_window(restart["hint"], window) if window else restart

    @property
    def lacking(self) -> list[str]:
        """The names of the windows that were needed, and are missing or damaged."""
        return [name for name, window in self._found.items() if window is None]


def if_sound(name: str, window: object) -> str | None:
    return window if isinstance(window, str) and name_of(window) == name else None
