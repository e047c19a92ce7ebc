"""Stages that turn a fixed number of rows into a block. No row is saved: a resume builds the block again."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, cast

from ..ledger.origins import Origin, end_of, is_one_row
from .block import Block, Row, Taken, resume
from .cursor import Cursor
from .digest import digest_of
from .dropping import DropWatch
from .lane import Lane
from .node import Stage
from .position import START, BlockwiseAnchor, Position, at

_ENDS = 16  # of a block's inputs that its digest has


class Built(NamedTuple):
    rows: list[Row]
    origins: list[Origin] | None
    """None if it is not known which input each row was made from."""
    shape: int = 0
    """A digest of which inputs went into which rows, if a function has decided that."""
    values: int | None = None
    """As in `Position`."""


Builder = Callable[[Taken, BlockwiseAnchor], Built]
"""Builds one block after another. It may add to the anchor what it has found out, for the blocks to come."""


def counting_anchor(position: Position) -> BlockwiseAnchor:
    return cast(BlockwiseAnchor | None, position["at"]) or BlockwiseAnchor(parent=START, row=0)


@dataclass(frozen=True, kw_only=True, eq=False)
class Blockwise(Stage):
    rebuilds_last_block: ClassVar[bool] = False
    """Whether the place after a block's last row counts as inside it. A resume then always has a block to check."""

    @property
    def block_size(self) -> int:
        """How many of the parent's rows go into a block."""
        raise NotImplementedError

    def build(self, inputs: Taken, lane: Lane, first_row: int) -> Built:
        raise NotImplementedError

    def builder(self, lane: Lane, position: Position) -> Builder:
        """For a stage that needs more than `build` gets."""
        return lambda inputs, anchor: self.build(inputs, lane, anchor["row"])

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
        blocks = self._blocks(lane, parent, anchor, size, self.builder(lane, position))
        return resume(blocks, position, lane, functions=self.functions), parent

    def _blocks(
        self, lane: Lane, parent: Cursor, anchor: BlockwiseAnchor, size: int, build: Builder
    ) -> Iterator[Block]:
        watch = DropWatch(lane, self.kind)
        while parent.ready():
            start: BlockwiseAnchor = {**anchor, "parent": parent.position()}
            inputs = parent.take(size)
            count = len(inputs.rows)
            anchor = start.copy()
            rows, origins, shape, values = build(inputs, anchor)
            anchor["parent"], anchor["row"] = parent.position(), start["row"] + count
            watch.note(inputs.origins, kept=bool(rows))
            # A function that changes the row count can keep it by chance, so it is never trusted again.
            if origins is None or "regroups" in anchor:
                origins, anchor["regroups"] = lane.ledger_writer.divide(inputs.origins, len(rows)), True
            is_full, size = count == size, self.block_size
            before = Position(at=start, of=[count, len(rows)])
            if not self.has_fixed_rows:
                before["of"].append(shape ^ _ends_of(inputs.origins))
            if values is not None:
                before["values"] = values
            after: Position = (
                {**before, "skip": len(rows)} if rows and is_full and self.rebuilds_last_block else at(anchor)
            )
            yield Block(rows, origins, before, after)
        position = at({**anchor, "parent": parent.position()})
        yield Block([], [], position, position)


def _ends_of(origins: list[Origin]) -> int:
    """The ledger checks whole source rows. It cannot tell how packed rows, or a batch's outputs, divide theirs."""
    if type(origins[-1]) is tuple or is_one_row(origins[-1]):
        return end_of(origins[-1])
    return digest_of(list(map(end_of, origins[:: -1 - len(origins) // (_ENDS + 1)])))
