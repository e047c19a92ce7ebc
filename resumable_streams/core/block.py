"""A block: some rows, with their origins and the positions before and after them."""

from collections.abc import Iterator
from itertools import chain
from typing import Any, NamedTuple

from ..errors import StateMismatchError, warn
from ..formats.base import Row as Row
from ..ledger.origins import Origin
from .lane import Lane
from .position import Position


class Block(NamedTuple):
    """The unit in which rows travel between nodes. A place inside it is its start plus a count of rows.

    >>> block = Block(["a", "b", "c"], [0, 1, 2], start={"at": {"row": 0}}, end={"at": {"row": 3}})
    >>> block.position(2), block.position(3)
    ({'at': {'row': 0}, 'skip': 2}, {'at': {'row': 3}})
    """

    rows: Any
    """A list of rows; inside `pack`, an array of tokens."""
    origins: Any
    """A sequence with an `Origin` for each row. Above the top of a lane, their ledger updates."""
    start: Position
    end: Position

    def position(self, used: int) -> Position:
        """The position after `used` of the rows: the block's start, plus that count."""
        if used == len(self.rows):
            return self.end
        return {**self.start, "skip": self.start.get("skip", 0) + used} if used else self.start

    def slice(self, start: int, stop: int) -> "Block":
        stop = min(stop, len(self.rows))
        return Block(self.rows[start:stop], self.origins[start:stop], self.position(start), self.position(stop))

    def slices(self, size: int) -> Iterator["Block"]:
        if len(self.rows) <= size:
            return iter([self])
        return (self.slice(start, start + size) for start in range(0, len(self.rows), size))


class Taken(NamedTuple):
    """Rows from one block or several."""

    rows: list[Row]
    origins: list[Origin]


def resume(blocks: Iterator[Block], position: Position, lane: Lane, *, one_file: bool = False) -> Iterator[Block]:
    """`blocks`, which begin at the position's anchor, without the rows that were handed on before it.

    `one_file` says that a block holds rows of one file only, so that nothing repeats when that file is gone.
    """
    if position.get("skip") or "of" in position:
        # This drops the generator when it has ended, and with it the first block, which may be a whole window.
        return chain(_first_block(blocks, position, lane, one_file), blocks)
    return blocks


def _first_block(blocks: Iterator[Block], position: Position, lane: Lane, one_file: bool) -> Iterator[Block]:
    skip, counts, disturbances = position.get("skip", 0), position.get("of"), lane.rebuilding.disturbances
    with lane.rebuilding():
        first = next(blocks, None)
    if position.get("changed") and lane.rebuilding.disturbances > disturbances:
        if skip and not one_file:
            warn(
                f"Lane {lane.index} was {skip:,} items into a block (a shuffle window, a map batch or a document) "
                "that the changed files reach into. That block starts over: nothing is lost, but those may repeat."
            )
        skip = 0
    elif counts and (rebuilt := first and first.start.get("of")) != counts:
        raise StateMismatchError(
            f"A block in lane {lane.index} had [inputs, outputs, ...] = {counts} when this state was saved and has "
            f"{rebuilt} now. A map or filter function has changed, or depends on more than its input and the "
            'global random generators. Resume with the function as it was, or pass allow={"pipeline"}.'
        )
    for block in chain([first] if first else [], blocks):
        lane.ledger_writer.rebuilt(block.origins[:skip])
        if skip <= len(block.rows):
            yield block.slice(skip, len(block.rows)) if skip else block
            return
        skip -= len(block.rows)
    if skip:
        raise StateMismatchError(
            f"The data of lane {lane.index} ends {skip:,} rows before the saved position. Resume with the data and "
            "the options that the state was saved with."
        )
