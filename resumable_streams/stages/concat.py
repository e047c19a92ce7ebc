"""`concatenate_datasets` along rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TypedDict, cast

from ..core.block import Block, countable, resume
from ..core.branches import Branches
from ..core.inputs import Input
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import START, Position, at
from ..core.sample import Sample
from ..core.shuffling import Shuffling
from ..core.size import Size
from ..sources.base import sources_in
from .interleave.config import ConcatConfig, InterleaveConfig
from .interleave.node import Interleave


class ConcatAnchor(TypedDict):
    todo: list[int | None]
    """The sources still to read, the open one first. Version-1 states have None where one left or joined."""
    sources: list[Position]
    """Finished sources keep their position, so that files added to them later are found."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Concat(Branches):
    depends_on_values = False

    config: ConcatConfig = field(default_factory=ConcatConfig)

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, self._anchor_of(position)), position, lane)

    def inputs(self, anchor: ConcatAnchor) -> list[Input]:
        return list(map(Input, anchor["sources"]))

    def _anchor_of(self, position: Position) -> ConcatAnchor:
        if position["at"]:
            return cast(ConcatAnchor, position["at"])
        return ConcatAnchor(todo=list(range(len(self.parents))), sources=[START] * len(self.parents))

    def _blocks(self, lane: Lane, anchor: ConcatAnchor) -> Iterator[Block]:
        todo, sources = anchor["todo"], anchor["sources"]
        for done, index in enumerate(todo):
            if index is None:
                lane.rebuilding.disturbances += 1
                continue
            left = todo[done:]
            blocks = self.parents[index].open(self.lane_for(index, lane), sources[index])
            for rows, origins, start, end, _ in countable(blocks):
                before = ConcatAnchor(todo=left, sources=[*sources[:index], start, *sources[index + 1 :]])
                sources = [*sources[:index], end, *sources[index + 1 :]]
                yield Block(rows, origins, at(before), at(ConcatAnchor(todo=left, sources=sources)))

    def size(self, of_parents: Sequence[Size]) -> Size:
        return super().size(of_parents)._replace(is_exact=all(each.is_exact for each in of_parents))

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return Sample.joined(of_parents)

    def shuffled(self, shuffling: Shuffling) -> Node:
        """`datasets` shuffles the shards of all sources together. That is a mix that draws each by its size."""
        each = shuffling._replace(streams=max(1, shuffling.streams // max(1, len(self.parents))))
        parents = [parent.shuffled(each) for parent in self.parents]
        parents.sort(key=_identity)  # `datasets` has put them in an order that depends on its version
        return Interleave(config=InterleaveConfig.by_sizes(len(parents), shuffling.seed), parents=tuple(parents))


def _identity(node: Node) -> list[str]:
    return [str((each.config.arguments(), each.corpus and each.corpus.files.digest)) for each in sources_in(node)]
