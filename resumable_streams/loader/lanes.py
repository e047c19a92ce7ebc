"""Reading one lane ahead of the training, and going back in it for new weights."""

from collections import deque
from dataclasses import replace
from typing import NamedTuple

from ..core.block import Block
from ..core.cursor import Cursor
from ..core.meter import Meter
from ..core.row_size import size_of_all
from ..core.steering import SavedSteering
from ..stages.mix.steered import forget_before, steerable_names, steered, tapes_for
from ..state.snapshot import Snapshot
from . import order


class Chunk(NamedTuple):
    """Consecutive rows of one lane, and whether the lane goes on, has ended or has failed after them."""

    blocks: list[Block]
    sizes: list[int]
    """About how many bytes each block's rows take."""
    status: int
    error: Exception | None = None


class Need(NamedTuple):
    """Rows of one lane: `least` whatever their size, and up to `most` as far as the bound in bytes allows."""

    least: int
    most: int


class OpenLane:
    def __init__(self, snapshot: Snapshot, number: int, *, rows_may_be_changed: bool) -> None:
        self.meter, self._plan, self._lane = Meter(), snapshot.plan, snapshot.lane(number)
        self._rows, self._position, *_ = snapshot.lanes[number]
        """How far the training has come, as last heard."""
        self._ahead: deque[Block] | None = deque() if steerable_names(self._plan.root) else None
        """The blocks since then, for their positions."""
        if not self._lane.ledger_writer.recovering:  # its sources must tell the ledger what they pass over
            tapes = tapes_for(self._plan.root, rows_may_be_changed=rows_may_be_changed)
            self._lane = replace(self._lane, tapes=tapes)
        self._lane.rebuilding.check = snapshot.ledger_check(number)
        self._open()

    def _open(self) -> None:
        self._cursor = Cursor(self._plan.open(self._lane, self._position, self.meter), self._position, self._lane.close)
        self.is_live = True

    def read(self, need: Need, room: int) -> Chunk:
        """`room` is in bytes."""
        chunk = _read_chunk(self._cursor, need, room)
        if self._ahead is not None:
            self._ahead += (Block(range(len(block.rows)), (), *block[2:]) for block in chunk.blocks)
        self.is_live = chunk.status == order.LIVE
        return chunk

    def trained_on(self, rows: int) -> None:
        """The lane will not go back to before this count of its rows."""
        if self._ahead is None or rows == self._rows:
            return
        while self._rows < rows:
            block = self._ahead.popleft()
            used = min(rows - self._rows, len(block.rows))
            if used < len(block.rows):
                self._ahead.appendleft(block.slice(used, len(block.rows)))
            self._rows, self._position = self._rows + used, block.position(used)
        if self._lane.tapes:
            forget_before(self._lane.tapes, self._plan.root, self._position)

    def go_back(self, steering: SavedSteering) -> None:
        """To the row that `trained_on` was told last."""
        if self._plan.weights is None:
            self._plan = steered(self._plan, {})
        self._position, self._ahead = {**self._position, "weights": steering}, deque()
        self._lane.ledger_writer.pending = {}
        if self._lane.tapes:  # the sources do not pass over their rows again
            self._lane.rebuilding.check = None
        self._open()

    def close(self) -> None:
        self._cursor.close()
        self._lane = replace(self._lane, tapes=None)


def _read_chunk(cursor: Cursor, need: Need, room: int) -> Chunk:
    blocks: list[Block] = []
    sizes: list[int] = []
    count = 0
    try:
        while count < need.least or (count < need.most and room > 0):
            if not (at_hand := min(cursor.ready(), need.most - count)):
                return Chunk(blocks, sizes, order.ENDED)
            size = size_of_all(cursor.look(at_hand))
            fitting = min(at_hand, max(1, need.least - count, at_hand * room // max(1, size)))
            block = cursor.next_block(fitting)
            assert block is not None
            blocks.append(block)
            sizes.append(size * fitting // at_hand)
            count, room = count + fitting, room - sizes[-1]
    except Exception as error:
        return Chunk(blocks, sizes, order.FAILED, error)
    return Chunk(blocks, sizes, order.LIVE)
