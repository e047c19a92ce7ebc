"""Changes of single rows that call no function of the user's: casts, decoding, formats and column operations."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

from ..core.block import Block, Row
from ..core.description import Description, Settings
from ..core.lane import Lane
from ..core.node import Node, Stage
from ..core.position import Position
from .bad_rows import BadRows, SkipBad, Transform, without_count


@dataclass(frozen=True, kw_only=True, eq=False)
class Convert(Stage):
    """Its positions are its parent's, with a count of the rows that it has skipped under "bad".

    Without `columns` it is not in a state's plan, because which of these a pipeline has depends on the version of
    `datasets`.
    """

    kind: ClassVar[str] = "columns"

    transform: Transform
    size: int = 256
    columns: str | None = None
    skip_bad: SkipBad = False

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        inner, bad = without_count(position)
        return self.converted(self.parent.open(lane, inner), lane, bad)

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        """The rows that each call of `convert` gets."""
        return ([part] for block in blocks for part in block.slices(self.size))

    def convert(self, rows: list[Row]) -> list[Row]:
        return self.transform(rows)

    def converted(self, blocks: Iterator[Block], lane: Lane, bad: int) -> Iterator[Block]:
        return BadRows(self.skip_bad, lane, self.kind, bad).converted(self.batches(blocks), self.convert)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        if self.skip_bad or "bad" in position:  # only converting tells which rows there are
            return super().advance(lane, position, count)
        return self.parent.advance(lane, position, count)

    @property
    def expansion(self) -> Node:
        return self.parent.expansion

    @property
    def is_described(self) -> bool:
        return bool(self.arguments())

    @property
    def length(self) -> int | None:
        return self.parent.length

    @cached_property
    def salt(self) -> int:
        return self.parent.salt

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        parent = self.parent.narrowed(start, stop)
        return parent and self.on(parent)

    def arguments(self) -> Settings:
        return {"change": self.columns} if self.columns else {}

    def describe(self) -> Description:
        return super().describe() if self.is_described else self.parent.describe()
