"""A block: some rows, with their origins and the positions before and after them."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain
from typing import Any, NamedTuple

from ..errors import StateMismatchError, warn
from ..formats.base import Row as Row
from ..ledger.origins import Origin
from .lane import Lane
from .position import START, Position
from .rebuilding import other_rows

MAPPINGS = (dict, Mapping)
"""For `isinstance`, which takes five times as long to find that a dict is a `Mapping`."""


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
    between: Sequence[Position] = ()
    """The position after each row but the last, from a node that need not build the rows before it again: `pack`."""

    def position(self, used: int) -> Position:
        """The position after `used` of the rows: the block's start, plus that count."""
        if used == len(self.rows):
            return self.end
        if used and self.between:
            return self.between[used - 1]
        return {**self.start, "skip": self.start.get("skip", 0) + used} if used else self.start

    def slice(self, start: int, stop: int) -> "Block":
        stop = min(stop, len(self.rows))
        rows, origins, between = self.rows[start:stop], self.origins[start:stop], self.between[start : stop - 1]
        return Block(rows, origins, self.position(start), self.position(stop), between)

    def only(self, kept: Sequence[int], origins: list[Origin]) -> "Block":
        """The rows at these places, with new origins. The position after each is just before the next."""
        rows, between = [self.rows[index] for index in kept], [self.position(index) for index in kept[1:]]
        return Block(rows, origins, self.start, self.end, between)

    def slices(self, size: int) -> Iterator["Block"]:
        if len(self.rows) <= size:
            return iter([self])
        return (self.slice(start, start + size) for start in range(0, len(self.rows), size))


def countable(blocks: Iterator[Block]) -> Iterator[Block]:
    """Blocks without `between`, for a stage that puts their start and end into anchors of its own."""
    return (part for block in blocks for part in (block.slices(1) if block.between else [block]))


class Taken(NamedTuple):
    """Rows from one block or several."""

    rows: list[Row]
    origins: list[Origin]


def resume(
    blocks: Iterator[Block], position: Position, lane: Lane, *, functions: str = "", one_file: bool = False
) -> Iterator[Block]:
    """`blocks`, which begin at the position's anchor, without the rows that were handed on before it.

    Args:
        functions: The stages to name if the first block is not what it was.
        one_file: Whether a block holds rows of one file only, so that nothing repeats when that file is gone.
    """
    if position.get("skip") or "of" in position:
        # This drops the generator when it has ended, and with it the first block, which may be a whole window.
        return chain(_first_block(blocks, position, lane, functions, one_file), blocks)
    return blocks


def _first_block(
    blocks: Iterator[Block], position: Position, lane: Lane, functions: str, one_file: bool
) -> Iterator[Block]:
    skip, disturbances = position.get("skip", 0), lane.rebuilding.disturbances
    with lane.rebuilding():
        first = next(blocks, None)
    if position.get("changed") and lane.rebuilding.disturbances > disturbances:
        if skip and not one_file:
            warn(
                f"Lane {lane.index} was {skip:,} items into a block (a shuffle window, a map batch or a document) "
                "that the changed files reach into. That block starts over: nothing is lost, but those may repeat."
            )
        skip = 0
    elif "of" in position and (finding := _difference(position, first.start if first else START, lane)):
        raise other_rows(lane.index, functions, finding)
    for block in chain([first] if first else [], blocks):
        lane.rebuilt(block.origins[:skip], position["at"])
        if skip <= len(block.rows):
            yield block.slice(skip, len(block.rows)) if skip else block
            return
        skip -= len(block.rows)
    if skip:
        raise StateMismatchError(
            f"The data of lane {lane.index} ends {skip:,} rows before the saved position. Resume with the data and "
            "the options that the state was saved with."
        )


def _difference(saved: Position, rebuilt: Position, lane: Lane) -> str | None:
    """Earlier formats have fewer of these numbers."""
    before, now = saved["of"], rebuilt.get("of", [0, 0])
    if before[:2] != now[:2]:
        return f"a block had [inputs, outputs] = {before[:2]} and has {now[:2]} now"
    if any(old != new for old, new in zip(before, now)):
        return "a block is made of other rows"
    if "values" in saved and lane.rebuilding.checks_functions and saved["values"] != rebuilt.get("values"):
        return "the same rows get other values"
    return None
