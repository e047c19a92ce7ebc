"""What a node tells about how it reads its parents, so that other code can follow a plan without knowing the node."""

from typing import NamedTuple

from .lane import Lane
from .position import Position


class Link(NamedTuple):
    """How a node reads one of its parents, at any position. `repeat(3)` has `Link(has_laps=True, most_laps=3)`."""

    is_branch: bool = False
    """Whether the node adds the parent's index to the route."""
    has_laps: bool = False
    """Whether the node starts the parent again when it ends, and adds the lap to the route."""
    most_laps: int | None = None
    numbers_rows: bool = False
    """Whether the node counts the parent's rows. That count must go on through a change."""
    is_read_by_all: bool = False
    """Whether every lane reads all of the parent's rows."""


class Input(NamedTuple):
    """Where a lane stands in one parent of a node."""

    lane: Lane
    """The lane as that parent sees it, but not yet on `lap`."""
    position: Position
    lap: int | None = None
    """The present lap, if the link has laps."""
    goes_on: bool = True
    """Whether the lane will make later laps."""
