"""`concatenate_datasets` along columns."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from ..core.block import START, Block, Lane, Row
from ..core.node import Description, Move, Node, RestoreContext, another_pipeline
from ..core.origins import joined
from ..errors import StateMismatchError


@dataclass(frozen=True, kw_only=True, eq=False)
class Zip(Node):
    kind: ClassVar[str] = "concatenate_columns"

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        cursors = [parent.cursor(lane, at) for parent, at in zip(self.parents, anchor or [START] * len(self.parents))]
        while live := [cursor for cursor in cursors if cursor.ready()]:
            start = {"at": [cursor.position() for cursor in cursors]}
            count = min(cursor.ready() for cursor in live)
            rows, origins = zip(*(cursor.take(count) for cursor in live))
            end = {"at": [cursor.position() for cursor in cursors]}
            yield Block(list(map(_merged, zip(*rows))), list(map(joined, zip(*origins))), start, end)

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        if saved["kind"] == self.kind and len(saved["from"]) != len(self.parents):
            raise another_pipeline(f"it joins the columns of {len(saved['from'])} sources, not {len(self.parents)}")
        before = (context.additions, context.removals)
        fitted = super().fit(saved, context)
        if (context.additions, context.removals) != before:
            raise StateMismatchError(
                "Files have changed below concatenate(axis=1), whose rows would no longer line up."
            )
        return fitted


def _merged(parts: tuple[Row, ...]) -> Row:
    return {column: value for part in parts for column, value in part.items()}
