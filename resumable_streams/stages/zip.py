"""`concatenate_datasets` along columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, cast

from ..core.block import Block, Row, resume
from ..core.branches import Branches
from ..core.inputs import Input
from ..core.lane import Lane
from ..core.position import START, Position, at

ZipAnchor = list[Position]


@dataclass(frozen=True, kw_only=True, eq=False)
class Zip(Branches):
    kind: ClassVar[str] = "concatenate_columns"

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(self.inputs(lane, position)), position, lane)

    def inputs(self, lane: Lane, position: Position) -> list[Input]:
        positions = cast(ZipAnchor | None, position["at"]) or [START] * len(self.parents)
        return [Input(self.lane_for(index, lane), each) for index, each in enumerate(positions)]

    def _blocks(self, inputs: list[Input]) -> Iterator[Block]:
        cursors = [parent.cursor(each.lane, each.position) for parent, each in zip(self.parents, inputs)]
        while live := [cursor for cursor in cursors if cursor.ready()]:
            start = at([cursor.position() for cursor in cursors])
            count = min(cursor.ready() for cursor in live)
            rows, origins = zip(*(cursor.take(count) for cursor in live))
            end = at([cursor.position() for cursor in cursors])
            yield Block(list(map(_merged, zip(*rows))), list(map(list, zip(*origins))), start, end)

    def estimate_length(self) -> float:
        return max((parent.estimate_length() for parent in self.parents), default=0)


def _merged(parts: tuple[Row, ...]) -> Row:
    return {column: value for part in parts for column, value in part.items()}
