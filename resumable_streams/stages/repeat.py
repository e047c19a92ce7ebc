"""`repeat`. `ds.shuffle().repeat(3)` shuffles each of the three passes differently."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import cast

import numpy as np

from ..core.block import Block, countable, resume
from ..core.config import Config
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.node import Node, Stage
from ..core.position import START, Position, StageAnchor, at
from ..core.progress import Reached
from ..core.sample import Sample
from ..core.size import Size
from .laps import epochs_in, open_lap


class RepeatAnchor(StageAnchor):
    lap: int


class RepeatConfig(Config, frozen=True, tag="repeat"):
    shown = ("num_times",)

    num_times: int | float | None


def repeat(node: Node, times: float | None) -> Node:
    times = times.item() if isinstance(times, np.generic) else times
    return Repeat(config=RepeatConfig(None if times == math.inf else times), parents=(node,))


@dataclass(frozen=True, kw_only=True, eq=False)
class Repeat(Stage):
    depends_on_values = False

    config: RepeatConfig
    rounds_up: bool = False
    """Whether 2.5 means 3, as in a run that began before format 3."""

    @property
    def times(self) -> float | None:
        times = self.config.num_times
        return math.ceil(times) if times and self.rounds_up else times

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(self.lane_for(0, lane), cast(RepeatAnchor | None, position["at"])), position, lane)

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(has_laps=True, most_laps=self.times)]

    def inputs(self, anchor: RepeatAnchor) -> list[Input]:
        return [Input(anchor["parent"], anchor["lap"])]

    def lane_for(self, index: int, lane: Lane) -> Lane:
        # Without an end, a lane with a small share would come round to its rows more often than the others.
        return replace(lane, even=lane.even or self.times is None)

    def _blocks(self, lane: Lane, anchor: RepeatAnchor | None) -> Iterator[Block]:
        lap, position = (anchor["lap"], anchor["parent"]) if anchor else (lane.laps_under_way.start, START)
        last_with_rows = lap if anchor else lap - 1
        while self.times is None or lap < self.times:
            for rows, origins, start, end, _ in countable(open_lap(self.parent, lane, lap, self.times, position)):
                if rows:
                    last_with_rows = lap
                    before, after = RepeatAnchor(lap=lap, parent=start), RepeatAnchor(lap=lap, parent=end)
                    yield Block(rows, origins, at(before), at(after))
            if self.times is None and lane.is_source_empty(lap, empty_laps=lap - last_with_rows):
                return
            lap, position = lap + 1, START

    def size(self, of_parents: Sequence[Size]) -> Size:
        rows, is_exact, is_endless = of_parents[0]
        if self.times is None:
            return Size(rows, is_endless=True)
        return Size(rows * max(0, self.times), is_exact and not self.times % 1, is_endless and self.times > 0)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0].times(math.inf if self.times is None else max(0, self.times))

    def share(self, reached: Reached) -> float:
        (passes,) = reached.passes(self)
        if self.times is None:
            return min(1.0, passes)
        return epochs_in(passes, self.times) / self.times if self.times > 0 else 1.0
