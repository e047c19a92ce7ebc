"""`repeat`. `ds.shuffle().repeat(3)` shuffles each of the three passes differently."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import ClassVar, cast

import numpy as np

from ..core.block import Block, resume
from ..core.description import Settings
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.node import Node, Stage
from ..core.position import START, Position, StageAnchor, at


class RepeatAnchor(StageAnchor):
    lap: int


def repeat(node: Node, times: int | None) -> Node:
    return Repeat(parents=(node,), times=times.item() if isinstance(times, np.generic) else times)


@dataclass(frozen=True, kw_only=True, eq=False)
class Repeat(Stage):
    kind: ClassVar[str] = "repeat"

    times: int | None

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(self.lane_below(lane), cast(RepeatAnchor | None, position["at"])), position, lane)

    def link(self, index: int) -> Link:
        return Link(has_laps=True, most_laps=self.times)

    def inputs(self, lane: Lane, position: Position) -> list[Input]:
        anchor = cast(RepeatAnchor | None, position["at"])
        lap = anchor["lap"] if anchor else lane.laps_under_way.start
        return [Input(self.lane_below(lane), self.parent_position(position), lap)]

    def lane_below(self, lane: Lane) -> Lane:
        # Without an end, a lane with a small share would come round to its rows more often than the others.
        return replace(lane, even=lane.even or self.times is None)

    def _blocks(self, lane: Lane, anchor: RepeatAnchor | None) -> Iterator[Block]:
        lap, position = (anchor["lap"], anchor["parent"]) if anchor else (lane.laps_under_way.start, START)
        last_with_rows = lap if anchor else lap - 1
        while self.times is None or lap < self.times:
            for rows, origins, start, end in self.parent.open(lane.on_lap(lap), position):
                if rows:
                    last_with_rows = lap
                    before, after = RepeatAnchor(lap=lap, parent=start), RepeatAnchor(lap=lap, parent=end)
                    yield Block(rows, origins, at(before), at(after))
            if self.times is None and lane.is_source_empty(lap, empty_laps=lap - last_with_rows):
                return
            lap, position = lap + 1, START

    @property
    def length(self) -> int | None:
        return None if self.times is None or self.parent.length is None else max(0, self.times) * self.parent.length

    @property
    def is_endless(self) -> bool:
        return self.times is None or (self.times > 0 and self.parent.is_endless)

    def estimate_length(self) -> float:
        return self.parent.estimate_length() * (1 if self.times is None else max(0, self.times))

    def arguments(self) -> Settings:
        return {"num_times": self.times}
