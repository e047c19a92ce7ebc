"""Stages that turn a fixed number of rows into a block. No row is saved: a resume builds the block again."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from .block import Block, Taken, resume
from .cursor import Cursor
from .lane import Lane
from .node import Stage
from .position import START, CountingAnchor, Position, at


def counting_anchor(position: Position) -> CountingAnchor:
    return cast(CountingAnchor | None, position["at"]) or CountingAnchor(parent=START, row=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Blockwise(Stage):
    size: int

    def build(self, inputs: Taken, lane: Lane, first_row: int) -> Taken:
        raise NotImplementedError

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return self.open_with_parent(lane, position)[0]

    def open_with_parent(self, lane: Lane, position: Position) -> tuple[Iterator[Block], Cursor]:
        anchor = counting_anchor(position)
        parent = self.parent.cursor(lane, anchor["parent"])
        # The first block gets the size that it had, which is smaller if the data ended there before files were added.
        size = position["of"][0] if "of" in position else self.size
        return resume(self._blocks(lane, parent, anchor["row"], size), position, lane), parent

    def _blocks(self, lane: Lane, parent: Cursor, row: int, size: int) -> Iterator[Block]:
        while parent.ready():
            start = CountingAnchor(parent=parent.position(), row=row)
            inputs = parent.take(size)
            end = CountingAnchor(parent=parent.position(), row=row + len(inputs.rows))
            outputs, origins = self.build(inputs, lane, row)
            row, size = end["row"], self.size
            yield Block(outputs, origins, {"at": start, "of": [row - start["row"], len(outputs)]}, at(end))
        position = at(CountingAnchor(parent=parent.position(), row=row))
        yield Block([], [], position, position)
