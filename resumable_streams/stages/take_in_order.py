"""`take` after a shuffle or a random mix: the first rows of the global order, of which each lane gives its share."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import cast

import numpy as np

from ..core.arguments import whole_number
from ..core.block import Block, resume
from ..core.config import Config
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.node import Node, Stage, is_random
from ..core.position import START, CountingAnchor, Mark, Position, at
from ..core.progress import Measures, Reached
from ..core.rebuilding import Rebuilding
from ..core.round_robin import ENDLESS, shares_of
from ..core.sample import Sample
from ..core.size import Size
from ..errors import warn
from ..ledger.assignments import NOTHING
from ..ledger.origins import Numbered, Place
from ..ledger.slices import SliceId
from ..ledger.writer import LedgerWriter
from .select import MOST_ROWS_COUNTED, Select, SelectConfig, counted, counted_rows

_MOST_LANES_COUNTED = 256


class TakeAnchor(CountingAnchor):
    share: int
    """How many of the rows are this lane's."""


class TakeConfig(Config, frozen=True, tag="take"):
    shown = ("count",)

    count: int


def take(node: Node, count: int) -> Node:
    count = max(0, whole_number("The count of take", count))
    if not is_random(node):
        return node.narrowed(0, count) or Select(config=SelectConfig((0, count)), parents=(node,))
    warn(
        f"take({count}) after a shuffle or a random mix counts along the global order, so its rows depend on the "
        "lanes and the epoch. For a hold-out set, split before you shuffle."
    )
    return TakeInOrder(config=TakeConfig(count), parents=(node,))


@dataclass(frozen=True, kw_only=True, eq=False)
class TakeInOrder(Stage):
    depends_on_values = False

    config: TakeConfig

    @property
    def count(self) -> int:
        return self.config.count

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, cast(TakeAnchor | None, position["at"])), position, lane)

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(is_branch=True, most_rows=self.count)]

    def inputs(self, anchor: TakeAnchor) -> list[Input]:
        return [Input(anchor["parent"], most_rows=anchor["share"])]

    def marks(self, anchor: TakeAnchor) -> Mapping[int, Mark]:
        return {0: Mark(0, anchor["row"])}

    def measures(self, position: Position) -> Measures:
        return counted_rows(position)

    def share(self, reached: Reached) -> float:
        return max(reached.get("numbered") / max(1, self.count), *reached.passes(self))

    def lane_for(self, index: int, lane: Lane) -> Lane:
        """Every lap takes the rows of the first."""
        even = lane.even or not self.can_count(lane.count)
        return replace(lane, index=lane.share, rotation=0, lap=0, cycle=0, even=even, route=lane.route.into(0))

    def _blocks(self, lane: Lane, anchor: TakeAnchor | None) -> Iterator[Block]:
        below, slice_id = self.lane_for(0, lane), SliceId(lane.route, 0, 0)
        share = anchor["share"] if anchor else lane.carryover.takes.get(lane.route.name)
        if share is None:
            share = _shares(self, replace(below, index=0))[below.index]
        for rows, origins, start, end in counted(self.parent, below, anchor, 0, share):
            before, after = (TakeAnchor(**cast(CountingAnchor, each["at"]), share=share) for each in (start, end))
            place = Place(slice_id, before["row"])
            numbered = [Numbered((place, index), origin, True) for index, origin in enumerate(origins)]
            yield Block(rows, numbered, at(before), at(after))

    def can_count(self, lanes: int) -> bool:
        """Whether it is affordable to find out beforehand which lanes end early."""
        return self.count <= MOST_ROWS_COUNTED and lanes <= _MOST_LANES_COUNTED

    def size(self, of_parents: Sequence[Size]) -> Size:
        return Size(min(self.count, of_parents[0].rows), of_parents[0].is_exact)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0].selected(0, self.count)

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return self

    def resolve(self, lanes: int) -> Node:
        if lanes > 1 and not self.can_count(lanes) and self.facts is None:
            warn(f"{self.explain(lanes)}.")
        return replace(super().resolve(lanes), facts={})

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        if self.can_count(lanes):
            return f"take: a cold start counts the first {self.count:,} rows once in each process"
        return (
            f"take: each lane gives up to 1/{lanes} of the {self.count:,} rows; one that ends early is not made up for"
        )


@lru_cache(maxsize=8)
def _shares(node: TakeInOrder, first: Lane) -> list[int]:
    """Each lane's number of rows. Lanes are taken for endless until reading shows that one ends before its share."""
    lanes, parent = first.count, node.parent.on_scratch()
    sizes, passed, positions = np.full(lanes, ENDLESS), [0] * lanes, [START] * lanes
    while True:
        shares: list[int] = shares_of(node.count, sizes, 0)[0].tolist()
        if shares == passed or lanes == 1 or not node.can_count(lanes):
            return shares
        for index in (index for index in range(lanes) if shares[index] > passed[index]):
            lane = replace(first, index=index, rebuilding=Rebuilding(), ledger_writer=LedgerWriter(), carryover=NOTHING)
            positions[index], count = parent.advance(lane, positions[index], shares[index] - passed[index])
            passed[index] += count
            if passed[index] < shares[index]:
                sizes[index] = passed[index]
