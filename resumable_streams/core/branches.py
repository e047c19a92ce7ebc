"""The base of the stages that have several parents."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, cast

from .inputs import Input, Link
from .lane import Lane
from .node import Node


class BranchesFacts(TypedDict, total=False):
    branches: list[int]
    """In version-1 states: a number for each source, once sources have left or joined. Else it is the index."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Branches(Node):
    """It must open each parent with the lane that `lane_for` gives, so that the ledger can tell the sources apart."""

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(is_branch=True)] * len(self.parents)

    def inputs(self, anchor: Any) -> list[Input]:
        raise NotImplementedError

    def lane_for(self, index: int, lane: Lane) -> Lane:
        """Users' functions draw numbers of their own in each parent."""
        facts = cast(BranchesFacts, self.facts or {})
        return lane.on_branch(index, facts["branches"][index] if "branches" in facts else index)
