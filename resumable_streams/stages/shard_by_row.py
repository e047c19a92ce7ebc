"""Dealing by row stride, for stages that must see the data as one sequence."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..core.block import START, Block, Lane
from ..core.node import Description, Move, Node, RestoreContext, Stage, wrap
from ..errors import StateMismatchError, warn


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardByRow(Stage):
    kind: ClassVar[str] = "stride"

    reason: str

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        row = anchor["row"] if anchor else 0
        for block in self.parent.open(replace(lane, index=0, count=1), anchor["parent"] if anchor else START):
            own = slice((lane.index - row) % lane.count, None, lane.count)
            before, row = {"row": row, "stride": lane.count}, row + len(block.rows)
            yield wrap(block._replace(rows=block.rows[own], origins=block.origins[own]), before, {**before, "row": row})

    @property
    def length(self) -> int | None:
        return self.parent.length

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return self

    def resolve(self, lanes: int) -> Node:
        if lanes > 1 and self.facts is None:
            warn(f"{self.explain(lanes)}.")
        return replace(self, parents=(self.parent.resolve(1),), facts={})

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        removals = context.removals
        fitted = super().fit(saved, context)
        if context.removals > removals and context.lanes > 1:
            raise StateMismatchError(
                f"Files were removed or changed below {self.reason}, which numbers the rows. The lanes would "
                "disagree about the numbers. Restore the files, or start without a state."
            )
        return fitted

    def explain(self, lanes: int) -> str | None:
        return (
            None if lanes == 1 else f"{self.reason} needs one sequence, so each of the {lanes} lanes reads ALL below it"
        )
