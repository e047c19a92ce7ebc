"""Stages that turn a fixed number of rows into a block. No row is saved: a resume builds the block again."""

from collections.abc import Iterator
from dataclasses import dataclass

from .block import START, Block, Cursor, Lane, Position, Taken, resume
from .node import Stage

BEGINNING: Position = {"parent": START, "row": 0}


@dataclass(frozen=True, kw_only=True, eq=False)
class Blockwise(Stage):
    size: int

    def build(self, inputs: Taken, lane: Lane, first_row: int) -> Taken:
        raise NotImplementedError

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.open_with_parent(lane, position)[0]

    def open_with_parent(self, lane: Lane, position: Position) -> tuple[Iterator[Block], Cursor]:
        anchor = position["at"] or BEGINNING
        parent = self.parent.cursor(lane, anchor["parent"])
        # A last, short block stays short when files have been added behind it.
        size = position["of"][0] if "of" in position else self.size
        return resume(self._blocks(lane, parent, anchor["row"], size), position, lane), parent

    def _blocks(self, lane: Lane, parent: Cursor, row: int, size: int) -> Iterator[Block]:
        while parent.ready():
            start = {"parent": parent.position(), "row": row}
            inputs = parent.take(size)
            count, end = len(inputs.rows), parent.position()
            outputs, origins = self.build(inputs, lane, row)
            row, size = row + count, self.size
            yield Block(
                outputs, origins, {"at": start, "of": [count, len(outputs)]}, {"at": {"parent": end, "row": row}}
            )
        position = {"at": {"parent": parent.position(), "row": row}}
        yield Block([], [], position, position)
