"""`repeat`. Each lap below a shuffle has an order of its own."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..core.block import START, Block, Lane
from ..core.node import Description, Stage, wrap


@dataclass(frozen=True, kw_only=True, eq=False)
class Repeat(Stage):
    kind: ClassVar[str] = "repeat"

    times: int | None

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        # Without an end, a lane with a small share would come round to its rows more often than the others.
        lane = replace(lane, even=lane.even or self.times is None)
        lap, position, empty = (anchor["lap"], anchor["parent"], False) if anchor else (0, START, True)
        while self.times is None or lap < self.times:
            for block in self.parent.open(lane.on_lap(lap), position):
                if block.rows:
                    empty = False
                    yield wrap(block, {"lap": lap}, {"lap": lap})
            if empty and self.times is None:
                return
            lap, position, empty = lap + 1, START, True

    @property
    def length(self) -> int | None:
        return None if self.times is None or self.parent.length is None else max(0, self.times) * self.parent.length

    def arguments(self) -> Description:
        return {"num_times": self.times}
