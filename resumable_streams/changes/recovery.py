"""Getting a ledger for a lane that has none, by building its blocks in hand again."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from weakref import WeakSet

from ..core.cursor import Cursor
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import Position
from ..core.rebuilding import Rebuilding
from ..core.walk import step_down
from ..errors import BadDataError, DataChangedError, StateMismatchError
from ..ledger.writer import Ledger, LedgerWriter, merge
from ..sources.base import Divisible, Source


class Recovery:
    """Where a block cannot be built again, its rows count as unread."""

    def __init__(self, can_run: Callable[[Node], bool]) -> None:
        self._can_run = can_run
        self.repeats = 0
        """About how many rows will come again for that reason."""

    def ledger(self, node: Node, lane: Lane, position: Position) -> Ledger:
        inner = node.expansion
        skipped = inner.rows_passed(position)
        if skipped:
            if isinstance(inner, Source):
                found = self.replay(inner, lane, inner.file_by_file(position), Cursor.ready, needs_all_files=False)
            else:
                found = self.replay(node, lane, position, Cursor.ready)
            if found is not None:
                return found
            self.repeats += skipped
        ledger: Ledger = {}
        if position["at"] and not isinstance(inner, Divisible):
            for parent, link, (below, place) in zip(inner.parents, inner.links, step_down(inner, lane, position)):
                if not (link.is_read_by_all and lane.count > 1):
                    on_lap = below.on_lap(place.lap) if link.has_laps else below
                    merge(ledger, self.ledger(parent, on_lap, place.position))
        return ledger

    def replay(
        self,
        node: Node,
        lane: Lane,
        position: Position,
        read: Callable[[Cursor], object],
        *,
        needs_all_files: bool = True,
    ) -> Ledger | None:
        """What was handed on before `position`, once `read` has made the node build its blocks. None if it cannot."""
        if not self._can_run(node):
            return None
        rebuilding = Rebuilding(checks_functions=False)
        lane = replace(lane, ledger_writer=LedgerWriter(recovering=True), rebuilding=rebuilding, open_files=WeakSet())
        with closing(lane):
            try:
                read(node.on_scratch().cursor(lane, position))
            except DataChangedError:
                raise
            except (StateMismatchError, BadDataError):
                return None
        return None if needs_all_files and lane.rebuilding.disturbances else lane.ledger_writer.pending
