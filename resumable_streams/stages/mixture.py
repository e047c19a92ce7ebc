"""The base of the nodes that draw rows from several sources at once, and start a source again when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

from ..core.branches import Branches
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.position import START, Position


class SourcePlace(TypedDict):
    position: Position
    lap: int
    closed: bool
    """Whether it gives no more rows."""


class _MixtureAnchor(TypedDict):
    sources: Sequence[SourcePlace]


@dataclass(frozen=True, kw_only=True, eq=False)
class Mixture(Branches):
    def most_laps(self, index: int) -> float | None:
        """How often a source can be read."""
        raise NotImplementedError

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(is_branch=True, has_laps=True, most_laps=self.most_laps(i)) for i in range(len(self.parents))]

    def inputs(self, anchor: _MixtureAnchor) -> list[Input]:
        return [Input(place["position"], place["lap"], not place["closed"]) for place in anchor["sources"]]

    def filled_in(self, sizes: Sequence[float | None]) -> list[float]:
        """The size of each source, given those that are known. The others get the same ratio to their bytes."""
        known = [(size, parent.data_size) for size, parent in zip(sizes, self.parents) if size]
        ratio = sum(size for size, _ in known) / max(1, sum(size for _, size in known)) if known else 1.0
        return [size or ratio * parent.data_size for size, parent in zip(sizes, self.parents)]

    def first_places(self, lane: Lane) -> list[SourcePlace]:
        laps = [self.lane_for(index, lane).laps_under_way.start for index in range(len(self.parents))]
        return [SourcePlace(position=START, lap=lap, closed=False) for lap in laps]
