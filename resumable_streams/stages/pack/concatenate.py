"""`pack(strategy="concatenate")`: documents go end to end, and are cut wherever a row is full."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from ...core.block import Block, resume
from ...core.cursor import Cursor
from ...core.dropping import DropWatch
from ...core.lane import Lane
from ...core.position import START, Position, StageAnchor, at
from ...ledger.origins import end_of
from .base import Pack, PackAnchor
from .documents import Document, Fragment, Fragmenter
from .packing import Packing
from .rows import drop_if_without_loss, packed_row


@dataclass(frozen=True, kw_only=True, eq=False)
class Concatenate(Pack):
    """Its blocks are documents, so a position's "skip" counts tokens."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(PackAnchor | None, position["at"]) or PackAnchor(parent=START)
        return _Packer(self.packing, lane, self.documents(lane, anchor["parent"])).rows(
            position, anchor, self.functions
        )

    def explain(self, lanes: int) -> str | None:
        return "pack: a resume enters the document in hand at its next token"


class _Packer:
    def __init__(self, packing: Packing, lane: Lane, parent: Cursor) -> None:
        self._packing, self._lane, self._parent = packing, lane, parent
        self._dropped, self._watch = 0, DropWatch(lane, "pack")

    def _documents(self, is_begun: bool) -> Iterator[Block]:
        """A truncated document counts its dropped tokens in the row where it begins."""
        parent, fragmenter, is_first = self._parent, Fragmenter(self._packing, self._lane), True
        while parent.ready():
            start = StageAnchor(parent=parent.position())
            (document,), (origin,) = parent.take(1)
            fragments, dropped = fragmenter.fragments(cast(Document, document), origin)
            if not (size := fragments[0].whole.left):
                self._watch.note([origin], kept=False)
                self._lane.ledger_writer.dropped([origin])
            self._dropped += 0 if is_first and is_begun else dropped
            before: Position = {"at": start, "of": [1, size, end_of(origin)]}
            is_first, last = False, fragments.pop()
            for fragment in fragments:
                after: Position = {**before, "skip": before.get("skip", 0) + len(fragment)}
                yield Block(fragment, fragment, before, after)
                before = after
            yield Block(last, last, before, at(StageAnchor(parent=parent.position())))

    def rows(self, position: Position, anchor: PackAnchor, functions: str) -> Iterator[Block]:
        documents = self._documents(bool(position.get("skip")))
        tokens = Cursor(resume(documents, position, self._lane, functions=functions), position)
        self._dropped, start = anchor.get("dropped", 0), tokens.position()
        while fragments := self._next_fragments(tokens):
            if not self._packing.pads_last_row and (size := sum(map(len, fragments))) < self._packing.length:
                self._dropped += size
                break
            dropped = drop_if_without_loss(self._packing, fragments, self._lane)
            self._watch.note([each.whole.origin for each in fragments] if dropped else (), kept=not dropped)
            self._dropped += dropped
            if not dropped:
                (row, origin), self._dropped = packed_row(self._packing, fragments, self._dropped), 0
                yield Block([row], [origin], start, (start := tokens.position()))
        yield Block([], [], start, at(PackAnchor(parent=self._parent.position(), dropped=self._dropped)))

    def _next_fragments(self, tokens: Cursor) -> list[Fragment]:
        """Those of one row. They fill it, unless the lane ends."""
        fragments: list[Fragment] = []
        missing = self._packing.length
        while missing and tokens.ready():
            fragments.append(fragment := cast(Fragment, tokens.look(missing)))
            tokens.advance(len(fragment))
            missing -= len(fragment)
        return fragments
