"""Entering a file near a row of which only the offset is known.

An offset may be wrong, so no format reads from the offset itself. Each finds a place at or before it where a row is
known to start, and reading from there shows whether one starts at the offset too.
"""

import sys
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..storage.anchors import Anchor
from ..storage.file import FIRST_READ, File

_LONGEST_LOOK_BACK = 64 << 20


class Entry(NamedTuple):
    """Where to begin reading. The last two are as in `Extent`."""

    anchor: Anchor | None = None
    """None is the start of the file."""
    first: int = 0
    stop: int | None = None


class Seeker(NamedTuple):
    enter: Callable[[int, int], Entry | None]
    """For the rows from a first offset to a last one, or None if no place is known. Calls come in rising order."""
    gap: int = FIRST_READ
    """Offsets that are at most this far apart are read in one go, which costs less than entering again."""
    end: int = sys.maxsize
    """No row has this offset or a later one."""


def looking_back(file: File, offset: int, size: int, beyond: int) -> Iterator[tuple[int, bytes]]:
    """Ever longer stretches, each with its start: from `size` or more bytes before `offset` to `beyond` after it."""
    data, stop = b"", offset + beyond
    while stop and size <= _LONGEST_LOOK_BACK:
        start = max(0, offset - size)
        data = file.read(start, stop) + data
        yield start, data
        stop, size = start, 4 * size
