"""Reading blocks row by row."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence

from ..ledger.origins import Origin
from ..ledger.writer import LedgerWriter
from .block import Block, Row, Taken
from .position import Position

_WRITTEN_AT_ONCE = 1 << 16


class Cursor:
    """Reads blocks row by row, and knows its position. After an error it keeps raising that error.

    >>> block = Block(["a", "b", "c"], [0, 1, 2], start={"at": {"row": 0}}, end={"at": {"row": 3}})
    >>> cursor = Cursor(iter([block]), block.start)
    >>> cursor.take(2).rows, cursor.position()
    (['a', 'b'], {'at': {'row': 0}, 'skip': 2})
    """

    def __init__(self, blocks: Iterator[Block], position: Position, on_close: Callable[[], None] | None = None) -> None:
        self._blocks, self._on_close = blocks, on_close
        self._block, self._used = Block([], [], position, position), 0
        self._ahead: deque[Block] = deque()
        self._rows_ahead = 0
        self._error: BaseException | None = None

    def position(self) -> Position:
        return self._block.position(self._used)

    def in_hand(self) -> tuple[Block, int]:
        """The block being read, and how many of its rows are passed."""
        return self._block, self._used

    def close(self) -> None:
        """Drop all that is below, which closes its generators. The position is kept, and no rows follow."""
        position = self.position()
        self._blocks, self._error = iter(()), None
        self._block, self._used, self._rows_ahead = Block([], [], position, position), 0, 0
        self._ahead.clear()
        if self._on_close:
            self._on_close()

    def ready(self) -> int:
        """How many rows are at hand, reading on if none are. 0 at the end."""
        while self._used == len(self._block.rows):
            if not self._ahead and not self._pull():
                if self._error:
                    raise self._error
                break
            self._next_in_hand()
        return len(self._block.rows) - self._used

    def at_hand(self) -> int:
        """Like `ready`, without reading on."""
        return len(self._block.rows) - self._used

    def look(self, count: int) -> list[Row]:
        """Up to `count` of the rows at hand, without passing them."""
        rows: list[Row] = self._block.rows[self._used : self._used + count]
        return rows

    def upcoming(self, count: int) -> list[Row]:
        """Up to `count` rows of the next block that has some, without passing any. Empty at the end or an error."""
        self.read_ahead(1)
        return self.look(count) or next((list(block.rows[:count]) for block in self._ahead if block.rows), [])

    def look_at_origins(self, count: int) -> Sequence[Origin]:
        origins: Sequence[Origin] = self._block.origins[self._used : self._used + count]
        return origins

    def advance(self, count: int) -> None:
        self._used += count

    def next_block(self, most: int) -> Block | None:
        if not (count := min(most, self.ready())):
            return None
        self._used += count
        return self._block.slice(self._used - count, self._used)

    def next_blocks(self, count: int) -> list[Block]:
        """`count` rows, or those before the end or an error. Blocks without rows are kept, for their positions."""
        self.read_ahead(count)
        blocks = []
        while count and (self._used < len(self._block.rows) or self._ahead):
            if self._used == len(self._block.rows):
                self._next_in_hand()
            size = min(count, len(self._block.rows) - self._used)
            blocks.append(self._block.slice(self._used, self._used + size) if size else self._block)
            self._used, count = self._used + size, count - size
        if not blocks and self._error:
            raise self._error
        return blocks

    def _next_in_hand(self) -> None:
        self._block, self._used = self._ahead.popleft(), 0
        self._rows_ahead -= len(self._block.rows)

    def take(self, count: int) -> Taken:
        rows: list[Row] = []
        origins: list[Origin] = []
        while len(rows) < count and self.ready():
            rows += (part := self.look(count - len(rows)))
            origins += self.look_at_origins(len(part))
            self._used += len(part)
        return Taken(rows, origins)

    def discard(self, count: int, ledger_writer: LedgerWriter | None = None) -> int:
        """With a `ledger_writer`, the rows count as handed on."""
        passed = 0
        origins: list[Origin] = []
        while passed < count and (step := min(count - passed, self.ready())):
            if ledger_writer:
                origins += self.look_at_origins(step)
                if len(origins) >= _WRITTEN_AT_ONCE:
                    ledger_writer.skip(origins)
                    origins = []
            self._used += step
            passed += step
        if ledger_writer:
            ledger_writer.skip(origins)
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
        except BaseException as error:  # a generator that has raised would next seem to have ended
            self._error = error
            if isinstance(error, Exception):
                return False
            raise
        if block is not None:
            self._ahead.append(block)
            self._rows_ahead += len(block.rows)
        return block is not None
