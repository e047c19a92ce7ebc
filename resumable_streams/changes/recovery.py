"""Getting a ledger for a lane that has none, by building its blocks in hand again."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from typing import cast
from weakref import WeakSet

from ..core.cursor import Cursor
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import Position, at
from ..core.rebuilding import Rebuilding
from ..errors import BadDataError, DataChangedError, StateMismatchError
from ..ledger.writer import Ledger, LedgerWriter, merge
from ..sources.base import Divisible
from ..sources.files.anchor import FilesAnchor
from ..sources.files.node import Files
from ..sources.files.version1 import skips_by_span
from ..stages.pack.base import Pack
from ..stages.shard_by_row import ShardByRow
from .saved_plan import Unknown


class Recovery:
    """Where a block cannot be built again, its rows count as unread."""

    def __init__(self, can_run: Callable[[Node], bool]) -> None:
        self._can_run = can_run
        self.repeats = 0
        """About how many rows will come again for that reason."""

    def ledger(self, node: Node, lane: Lane, position: Position) -> Ledger:
        inner, skipped = node.expansion, position.get("skip", 0)
        if isinstance(inner, Files) and position["at"]:
            return self._of_files(inner, lane, position)
        if skipped:
            if (found := self.replay(node, lane, position, Cursor.ready)) is not None:
                return found
            is_pack = isinstance(inner, Pack) or (isinstance(inner, Unknown) and inner.stands_for == Pack.kind)
            self.repeats += 1 if is_pack else skipped
        ledger: Ledger = {}
        if (
            position["at"]
            and not isinstance(inner, Divisible)
            and not (isinstance(inner, ShardByRow) and lane.count > 1)
        ):
            for parent, each in zip(inner.parents, inner.inputs(lane, position)):
                on_lap = each.lane if each.lap is None else each.lane.on_lap(each.lap)
                merge(ledger, self.ledger(parent, on_lap, each.position))
        return ledger

    def _of_files(self, node: Files, lane: Lane, position: Position) -> Ledger:
        """Each open file can be read without the others, some of which may be gone."""
        anchor = cast(FilesAnchor, skips_by_span(position)["at"])
        if not (skipped := sum(each.get("skip", 0) for each in anchor["streams"])):
            return {}
        streams: list[Position] = [{**each, "changed": True} for each in anchor["streams"]]
        position = at(anchor | FilesAnchor(streams=streams))
        found = self.replay(node, lane, position, Cursor.ready, needs_all_files=False)
        self.repeats += skipped if found is None else 0
        return found or {}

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
        lane = replace(lane, ledger_writer=LedgerWriter(recovering=True), rebuilding=Rebuilding(), open_files=WeakSet())
        with closing(lane):
            try:
                read(node.cursor(lane, position))
            except DataChangedError:
                raise
            except (StateMismatchError, BadDataError):
                return None
        return None if needs_all_files and lane.rebuilding.disturbances else lane.ledger_writer.pending
