"""`rs.mix`: named sources, drawn so that their rows or tokens keep to a schedule of weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, cast

from ...core.block import Block, resume
from ...core.description import Settings
from ...core.lane import Lane
from ...core.node import Node, walk
from ...core.position import Position
from ...ledger.counters import INNER_SOURCE, SOURCE
from ...randomness import key_of
from ..mixture import Mixture
from ..tokenize.base import Tokenize
from .mixer import MixAnchor, Mixer
from .schedule import Schedule
from .source import MixSource, SourceAnchor, Unit, check_source

_BLOCK_TOKENS = 8192


@dataclass(frozen=True, kw_only=True, eq=False)
class Mix(Mixture):
    kind: ClassVar[str] = "mix"
    counts: ClassVar[bool] = True

    names: tuple[str, ...]
    """Sorted, so that the order in which the user wrote them does not matter."""
    schedule: Schedule
    unit: Unit
    max_epochs: tuple[int | None, ...]
    is_inner: bool = False
    """Whether it is part of a source of another mix."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(MixAnchor | None, position["at"]) or self._first_anchor(lane)
        sources = [self._source(index, lane, each) for index, each in enumerate(anchor["sources"])]
        # A resume tokenizes the used part of one block again.
        most_tokens = _BLOCK_TOKENS if any(isinstance(each, Tokenize) for each in walk(self)) else math.inf
        return resume(Mixer(self.schedule, sources, lane.count, anchor, most_tokens).blocks(), position, lane)

    def _first_anchor(self, lane: Lane) -> MixAnchor:
        count = 0.0 if self.is_inner else lane.carryover.scheduled
        sources = [SourceAnchor(**place, ahead=0.0, has_given=False) for place in self.first_places(lane)]
        return MixAnchor(count=count, since=count, sources=sources)

    def _source(self, index: int, lane: Lane, anchor: SourceAnchor) -> MixSource:
        name, below = self.names[index], self.lane_for(index, self.lane_below(lane))
        counter = (INNER_SOURCE if self.is_inner else SOURCE) + name
        return MixSource(name, self.parents[index], self.unit, self.max_epochs[index], counter, below, anchor)

    def lane_below(self, lane: Lane) -> Lane:
        # Also in a run that began with format 1, or a lane with an empty share of a source would lose that source.
        return replace(lane, even=True, rules=replace(lane.rules, rotates_shares=True))

    def lane_for(self, index: int, lane: Lane) -> Lane:
        return lane.on_branch(index, key_of(self.names[index]))

    def most_laps(self, index: int) -> int | None:
        return self.max_epochs[index]

    @property
    def is_endless(self) -> bool:
        last = self.schedule.last_shares
        sources = zip(self.names, self.parents, self.max_epochs)
        return any(last.get(name) and (limit is None or parent.is_endless) for name, parent, limit in sources)

    def resolve(self, lanes: int) -> Node:
        node = super().resolve(lanes)
        if self.resolved is None:
            for name, parent in zip(self.names, node.parents):
                if not self.schedule.at(0).get(name):  # else its fault would show weeks into the run
                    check_source(name, parent, self.unit)
        return replace(node, resolved={})

    def arguments(self) -> Settings:
        return {"by": self.unit.by, "column": self.unit.column}

    def metadata(self) -> Settings:
        return {"names": list(self.names), "schedule": self.schedule.saved(), "max_epochs": list(self.max_epochs)}

    def explain(self, lanes: int) -> str | None:
        return f"mix of {', '.join(self.names)} by {self.unit.by}: a resume opens each source that has weight"


def refuse_schedules(node: Node, place: str) -> None:
    if any(isinstance(each, Mix) and len(each.schedule.points) > 1 for each in walk(node)):
        raise ValueError(
            f"A Schedule follows the count of the whole job, so its mix cannot go into {place}. Put the schedule on "
            "the outermost mix, and repeat its sources with max_epochs."
        )
