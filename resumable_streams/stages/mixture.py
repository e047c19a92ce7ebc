"""The base of the nodes that draw rows from several sources at once, and start a source again when it ends."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict, cast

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


def places_in(anchor: object) -> Sequence[SourcePlace]:
    return cast(_MixtureAnchor, anchor)["sources"]


@dataclass(frozen=True, kw_only=True, eq=False)
class Mixture(Branches):
    def lane_below(self, lane: Lane) -> Lane:
        raise NotImplementedError

    def most_laps(self, index: int) -> int | None:
        """How often a source can be read."""
        raise NotImplementedError

    def link(self, index: int) -> Link:
        return Link(is_branch=True, has_laps=True, most_laps=self.most_laps(index))

    def inputs(self, lane: Lane, position: Position) -> list[Input]:
        lane = self.lane_below(lane)
        places = places_in(position["at"]) if position["at"] else self.first_places(lane)
        return [
            Input(self.lane_for(index, lane), place["position"], place["lap"], goes_on=not place["closed"])
            for index, place in enumerate(places)
        ]

    def first_places(self, lane: Lane) -> list[SourcePlace]:
        laps = [self.lane_for(index, lane).laps_under_way.start for index in range(len(self.parents))]
        return [SourcePlace(position=START, lap=lap, closed=False) for lap in laps]
