"""What a node tells about how it reads its parents, so that other code can follow a plan without knowing the node."""

from typing import NamedTuple

from ..ledger.route import Route
from .position import Position


class Link(NamedTuple):
    """How a node reads one of its parents, at any position. This is the second source of a mix, on its lap 5:

    >>> Link(is_branch=True, has_laps=True).route(Route(), index=1, lap=5).name
    '1/5'
    """

    is_branch: bool = False
    """Whether the node adds the parent's index to the route."""
    has_laps: bool = False
    """Whether the node starts the parent again when it ends, and adds the lap to the route."""
    most_laps: float | None = None
    """With 2.5, the third lap leaves out half of the rows."""
    is_read_by_all: bool = False
    """Whether every lane reads all of the parent's rows, and numbers them. The numbers go on through a change."""
    most_rows: int | None = None
    """How many of the parent's rows the node takes, in all lanes together. The count goes on through a change."""

    @property
    def numbers_rows(self) -> bool:
        """Then the node has a `CountingAnchor`, and the ledger records the numbers."""
        return self.is_read_by_all or self.most_rows is not None

    def route(self, route: Route, index: int, lap: int) -> Route:
        """That of the parent, given the node's."""
        if self.is_branch:
            route = route.into(index)
        return route.on_lap(lap) if self.has_laps else route


class Input(NamedTuple):
    """Where a lane stands in one parent of a node. Most nodes need only the position."""

    position: Position
    lap: int = 0
    goes_on: bool = True
    """Whether the lane will make later laps."""
    readers: int = 1
    """How many lanes read these same rows."""
    most_rows: int | None = None
    """The lane's part of `Link.most_rows`."""
