"""Stages that turn a fixed number of rows into a block. No row is saved: a resume builds the block again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, cast

from ..ledger.origins import Origin
from .block import Block, Row, Taken, resume
from .cursor import Cursor
from .dropping import DropWatch
from .lane import Lane
from .node import Stage
from .position import START, BlockwiseAnchor, Position, at


class Built(NamedTuple):
    rows: list[Row]
    origins: list[Origin] | None
    """None if it is not known which input each row was made from."""


def counting_anchor(position: Position) -> BlockwiseAnchor:
    return cast(BlockwiseAnchor | None, position["at"]) or BlockwiseAnchor(parent=START, row=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Blockwise(Stage):
    @property
    def block_size(self) -> int:
        """How many of the parent's rows go into a block."""
        raise NotImplementedError

    def build(self, inputs: Taken, lane: Lane, first_row: int) -> Built:
        raise NotImplementedError

    def first_size(self, lane: Lane) -> int:
        return self.block_size

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.open_with_parent(lane, position)[0]

    def open_with_parent(self, lane: Lane, position: Position) -> tuple[Iterator[Block], Cursor]:
        anchor = counting_anchor(position)
        parent = self.parent.cursor(lane, anchor["parent"])
        size = self.block_size if anchor["row"] else self.first_size(lane)
        if "of" in position:  # it was smaller if the data ended there before files were added
            size = position["of"][0]
        return resume(self._blocks(lane, parent, anchor, size), position, lane), parent

    def _blocks(self, lane: Lane, parent: Cursor, anchor: BlockwiseAnchor, size: int) -> Iterator[Block]:
        watch = DropWatch(lane, self.kind)
        while parent.ready():
            start: BlockwiseAnchor = {**anchor, "parent": parent.position()}
            inputs = parent.take(size)
            count = len(inputs.rows)
            anchor = {**start, "parent": parent.position(), "row": start["row"] + count}
            rows, origins = self.build(inputs, lane, start["row"])
            watch.note(inputs.origins, kept=bool(rows))
            # A function that changes the row count can keep it by chance, so it is never trusted again.
            if origins is None or "regroups" in anchor:
                origins, anchor["regroups"] = lane.ledger_writer.divide(inputs.origins, len(rows)), True
            size = self.block_size
            yield Block(rows, origins, {"at": start, "of": [count, len(rows)]}, at(anchor))
        position = at({**anchor, "parent": parent.position()})
        yield Block([], [], position, position)
