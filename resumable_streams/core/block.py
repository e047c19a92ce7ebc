"""Blocks of rows, the positions between rows, and the cursor that reads them.

A position is JSON: {"at": the node's anchor, "skip": rows handed on since, "of": how the block was built}.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import Any, NamedTuple

from ..errors import StateMismatchError, warn
from .origins import Origin
from .randomness import key_of

Row = Any
Position = dict[str, Any]
START: Position = {"at": None}


class Block(NamedTuple):
    rows: Any
    origins: Sequence[Origin]
    start: Position
    end: Position

    def position(self, used: int) -> Position:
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
    rows: list[Row]
    origins: list[Origin]


class Rebuilding:
    """What the stages of one lane tell each other while blocks in hand are built again."""

    def __init__(self) -> None:
        self.disturbances = 0
        """Counts the places met where the data is no longer what the state was saved on."""
        self._depth = 0
        self._waiting: list[Callable[[], None]] = []

    @contextmanager
    def __call__(self) -> Iterator[None]:
        self._depth += 1
        yield
        self._depth -= 1
        while self._waiting and not self._depth:
            self._waiting.pop(0)()

    def when_done(self, action: Callable[[], None]) -> None:
        if self._depth:
            self._waiting.append(action)
        else:
            action()


@dataclass(frozen=True)
class Lane:
    index: int = 0
    count: int = 1
    epoch: int = 0
    seed: int = 0
    """For stages that were given none, and for users' functions."""
    lap: int = 0
    """Tells apart the passes that `repeat` and a mix make within an epoch."""
    even: bool = False
    """Whether every lane needs an equal share of each source, even at the price of reading some bytes twice."""
    rebuilding: Rebuilding = field(default_factory=Rebuilding)

    def on_lap(self, lap: int) -> "Lane":
        return replace(self, lap=key_of(self.lap, lap)) if lap else self


def resume(blocks: Iterator[Block], position: Position, lane: Lane, *, one_file: bool = False) -> Iterator[Block]:
    """`blocks`, which begin at the position's anchor, without what was handed on.

    `one_file` says that a block holds rows of one file only, so that nothing repeats when that file is gone.
    """
    return _rebuild(blocks, position, lane, one_file) if position.get("skip") or "of" in position else blocks


def _rebuild(blocks: Iterator[Block], position: Position, lane: Lane, one_file: bool) -> Iterator[Block]:
    skip, made, calm = position.get("skip", 0), position.get("of"), lane.rebuilding.disturbances
    with lane.rebuilding():
        first = next(blocks, None)
    if position.get("changed") and lane.rebuilding.disturbances > calm:
        if skip and not one_file:
            warn(
                f"Lane {lane.index} was {skip:,} items into a block (a shuffle window, a map batch or a document) "
                "that the changed files reach into. That block starts over: nothing is lost, but those may repeat."
            )
        skip = 0
    elif made and (rebuilt := first and first.start.get("of")) != made:
        raise StateMismatchError(
            f"A block in lane {lane.index} had [inputs, outputs] = {made} when this state was saved and has "
            f"{rebuilt} now. A map or filter function has changed, or depends on more than its input and the "
            "global random generators. Resume with the function as it was."
        )
    for block in chain([first] if first else [], blocks):
        if skip <= len(block.rows):
            yield block.slice(skip, len(block.rows)) if skip else block
            yield from blocks
            return
        skip -= len(block.rows)
    if skip:
        raise StateMismatchError(
            f"The data of lane {lane.index} ends {skip:,} rows before the saved position. Resume with the data and "
            "the options that the state was saved with."
        )


class Cursor:
    """Reads blocks row by row, and knows its position. After an error it keeps raising that error."""

    def __init__(self, blocks: Iterator[Block], position: Position) -> None:
        self._blocks = blocks
        self._block, self._used = Block([], [], position, position), 0
        self._ahead: deque[Block] = deque()
        self._rows_ahead = 0
        self._error: BaseException | None = None

    def position(self) -> Position:
        return self._block.position(self._used)

    def ready(self) -> int:
        """How many rows are at hand, reading on if none are. 0 at the end."""
        while self._used == len(self._block.rows):
            if not self._ahead and not self._pull():
                if self._error:
                    raise self._error
                break
            self._block, self._used = self._ahead.popleft(), 0
            self._rows_ahead -= len(self._block.rows)
        return len(self._block.rows) - self._used

    def look(self, count: int) -> Any:
        """Up to `count` of the rows at hand, without passing them."""
        return self._block.rows[self._used : self._used + count]

    def look_at_origins(self, count: int) -> Sequence[Origin]:
        return self._block.origins[self._used : self._used + count]

    def advance(self, count: int) -> None:
        self._used += count

    def next_block(self, most: int) -> Block | None:
        if not (count := min(most, self.ready())):
            return None
        self._used += count
        return self._block.slice(self._used - count, self._used)

    def take(self, count: int) -> Taken:
        rows: list[Row] = []
        origins: list[Origin] = []
        while len(rows) < count and self.ready():
            rows += (part := self.look(count - len(rows)))
            origins += self.look_at_origins(len(part))
            self._used += len(part)
        return Taken(rows, origins)

    def discard(self, count: int) -> int:
        passed = 0
        while passed < count and (step := min(count - passed, self.ready())):
            self._used += step
            passed += step
        return passed

    def read_ahead(self, count: int) -> None:
        """Have `count` rows built. An error waits until the reading reaches it."""
        while len(self._block.rows) - self._used + self._rows_ahead < count and self._pull():
            pass

    def _pull(self) -> bool:
        if self._error:
            return False
        try:
            block = next(self._blocks, None)
        except BaseException as error:  # the generator is spent, and would pass for the end of the data
            self._error = error
            if isinstance(error, Exception):
                return False
            raise
        if block is not None:
            self._ahead.append(block)
            self._rows_ahead += len(block.rows)
        return block is not None
