"""Packing documents end to end into rows of a fixed number of tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, cast

from ...core.block import Block, resume
from ...core.cursor import Cursor
from ...core.description import Settings
from ...core.dropping import DropWatch
from ...core.lane import Lane
from ...core.node import Stage
from ...core.position import START, Position, StageAnchor, at
from .documents import Fragment, Packing


class PackAnchor(StageAnchor, total=False):
    dropped: int
    """At the end of a lane: the dropped tokens that no row has counted."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Pack(Stage):
    """Its blocks are documents, so a position's "skip" counts tokens."""

    kind: ClassVar[str] = "pack"
    counts: ClassVar[bool] = True

    packing: Packing

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(PackAnchor | None, position["at"]) or PackAnchor(parent=START)
        return _Packer(self.packing, lane, self.parent.cursor(lane, anchor["parent"])).rows(position, anchor)

    def arguments(self) -> Settings:
        packing = self.packing
        overflow = {} if packing.overflow == "split" else {"overflow": packing.overflow}
        padding = {} if packing.pad_token_id is None else {"pad_token_id": packing.pad_token_id}
        settings = {"length": packing.length, "column": packing.column, "eos_token_id": packing.eos_token_id}
        return settings | overflow | padding

    def explain(self, lanes: int) -> str | None:
        return "pack: a resume enters the document in hand at its next token"


class _Packer:
    def __init__(self, packing: Packing, lane: Lane, parent: Cursor) -> None:
        self._packing, self._lane, self._parent = packing, lane, parent
        self._dropped = 0

    def _documents(self, is_begun: bool) -> Iterator[Block]:
        """A truncated document counts its dropped tokens in the row where it begins."""
        parent, is_first, watch = self._parent, True, DropWatch(self._lane, Pack.kind)
        while parent.ready():
            start = StageAnchor(parent=parent.position())
            (row,), (origin,) = parent.take(1)
            document, dropped = self._packing.document(row, origin)
            if is_first:
                self._packing.warn_of_lost_masks(row)
            watch.note([origin], kept=bool(len(document)))
            if not len(document):
                self._lane.tally.dropped([origin])
            self._dropped += 0 if is_first and is_begun else dropped
            is_first, end = False, StageAnchor(parent=parent.position())
            yield Block(document, document, {"at": start, "of": [1, len(document)]}, at(end))

    def rows(self, position: Position, anchor: PackAnchor) -> Iterator[Block]:
        tokens = Cursor(resume(self._documents(bool(position.get("skip"))), position, self._lane), position)
        self._dropped = anchor.get("dropped", 0)
        while True:
            start, missing = tokens.position(), self._packing.length
            fragments: list[Fragment] = []
            while missing and tokens.ready():
                fragments.append(fragment := cast(Fragment, tokens.look(missing)))
                tokens.advance(len(fragment))
                missing -= len(fragment)
            if missing and not (fragments and self._packing.pad_token_id is not None):
                dropped = self._dropped + sum(map(len, fragments))
                yield Block([], [], start, at(PackAnchor(parent=self._parent.position(), dropped=dropped)))
                return
            (row, origin), self._dropped = self._packing.row(fragments, self._dropped), 0
            yield Block([row], [origin], start, tokens.position())
