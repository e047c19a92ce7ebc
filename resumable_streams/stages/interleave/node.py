"""`interleave_datasets`. Every lane gets a share of every source, and the stopping strategy holds for the job."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TypedDict, cast

from ...core.block import Block, resume
from ...core.lane import Lane
from ...core.node import Node
from ...core.position import Position
from ...core.progress import Reached, mean
from ...core.sample import Sample
from ...core.shuffling import Shuffling
from ...core.size import Size
from ..counting import estimated_rows
from ..mixture import Mixture
from .config import ALL_EXHAUSTED, EACH_ROW_ONCE, FIRST_EXHAUSTED, InterleaveConfig
from .drawing import UNREAD, InterleaveAnchor
from .ending import Ending, ending_of
from .version1 import interleaver_for


class InterleaveFacts(TypedDict, total=False):
    rows: list[float | None]
    """About how many each source has, or None for one without an end. Only several lanes need them."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Interleave(Mixture):
    depends_on_values = False

    config: InterleaveConfig

    @property
    def found(self) -> InterleaveFacts:
        return cast(InterleaveFacts, self.facts or {})

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(InterleaveAnchor | None, position["at"]) or self.first_anchor(lane)
        return resume(interleaver_for(self, lane, anchor).blocks(), position, lane)

    def lane_for(self, index: int, lane: Lane) -> Lane:
        even = lane.even or not self.config.by_size or lane.rules.draws_by_rows_left
        return super().lane_for(index, replace(lane, even=even, stripes=lane.stripes or "rows" in self.found))

    def most_laps(self, index: int) -> int | None:
        return None if self.config.stopping_strategy == ALL_EXHAUSTED else 1

    def size(self, of_parents: Sequence[Size]) -> Size:
        endless = [each.is_endless for each, weight in zip(of_parents, self.config.weights) if weight]
        is_endless = all(endless) if self.config.stopping_strategy == FIRST_EXHAUSTED else any(endless)
        return super().size(of_parents)._replace(is_endless=is_endless)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        drawn = [(sample, weight) for sample, weight in zip(of_parents, self.config.weights) if weight]
        if self.config.stopping_strategy == EACH_ROW_ONCE:
            return Sample.mixed([sample for sample, _ in drawn])
        lasts = [math.inf if sample.is_endless else sample.total().value / weight for sample, weight in drawn]
        length = min(lasts, default=0) if self.config.stopping_strategy == FIRST_EXHAUSTED else max(lasts, default=0)
        resized = [sample.resized(weight * (1 if length == math.inf else length)) for sample, weight in drawn]
        return replace(Sample.mixed(resized), is_endless=length == math.inf)

    def first_anchor(self, lane: Lane) -> InterleaveAnchor:
        laps = [place["lap"] for place in self.first_places(lane)]
        anchor = InterleaveAnchor(draw=0, last=None, sources=[{**UNREAD, "lap": lap, "spent": lap > 0} for lap in laps])
        if ending := self._ending(lane):
            anchor["leader"] = ending.leader
            for index, rows in ending.owed.items():
                anchor["sources"][index]["owed"] = rows
            for index in ending.followers:
                anchor["sources"][index]["follows"] = True
        return anchor

    def _ending(self, lane: Lane) -> Ending | None:
        if "rows" not in self.found or lane.count == 1:
            return None
        rows = [math.inf if each is None else each for each in self.found["rows"]]
        lanes = [self.lane_for(index, lane) for index in range(len(rows))]
        at_first = self.config.stopping_strategy == FIRST_EXHAUSTED
        return ending_of(self.parents, lanes, rows, self.config.weights, at_first=at_first)

    def share(self, reached: Reached) -> float:
        passes, weights, strategy = reached.passes(self), self.config.weights, self.config.stopping_strategy
        drawn = [each for each, weight in zip(passes, weights) if weight]
        if strategy == FIRST_EXHAUSTED:
            return max(drawn, default=1.0)
        if strategy == ALL_EXHAUSTED:
            return min(drawn, default=1.0)
        if not self.config.by_size:  # else the weights are the sources' rows
            rows = self.filled_in([self._rows_in(index, reached) for index in range(len(self.parents))])
            weights = [size if weight else 0 for size, weight in zip(rows, weights)]
        return mean(passes, weights)

    def _rows_in(self, index: int, reached: Reached) -> float | None:
        """In one pass over a source, going by the bytes of those that were read."""
        counts, branches = reached.counts, reached.in_parent(self, index).route.branches
        read = counts.below("read", branches) - counts.below("read_before", branches)
        return counts.below("rows", branches) * self.parents[index].data_size / read if read > 0 else None

    def resolve(self, lanes: int) -> Node:
        node = replace(self, parents=tuple(parent.resolve(lanes) for parent in self.parents))
        if self.facts is not None:
            return node
        if self.config.by_size:
            return node.with_sizes(list(map(size_of, node.parents)))
        if lanes == 1 or self.config.stopping_strategy == EACH_ROW_ONCE or not node.parents:
            return node
        rows = list(map(estimated_rows, node.parents))
        if not all(rows):  # a sample may have missed the few rows that a filter keeps
            return replace(node, facts={})
        return replace(node, facts=InterleaveFacts(rows=[None if each == math.inf else each for each in rows]))

    def with_sizes(self, sizes: list[float]) -> Node:
        return replace(self, config=self.config.but(weights=sizes), facts=self.facts or {})

    def with_facts_of(self, saved: Node) -> Node:
        return replace(self, facts=saved.facts).after_change(saved, present_rules=False)

    def after_change(self, saved: Node, *, present_rules: bool) -> Node:
        before = cast(Interleave, saved)
        if self.config.by_size:
            return self.with_sizes(before.config.weights)
        return replace(self, facts=before.facts) if "rows" in before.found else self

    def shuffled(self, shuffling: Shuffling) -> Node:
        # `datasets` replaces the mix's generator by the shuffle's, so its own seed is gone.
        config = self.config if self.config.in_turn else self.config.but(seed=shuffling.seed)
        return replace(self, config=config, parents=tuple(parent.shuffled(shuffling) for parent in self.parents))

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        return "interleave: lanes share a file that cannot be split by rows, so each may read two such files in full"


def size_of(source: Node) -> float:
    """Never 0, because a source of weight 0 is not read, and a sample can miss rare rows."""
    return float(max(1, round(source.measured_size().rows)))
