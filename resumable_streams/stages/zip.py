"""`concatenate_datasets` along columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import cast

from ..core.block import Block, Row, resume
from ..core.branches import Branches
from ..core.config import Config
from ..core.inputs import Input
from ..core.lane import Lane
from ..core.position import START, Position, at
from ..core.sample import Sample
from ..core.size import Size
from ..errors import ResumableError

ZipAnchor = list[Position]


class ZipConfig(Config, frozen=True, tag="concatenate_columns"):
    @property
    def name(self) -> str:
        return "concatenate_datasets(axis=1)"


@dataclass(frozen=True, kw_only=True, eq=False)
class Zip(Branches):
    depends_on_values = False

    config: ZipConfig = field(default_factory=ZipConfig)

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        positions = cast(ZipAnchor | None, position["at"]) or [START] * len(self.parents)
        return resume(self._blocks(lane, positions), position, lane)

    def inputs(self, anchor: ZipAnchor) -> list[Input]:
        return list(map(Input, anchor))

    def _blocks(self, lane: Lane, anchor: ZipAnchor) -> Iterator[Block]:
        cursors = [parent.cursor(self.lane_for(i, lane), anchor[i]) for i, parent in enumerate(self.parents)]
        while live := [cursor for cursor in cursors if cursor.ready()]:
            start = at([cursor.position() for cursor in cursors])
            count = min(cursor.ready() for cursor in live)
            rows, origins = zip(*(cursor.take(count) for cursor in live))
            end = at([cursor.position() for cursor in cursors])
            yield Block(list(map(_merged, zip(*rows))), list(map(list, zip(*origins))), start, end)

    def size(self, of_parents: Sequence[Size]) -> Size:
        return super().size(of_parents)._replace(rows=max((each.rows for each in of_parents), default=0))

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        raise ResumableError("estimate() cannot sample concatenate_datasets(axis=1). Estimate one of its sources.")


def _merged(parts: tuple[Row, ...]) -> Row:
    return {column: value for part in parts for column, value in part.items()}
