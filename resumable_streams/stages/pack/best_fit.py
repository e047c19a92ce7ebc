"""`pack(strategy="best_fit")`: no document that fits a row is cut."""

from bisect import bisect_left, insort
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise, repeat
from typing import cast

from ...core.block import Block, resume
from ...core.cursor import Cursor
from ...core.dropping import DropWatch
from ...core.lane import Lane
from ...core.node import Node, nodes_in
from ...core.position import START, Position, at
from ...errors import warn
from ...ledger.bits import Bits
from ...ledger.counters import beside_excluded
from ...ledger.origins import Origin, end_of, is_excluded
from ...randomness import key_of, stratified_permutation
from ..mix.node import Mix
from .base import Pack, PackAnchor
from .documents import Document, Fragment, Fragmenter
from .rows import drop, is_worth_making, origin_of, packed_rows

_WINDOW_TOKENS = 1 << 18
_FEWEST_ROWS, _MOST_ROWS = 64, 128
_ROWS_A_PART = 8


def default_window(length: int) -> int:
    return min(_MOST_ROWS, max(_FEWEST_ROWS, _WINDOW_TOKENS // length))


class _WithExclusions(PackAnchor, total=False):
    excluded: str
    """As `Bits`, the window's documents that were excluded when it was packed. Those excluded since leave holes."""


class BestFitAnchor(_WithExclusions):
    row: int
    """How many documents come before this window."""


class _Excluded:
    """Tells which documents of one window to leave out, and notes them."""

    def __init__(self, saved: str | None) -> None:
        """`saved` is for a window that is built again."""
        self._saved = None if saved is None else set(Bits.parse(saved).numbers().tolist())
        self.numbers: list[int] = []

    def has(self, number: int, origin: Origin) -> bool:
        if found := is_excluded(origin) if self._saved is None else number in self._saved:
            self.numbers.append(number)
        return found


class Bins:
    """Rows that are being filled. Each fragment goes into the fullest row that has room for it."""

    def __init__(self, length: int) -> None:
        self._length = length
        self.rows: list[list[int]] = []
        """The numbers of the documents whose last fragments each row has."""
        self._room: list[tuple[int, int]] = []  # sorted: a row's free tokens, and its number

    def has_room(self, size: int) -> bool:
        return bool(self._room) and self._room[-1][0] >= size

    def add(self, document: int, size: int) -> None:
        if self.has_room(size):
            room, row = self._room.pop(bisect_left(self._room, (size, 0)))
        else:
            room, row = self._length, len(self.rows)
            self.rows.append([])
        self.rows[row].append(document)
        if room > size:
            insort(self._room, (room - size, row))

    def add_longest_first(self, sizes: Sequence[int]) -> None:
        for document in sorted(range(len(sizes)), key=sizes.__getitem__, reverse=True):
            if sizes[document]:
                self.add(document, sizes[document])


def last_fragment(size: int, length: int) -> int:
    """A long document fills whole rows first, and only the rest of it shares one."""
    return size and (size - 1) % length + 1


@dataclass(frozen=True, kw_only=True, eq=False)
class BestFit(Pack):
    """Its blocks are windows of packed rows."""

    window: int
    """About how many rows are packed together."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(BestFitAnchor | None, position["at"]) or BestFitAnchor(parent=START, row=0)
        parent = self.documents(lane, anchor["parent"])
        windows = self._windows(lane, parent, anchor, anchor.get("excluded", "") if "of" in position else None)
        return self._reading_ahead(resume(windows, position, lane, functions=self.functions), parent)

    def _reading_ahead(self, windows: Iterator[Block], parent: Cursor) -> Iterator[Block]:
        """Fill the next window as this one drains, so that no step waits for a whole window."""
        for window in windows:
            documents, rows, *_ = window.start.get("of", (0, 1))
            for number, part in enumerate(window.slices(_ROWS_A_PART)):
                parent.read_ahead(documents * number * _ROWS_A_PART // max(1, rows))
                yield part

    def _windows(self, lane: Lane, parent: Cursor, anchor: BestFitAnchor, saved: str | None) -> Iterator[Block]:
        watch, fragmenter = DropWatch(lane, self.kind), Fragmenter(self.packing, lane)
        while parent.ready():
            start: BestFitAnchor = {**anchor, "parent": parent.position()}
            excluded, saved = _Excluded(saved), None
            documents, bins, dropped = self._fill(lane, parent, fragmenter, excluded)
            if excluded.numbers:
                start["excluded"] = Bits.of(excluded.numbers).text()
            rows = []
            for fragments in self._rows(documents, bins, self.order_key(lane, lane.identity, start["row"])):
                if is_worth_making(self.packing, fragments):
                    rows.append(fragments)
                else:
                    dropped += drop(fragments, lane)
            dropped += anchor.get("dropped", 0)
            anchor = BestFitAnchor(parent=parent.position(), row=start["row"] + len(documents))
            watch.note([each.whole.origin for each in documents], kept=bool(rows))
            if not rows:
                anchor["dropped"] = dropped
            # Other lengths would give other rows, even if as many.
            shape = [len(documents), len(rows), key_of(*map(len, documents)) >> 32, end_of(documents[-1].whole.origin)]
            counts = chain([(dropped, len(excluded.numbers))], repeat((0, 0)))
            made = [self._with_holes(fragments, *own) for fragments, own in zip(rows, counts)]
            packed, origins = packed_rows(self.packing, [each for each, _ in made]), [origin for _, origin in made]
            yield Block(packed, origins, {"at": start, "of": shape}, at(anchor))
        position = at({**anchor, "parent": parent.position()})
        yield Block([], [], position, position)

    def _with_holes(self, fragments: list[Fragment], dropped: int, excluded: int) -> tuple[list[Fragment], Origin]:
        """A row that would have nothing to learn stays as it is, and the stage `Exclude` drops it."""
        holes = [each for each in fragments if is_excluded(each.whole.origin)] if self.has_exclusions else []
        rest = [each for each in fragments if each not in holes] if holes else []
        if not (rest and is_worth_making(self.packing, rest)):
            return fragments, origin_of(self.packing, fragments, dropped, excluded)
        parts: list[Origin] = [part for each in holes for part in each]
        count = sum(not each.start for each in holes)
        return rest, beside_excluded(origin_of(self.packing, rest, dropped, excluded), parts, count)

    def _fill(
        self, lane: Lane, parent: Cursor, fragmenter: Fragmenter, excluded: _Excluded
    ) -> tuple[list[Fragment], Bins, int]:
        """The window's documents, their places, and the number of dropped tokens."""
        length = self.packing.length
        documents: list[Fragment] = []
        bins, dropped = Bins(length), 0

        def look() -> tuple[list[Fragment], int]:
            document, origin = cast(Document, parent.look(1)[0]), parent.look_at_origins(1)[0]
            if excluded.has(len(documents), origin):
                return fragmenter.nothing(document, origin), 0
            return fragmenter.fragments(document, origin)

        def take(fragments: list[Fragment], lost: int) -> int:
            nonlocal dropped
            if not (size := fragments[0].whole.left):
                lane.ledger_writer.dropped(parent.look_at_origins(1))
            parent.advance(1)
            documents.extend(fragments)
            dropped += lost
            return max(1, size + lost)

        size = 0
        while size < self.window * length and parent.ready():
            size += take(*look())
        bins.add_longest_first([last_fragment(len(each), length) for each in documents])
        # The last row would be half empty on average, so the next documents join for as long as they fit.
        while parent.ready():
            fragments, lost = look()
            if len(documents) in excluded.numbers[-1:]:
                take(fragments, lost)
                continue
            if len(fragments) > 1 or not (0 < len(fragments[0]) <= length and bins.has_room(len(fragments[0]))):
                break
            bins.add(len(documents), len(fragments[0]))
            take(fragments, lost)
        return documents, bins, dropped

    def _rows(self, documents: list[Fragment], bins: Bins, key: int) -> list[list[Fragment]]:
        """In a random order. A long document's rows stay together, so that a change finds few that are partly used."""
        length, rows = self.packing.length, []
        for number in stratified_permutation(key, len(bins.rows), 1).tolist():
            last_fragments = []
            for document in (documents[each] for each in sorted(bins.rows[number])):
                whole_rows = range(0, len(document) - length, length)
                rows += [[document[start : start + length]] for start in whole_rows]
                last_fragments.append(document[len(whole_rows) * length :] if whole_rows else document)
            rows.append(last_fragments)
        return rows

    def resolve(self, lanes: int) -> Node:
        tokens = lanes * self.window * self.packing.length
        for mix in (each for each in nodes_in(self) if isinstance(each, Mix) and each.unit.by == "tokens"):
            if self.facts is None and any(stop - start < tokens for start, stop in pairwise(mix.schedule.points)):
                warn(
                    f"Best fit reorders the documents within {tokens:,} tokens of the job, and the schedule has points "
                    "that are nearer than that, so their weights run together. Give pack a smaller window=."
                )
        return replace(super().resolve(lanes), facts={})

    def explain(self, lanes: int) -> str | None:
        return f"pack: a resume reads and packs one window of about {self.window:,} rows a lane again; two are held"
