"""What a shuffle asks of the sources below it."""

from typing import NamedTuple


class Shuffling(NamedTuple):
    seed: int | None
    streams: int = 1
    """How many files, or slices of them, a lane has open at a time."""
    window: int = 1
    """How many rows the shuffle permutes together."""
    slice_bytes: int | None = None
    """As the user gave it. 0 reads whole files."""


class MemoryPart(NamedTuple):
    """What a mix allows one of its sources in a lane."""

    rows: int
    """In the window of a shuffle."""
    streams: int
