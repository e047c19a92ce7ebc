"""`pack(strategy="concatenate")`: documents go end to end, and are cut wherever a row is full."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from ...core.block import Block, resume
from ...core.cursor import Cursor
from ...core.dropping import DropWatch
from ...core.lane import Lane
from ...core.position import START, Position, StageAnchor, at
from ...ledger.origins import Origin, end_of, is_excluded
from .base import Pack, PackAnchor
from .documents import Document, Fragment, Fragmenter
from .packing import Packing
from .rows import drop, is_worth_making, origin_of, packed_rows

_BLOCK_TOKENS = 1 << 17


@dataclass(frozen=True, kw_only=True, eq=False)
class Concatenate(Pack):
    """Its anchor stands before a document, and a position's "skip" counts that document's tokens."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(PackAnchor | None, position["at"]) or PackAnchor(parent=START)
        parent = self.documents(lane, anchor["parent"])
        packer = _Packer(self.packing, lane, parent, position, anchor.get("dropped", 0))
        return packer.blocks(self.functions, has_exclusions=self.has_exclusions)

    def explain(self, lanes: int) -> str | None:
        return "pack: a resume enters the document in hand at its next token"


_Unpacked = tuple[list[Fragment], int, int]
"""What is left to pack of a document; its tokens, without those from before a change; and how many of them are used."""


class _Packer:
    def __init__(self, packing: Packing, lane: Lane, parent: Cursor, position: Position, dropped: int) -> None:
        self._packing, self._lane, self._parent = packing, lane, parent
        self._fragmenter, self._watch = Fragmenter(packing, lane), DropWatch(lane, "pack")
        self._dropped, self._excluded = dropped, 0
        self._rows: list[list[Fragment]] = []
        """Full ones, which wait for their block. The next two lists have an item for each."""
        self._origins: list[Origin] = []
        self._ends: list[Position] = []
        self._start = position

    def blocks(self, functions: str, *, has_exclusions: bool) -> Iterator[Block]:
        """A block has the rows that the documents at hand fill, so nothing is tokenized for its sake."""
        packing, parent, begun = self._packing, self._parent, self._begun_document(functions)
        row: list[Fragment] = []
        missing, most_rows = packing.length, -(-_BLOCK_TOKENS // packing.length)
        while count := parent.ready():
            block, first = parent.in_hand()
            for index, document, origin in zip(range(first, first + count), parent.look(count), block.origins[first:]):
                if has_exclusions and is_excluded(origin):
                    begun = self._left_out(begun)
                (fragments, size, used), begun = begun or self._unpacked(document, origin), None
                if not size:
                    yield from self._block()  # a drop may raise, or count in the ledger, only after the rows before it
                    self._watch.note([origin], kept=False)
                    self._lane.ledger_writer.dropped([origin])
                for rest in fragments:
                    start, stop = rest.start, rest.stop
                    while stop - start >= missing:
                        row.append(Fragment(rest.document, rest.end, rest.whole, start, start + missing))
                        start, used = start + missing, used + missing
                        if used < size:
                            end = _inside(block.position(index), size, origin, used)
                        else:
                            end = at(StageAnchor(parent=block.position(index + 1)))
                        if not self._add(row, end):
                            yield from self._drop(row)
                        elif len(self._rows) >= most_rows:
                            yield from self._block()
                        row, missing = [], packing.length
                    if start < stop:
                        row.append(
                            rest if start == rest.start else Fragment(rest.document, rest.end, rest.whole, start, stop)
                        )
                        missing, used = missing - (stop - start), used + stop - start
            parent.advance(count)
            yield from self._block()
        yield from self._last_blocks(row)

    def _begun_document(self, functions: str) -> _Unpacked | None:
        if not (self._start.get("skip") or "of" in self._start):
            return None
        sizes = []

        def blocks() -> Iterator[Block]:
            if self._parent.ready():
                (document,), (origin,) = self._parent.look(1), self._parent.look_at_origins(1)
                fragments, _ = self._fragmenter.fragments(document, origin)
                sizes.append(fragments[0].whole.left)
                start = _inside(self._parent.position(), sizes[0], origin, used=0)
                yield from (Block(each, each, start, start) for each in fragments)

        rest = [block.rows for block in resume(blocks(), self._start, self._lane, functions=functions)]
        return (rest, sizes[0], sizes[0] - sum(map(len, rest))) if sizes else None

    def _left_out(self, begun: _Unpacked | None) -> _Unpacked:
        """The document in hand may have been excluded since the save."""
        if begun:
            drop(begun[0], self._lane)
        self._excluded += 1
        return [], 0, 0

    def _unpacked(self, document: Document, origin: Origin) -> _Unpacked:
        """A truncated document counts its dropped tokens in the row where it begins."""
        fragments, dropped = self._fragmenter.fragments(document, origin)
        self._dropped += dropped
        return fragments, fragments[0].whole.left, 0

    def _add(self, row: list[Fragment], end: Position) -> bool:
        """False if the row is not to be made."""
        if not is_worth_making(self._packing, row):
            return False
        self._rows.append(row)
        self._origins.append(origin_of(self._packing, row, self._dropped, self._excluded))
        self._ends.append(end)
        self._dropped = self._excluded = 0
        return True

    def _drop(self, row: list[Fragment]) -> Iterator[Block]:
        yield from self._block()
        self._dropped += drop(row, self._lane)
        self._watch.note([each.whole.origin for each in row], kept=False)

    def _block(self) -> list[Block]:
        """Of the rows that wait, if there are any."""
        if not self._rows:
            return []
        self._watch.note((), kept=True)
        *between, end = self._ends
        block = Block(packed_rows(self._packing, self._rows), self._origins, self._start, end, between)
        self._rows, self._origins, self._ends, self._start = [], [], [], end
        return [block]

    def _last_blocks(self, row: list[Fragment]) -> Iterator[Block]:
        reached = self._parent.position()
        if row and not self._packing.pads_last_row:
            self._dropped += sum(map(len, row))
        elif row:
            yield from self._block() if self._add(row, at(StageAnchor(parent=reached))) else self._drop(row)
        yield Block([], [], self._start, at(PackAnchor(parent=reached, dropped=self._dropped)))


def _inside(before: Position, size: int, origin: Origin, used: int) -> Position:
    """In the document that follows the parent's position `before`."""
    return {"at": {"parent": before}, "of": [1, size, end_of(origin)], "skip": used}
