"""`interleave_datasets`. Every lane gets a share of every source, and the stopping strategy holds in each lane."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, cast

from ...core.block import Block, resume
from ...core.branches import BranchesResolved
from ...core.description import Settings
from ...core.lane import Lane
from ...core.node import Node
from ...core.position import Position
from ..mixture import Mixture
from .drawing import UNREAD, InterleaveAnchor
from .version1 import interleaver_for


@dataclass(frozen=True, kw_only=True, eq=False)
class Interleave(Mixture):
    """Without `probabilities` or `by_size`, the sources take turns."""

    kind: ClassVar[str] = "interleave"

    strategy: str
    probabilities: tuple[float, ...] | None = None
    by_size: bool = False
    """For a shuffled concatenation: each source is spread over the whole epoch."""
    seed: int | None = None

    @property
    def in_turn(self) -> bool:
        return self.probabilities is None and not self.by_size

    @property
    def weights(self) -> list[float]:
        return list((self.found.get("rows") if self.by_size else self.probabilities) or [1.0] * len(self.parents))

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        lane = self.lane_below(lane)
        anchor = cast(InterleaveAnchor | None, position["at"]) or self.first_anchor(lane)
        return resume(interleaver_for(self, lane, anchor).blocks(), position, lane)

    def lane_below(self, lane: Lane) -> Lane:
        return replace(lane, even=lane.even or not self.by_size or lane.rules.draws_by_rows_left)

    def most_laps(self, index: int) -> int | None:
        return None if self.strategy == "all_exhausted" else 1

    @property
    def is_endless(self) -> bool:
        endless = [parent.is_endless for parent, weight in zip(self.parents, self.weights) if weight]
        return all(endless) if self.strategy == "first_exhausted" else any(endless)

    def first_anchor(self, lane: Lane) -> InterleaveAnchor:
        laps = [place["lap"] for place in self.first_places(lane)]
        return InterleaveAnchor(draw=0, last=None, sources=[{**UNREAD, "lap": lap, "spent": lap > 0} for lap in laps])

    def resolve(self, lanes: int) -> Node:
        node = super().resolve(lanes)
        if not self.by_size or self.resolved is not None:
            return node
        return replace(node, resolved=BranchesResolved(rows=list(map(size_of, node.parents))))

    def shuffled(self, seed: int | None, streams: int) -> Node:
        # `datasets` replaces the mix's generator by the shuffle's, so its own seed is gone.
        return replace(self, parents=tuple(parent.shuffled(seed, streams) for parent in self.parents), seed=seed)

    def arguments(self) -> Settings:
        return {"stopping_strategy": self.strategy, **({} if self.in_turn else {"seed": self.seed})}

    def metadata(self) -> Settings:
        return {"weights": self.weights, **({"by_size": True} if self.by_size else {})}

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        return "interleave: lanes share a file that cannot be split by rows, so each may read two such files in full"


def size_of(source: Node) -> float:
    """Never 0, because a source of weight 0 is not read, and a sample can miss rare rows."""
    return float(max(1, round(source.estimate_length())))
