"""The files of a source that a run meets for the first time in some pass.

Usually that is all files in the first pass of epoch 0, and none later. A change can add files on any pass. Only
`stream.seen` and `stream.unseen` depend on it.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

from .bits import Bits

_ALL = "*"


class Unmet(NamedTuple):
    files: frozenset[int] = frozenset()
    is_all: bool = False

    def has(self, file: int) -> bool:
        return self.is_all or file in self.files

    def renumbered(self, files: Iterable[int], place_of: Callable[[int], int | None]) -> frozenset[int]:
        """The new numbers of those of `files` that it has."""
        return frozenset(place for file in files if self.has(file) and (place := place_of(file)) is not None)

    def text(self) -> str:
        return _ALL if self.is_all else Bits.of(sorted(self.files)).text()

    @classmethod
    def parse(cls, text: str) -> "Unmet":
        return cls(is_all=True) if text == _ALL else cls(frozenset(Bits.parse(text).numbers().tolist()))
