"""`batch(by_column=...)`: each run of rows with equal keys becomes one row of lists."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from ..core.block import Block, resume
from ..core.config import Config
from ..core.lane import Lane
from ..core.node import Stage
from ..core.position import START, Position, StageAnchor, at
from .map import batch_of


class GroupConfig(Config, frozen=True, tag="batch_by_column"):
    shown = ("by_column",)

    by_column: list[str]

    @property
    def name(self) -> str:
        return "batch"


@dataclass(frozen=True, kw_only=True, eq=False)
class Group(Stage):
    config: GroupConfig

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, cast(StageAnchor | None, position["at"])), position, lane)

    def _blocks(self, lane: Lane, anchor: StageAnchor | None) -> Iterator[Block]:
        parent = self.parent.cursor(lane, anchor["parent"] if anchor else START)
        columns = self.config.by_column
        while parent.ready():
            start = at(StageAnchor(parent=parent.position()))
            rows, origins = parent.take(1)
            while parent.ready() and all(parent.look(1)[0][column] == rows[0][column] for column in columns):
                more = parent.take(1)
                rows += more.rows
                origins += more.origins
            origin = origins[0] if len(rows) == 1 else origins
            yield Block([batch_of(rows)], [origin], start, at(StageAnchor(parent=parent.position())))
