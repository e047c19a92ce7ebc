"""`interleave_datasets`. Every lane gets a share of every source, and the stopping strategy holds in each lane."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import cast

from ...core.block import Block, resume
from ...core.lane import Lane
from ...core.node import Node
from ...core.position import Position
from ...core.progress import Reached, mean
from ...core.sample import Sample
from ...core.size import Size
from ..mixture import Mixture
from .config import ALL_EXHAUSTED, EACH_ROW_ONCE, FIRST_EXHAUSTED, InterleaveConfig
from .drawing import UNREAD, InterleaveAnchor
from .version1 import interleaver_for


@dataclass(frozen=True, kw_only=True, eq=False)
class Interleave(Mixture):
    depends_on_values = False

    config: InterleaveConfig

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(InterleaveAnchor | None, position["at"]) or self.first_anchor(lane)
        return resume(interleaver_for(self, lane, anchor).blocks(), position, lane)

    def lane_for(self, index: int, lane: Lane) -> Lane:
        even = lane.even or not self.config.by_size or lane.rules.draws_by_rows_left
        return super().lane_for(index, replace(lane, even=even))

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
        return InterleaveAnchor(draw=0, last=None, sources=[{**UNREAD, "lap": lap, "spent": lap > 0} for lap in laps])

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
        if not self.config.by_size or self.facts is not None:
            return node
        return node.with_sizes(list(map(size_of, node.parents)))

    def with_sizes(self, sizes: list[float]) -> Node:
        return replace(self, config=self.config.but(weights=sizes), facts=self.facts or {})

    def with_facts_of(self, saved: Node) -> Node:
        return replace(self, facts=saved.facts).after_change(saved, present_rules=False)

    def after_change(self, saved: Node, *, present_rules: bool) -> Node:
        return self.with_sizes(cast(Interleave, saved).config.weights) if self.config.by_size else self

    def shuffled(self, seed: int | None, streams: int) -> Node:
        # `datasets` replaces the mix's generator by the shuffle's, so its own seed is gone.
        config = self.config if self.config.in_turn else self.config.but(seed=seed)
        return replace(self, config=config, parents=tuple(parent.shuffled(seed, streams) for parent in self.parents))

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        return "interleave: lanes share a file that cannot be split by rows, so each may read two such files in full"


def size_of(source: Node) -> float:
    """Never 0, because a source of weight 0 is not read, and a sample can miss rare rows."""
    return float(max(1, round(source.measured_size().rows)))
