"""`batch(by_column=...)`: each run of rows with equal keys becomes one row of lists."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.block import START, Block, Lane
from ..core.node import Description, Stage
from ..core.origins import joined
from .map import batch_of


@dataclass(frozen=True, kw_only=True, eq=False)
class Group(Stage):
    kind: ClassVar[str] = "batch_by_column"

    columns: Sequence[str]

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        parent = self.parent.cursor(lane, anchor["parent"] if anchor else START)
        while parent.ready():
            start, (rows, origins) = {"at": {"parent": parent.position()}}, parent.take(1)
            while parent.ready() and all(parent.look(1)[0][column] == rows[0][column] for column in self.columns):
                more = parent.take(1)
                rows += more.rows
                origins += more.origins
            origin = origins[0] if len(rows) == 1 else joined(origins)
            yield Block([batch_of(rows)], [origin], start, {"at": {"parent": parent.position()}})

    def arguments(self) -> Description:
        return {"by_column": list(self.columns)}
