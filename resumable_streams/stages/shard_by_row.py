"""For stages that number the rows of the whole dataset, such as a map with indices.

With 8 lanes, each lane reads everything below this stage and keeps every 8th row, so reading costs 8 times as much.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, cast

from ..core.block import Block, resume
from ..core.lane import Lane
from ..core.node import Node, Stage
from ..core.position import START, CountingAnchor, Position, at
from ..errors import warn


class ShardByRowAnchor(CountingAnchor):
    stride: int


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardByRow(Stage):
    kind: ClassVar[str] = "stride"

    reason: str
    passes_shuffle: bool = False
    """Whether a shuffle above may reorder the shards below. It may not if the numbers choose or pair rows."""
    unshuffled: Node | None = None
    """The parent as it was before any shuffle above, once there is one."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, cast(ShardByRowAnchor | None, position["at"])), position, lane)

    def _blocks(self, lane: Lane, anchor: ShardByRowAnchor | None) -> Iterator[Block]:
        row, position = (anchor["row"], anchor["parent"]) if anchor else (0, START)
        for rows, origins, start, end in self.parent.open(replace(lane, index=0, count=1), position):
            own = slice((lane.share - row) % lane.count, None, lane.count)
            before = ShardByRowAnchor(row=row, stride=lane.count, parent=start)
            row += len(rows)
            after = ShardByRowAnchor(row=row, stride=lane.count, parent=end)
            yield Block(rows[own], origins[own], at(before), at(after))

    @property
    def length(self) -> int | None:
        return self.parent.length

    def shuffled(self, seed: int | None, streams: int) -> Node:
        parent = self.parent.shuffled(seed, streams) if self.passes_shuffle else self.parent
        return replace(self, parents=(parent,), unshuffled=self.unshuffled or self.parent)

    def resolve(self, lanes: int) -> Node:
        if self.resolved is None:
            if lanes > 1:
                warn(f"{self.explain(lanes)}.")
            if self.unshuffled and not self.passes_shuffle:
                warn(
                    f"{self.reason} depends on the order of the shards, so the shuffle after it leaves them in that "
                    "order and mixes rows only within its buffer. Shuffle before it, if its result allows that."
                )
        return replace(self, parents=(self.parent.resolve(1),), resolved={})

    def explain(self, lanes: int) -> str | None:
        if lanes == 1:
            return None
        return f"{self.reason} numbers the rows of the whole dataset, so each of the {lanes} lanes reads ALL below it"
