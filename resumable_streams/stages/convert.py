"""Pure one-to-one changes: casts, decoding, formats and column operations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from .blocks import Block, Lane, Position, Row
from .node import Description, Move, Node, Stage, Terms
from .origins import carried


@dataclass(frozen=True, kw_only=True, eq=False)
class Convert(Stage):
    """Has no position of its own. Without `columns` it leaves no trace in a state at all, because which of
    these a pipeline has depends on the version of `datasets`."""

    kind: ClassVar[str] = "columns"

    transform: Callable[[list[Row]], list[Row]]
    size: int = 256
    columns: str | None = None

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return (
            Block(carried(self.transform, part.rows, lane.origin_column), part.start, part.end) if part.rows else part
            for block in self.parent.open(lane, position)
            for part in block.slices(self.size)
        )

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        return self.parent.advance(lane, position, count)

    @property
    def length(self) -> int | None:
        return self.parent.length

    @cached_property
    def salt(self) -> int:
        return self.parent.salt

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        parent = self.parent.narrowed(start, stop)
        return parent and self.on(parent)

    def arguments(self) -> Description:
        return {"change": self.columns} if self.columns else {}

    def describe(self) -> Description:
        return super().describe() if self.columns else self.parent.describe()

    def fit(self, saved: Description, terms: Terms) -> tuple[Node, Move]:
        if self.columns:
            self.compare(saved)
        parent, move = self.parent.fit(saved["from"][0] if self.columns else saved, terms)
        return replace(self, parents=(parent,)), move
