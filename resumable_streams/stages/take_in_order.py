"""`take` after a shuffle or a random mix: the first rows of the global order, of which each lane gives its share."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TypedDict, cast

from ..core.arguments import whole_number
from ..core.block import Block, resume
from ..core.config import Config
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.node import Node, Stage, Transparent, is_random, nodes_in
from ..core.position import CountingAnchor, Mark, Position, at
from ..core.progress import Measures, Reached
from ..core.sample import Sample
from ..core.shuffling import Shuffling
from ..core.size import Size
from ..errors import ResumableError, warn
from ..ledger.origins import Numbered, Place
from ..ledger.slices import SliceId
from ..sources.base import sources_in
from ..sources.indexed import Indexed, IndexedConfig
from .counting import counted_share, equal_share, estimated_rows, is_cheap_to_count
from .select import Select, SelectConfig, counted, counted_rows, on_source
from .shuffle import keeps_each_row

_SAFETY = 2  # no lane is expected to have under half of the mean, or over twice
_MOST_ROWS_WORTH_COUNTING = 2_000_000


class TakeAnchor(CountingAnchor):
    share: int
    """How many of the rows are this lane's."""


class TakeFacts(TypedDict, total=False):
    counts: bool
    """For a count that is not cheap to check: whether a lane may end before an equal share of it."""


class SubsetConfig(Config, frozen=True, tag="subset"):
    pass


class TakeConfig(Config, frozen=True, tag="take"):
    shown = ("count",)

    count: int


def take(node: Node, count: int) -> Node:
    count = max(0, whole_number("The count of take", count))
    if not is_random(node):
        return node.narrowed(0, count) or Select(config=SelectConfig((0, count)), parents=(node,))
    *stages, source = nodes_in(node)
    if isinstance(source, Indexed) and all(keeps_each_row(each) or isinstance(each, Subset) for each in stages):
        subset = source.in_fixed_order(cast(int | None, source.config.seed)).narrowed(0, count)
        return Subset(parents=(on_source(node, subset or source),), count=count, whole=source.config)
    warn(
        f"take({count}) after a shuffle or a random mix counts along the global order, so its rows depend on the "
        "lanes and the epoch. For a hold-out set, use stream.split."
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
            share = (
                counted_share(self.parent, self.count, below)
                if self.can_count(lane.count)
                else equal_share(self.count, below)
            )
        for rows, origins, start, end, _ in counted(self.parent, below, anchor, 0, share):
            before, after = (TakeAnchor(**cast(CountingAnchor, each["at"]), share=share) for each in (start, end))
            place = Place(slice_id, before["row"])
            numbered = [Numbered((place, index), origin, True) for index, origin in enumerate(origins)]
            yield Block(rows, numbered, at(before), at(after))

    def can_count(self, lanes: int) -> bool:
        """Whether it finds out beforehand which lanes end early."""
        return cast(TakeFacts, self.facts or {}).get("counts", is_cheap_to_count(self.count, lanes))

    def size(self, of_parents: Sequence[Size]) -> Size:
        return Size(min(self.count, of_parents[0].rows), of_parents[0].is_exact)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0].selected(0, self.count)

    def shuffled(self, shuffling: Shuffling) -> Node:
        return self

    def resolve(self, lanes: int) -> Node:
        node = super().resolve(lanes)
        if self.facts is not None or lanes == 1 or is_cheap_to_count(self.count, lanes):
            return replace(node, facts=self.facts or {})
        rows = estimated_rows(node.parents[0])
        is_safe = rows is not None and (rows < self.count / _SAFETY or self.count < rows / _SAFETY)
        if is_safe and (rows == math.inf or _has_even_lanes(node)):
            return replace(node, facts=TakeFacts(counts=False))
        if min(self.count, rows or math.inf) <= _MOST_ROWS_WORTH_COUNTING:
            return replace(node, facts=TakeFacts(counts=True))
        if is_safe:
            return replace(node, facts=TakeFacts(counts=False))
        raise ResumableError(
            f"take({self.count}) after a shuffle may be most of the rows, so some of the {lanes} lanes could end "
            "before their part of it, and only reading all of them would tell which. Take before you shuffle, or "
            "stop the loop after so many rows."
        )

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        if self.can_count(lanes):
            return f"take: a cold start counts the first {self.count:,} rows once in each process"
        return f"take: each lane gives 1/{lanes} of the {self.count:,} rows"


def _has_even_lanes(node: Node) -> bool:
    """Whether each lane has rows from all over each source, and so about as many as any other."""
    return all(source.slice_bytes or source.known_size.is_exact for source in sources_in(node))


@dataclass(frozen=True, kw_only=True, eq=False)
class Subset(Transparent):
    """Stands where `take` was called on shuffled map-style data, whose source now has just those rows.

    It does nothing. A run of format 2 gets its `TakeInOrder` back here.
    """

    depends_on_values = False
    is_saved = False

    config: SubsetConfig = field(default_factory=SubsetConfig)
    count: int
    whole: IndexedConfig

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.parent.open(lane, position)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        return self.parent.advance(lane, position, count)

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0]

    def shuffled(self, shuffling: Shuffling) -> Node:
        return self

    def as_in_format_2(self) -> Node:
        *_, source = nodes_in(self)
        return TakeInOrder(
            config=TakeConfig(self.count), parents=(on_source(self.parent, replace(source, config=self.whole)),)
        )
