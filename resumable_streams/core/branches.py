"""The base of the nodes that have several sources."""

from dataclasses import dataclass
from typing import TypedDict, cast

from .inputs import Link
from .lane import Lane
from .node import Node


class BranchesResolved(TypedDict, total=False):
    branches: list[int]
    """In version-1 states: a number for each source, once sources have left or joined. Else it is the index."""
    rows: list[float]
    """For a mix by size: the estimated rows of each source."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Branches(Node):
    @property
    def found(self) -> BranchesResolved:
        return cast(BranchesResolved, self.resolved or {})

    def link(self, index: int) -> Link:
        return Link(is_branch=True)

    def lane_for(self, index: int, lane: Lane) -> Lane:
        """The lane as one source sees it, in which users' functions draw numbers of their own."""
        return lane.on_branch(index, self.found["branches"][index] if "branches" in self.found else index)
