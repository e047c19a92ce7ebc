"""`batch(by_column=...)`: each run of rows with equal keys becomes one row of lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, cast

from ..core.block import Block, resume
from ..core.description import Settings
from ..core.lane import Lane
from ..core.node import Stage
from ..core.position import START, Position, StageAnchor, at
from .map import batch_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Group(Stage):
    kind: ClassVar[str] = "batch_by_column"

    columns: Sequence[str]

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, cast(StageAnchor | None, position["at"])), position, lane)

    def _blocks(self, lane: Lane, anchor: StageAnchor | None) -> Iterator[Block]:
        parent = self.parent.cursor(lane, anchor["parent"] if anchor else START)
        while parent.ready():
            start = at(StageAnchor(parent=parent.position()))
            rows, origins = parent.take(1)
            while parent.ready() and all(parent.look(1)[0][column] == rows[0][column] for column in self.columns):
                more = parent.take(1)
                rows += more.rows
                origins += more.origins
            origin = origins[0] if len(rows) == 1 else origins
            yield Block([batch_of(rows)], [origin], start, at(StageAnchor(parent=parent.position())))

    def arguments(self) -> Settings:
        return {"by_column": list(self.columns)}
