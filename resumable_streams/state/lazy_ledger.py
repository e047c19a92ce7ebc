"""Keeping a lane's ledger as its rows are handed on."""

from collections.abc import Sequence
from itertools import chain

from ..core.block import Block
from ..core.node import Node
from ..core.position import Position
from ..core.walk import LowWater
from ..ledger.bits import Bits
from ..ledger.counters import Amounts, Counters, added
from ..ledger.route import route_named
from ..ledger.slices import SliceId
from ..ledger.tokens import UsedTokens
from ..ledger.writer import CountedUpdates, GoneRows, Ledger, LedgerEntry, LedgerUpdate, enter

_MOST_UPDATES = 8192  # that wait to be added up
SavedLedger = dict[str, dict[str, str]]
"""By route, and by `span.slice`: an entry's reach, done rows, begun rows, bytes a row and used tokens."""


class LazyLedger:
    """A ledger, kept as an earlier one and the updates since. They are added up only when a state needs them.

    The rows that it stands for never change, so a snapshot that holds one is right at any moment.
    """

    __slots__ = ("_link",)

    def __init__(self, before: "LazyLedger | Ledger", updates: Sequence[LedgerUpdate] = ()) -> None:
        self._link = (before, updates)

    def beyond(self, root: Node, position: Position) -> Ledger:
        """The ledger without the rows before `position`, which must be the lane's position after the last update."""
        before, _ = self._link
        if isinstance(before, LazyLedger):  # later ledgers begin with that one, and need not add it up again
            before._link = (before.whole(), ())
        ledger = _beyond(self.whole(), LowWater(root, position))
        self._link = (ledger, ())
        return ledger

    def whole(self) -> Ledger:
        parts: list[Sequence[LedgerUpdate]] = []
        before: LazyLedger | Ledger = self
        while isinstance(before, LazyLedger):
            before, updates = before._link
            parts.append([updates.together] if isinstance(updates, GoneRows) else updates)
        ledger = before.copy()
        # Most of the cost of `enter` is for each place, so short lists go in together.
        enter(ledger, list(chain.from_iterable(part for part in parts if isinstance(part, list))))
        for part in parts:
            if part and not isinstance(part, list):
                enter(ledger, part)
        return ledger

    def __reduce__(self) -> tuple[object, ...]:
        return LazyLedger, (self.whole(),)


class BlockLedger:
    """Takes the place of a block's updates, and gives the ledger and the counters after any of its rows."""

    __slots__ = ("_amounts", "_counters", "_last", "_start", "_updates")

    def __init__(
        self, start: LazyLedger | None, updates: Sequence[LedgerUpdate], counters: Counters, amounts: Sequence[Amounts]
    ) -> None:
        """Without `start`, the lane's ledger is unknown, and the first update brings it."""
        self._start, self._updates, self._last = start, updates, (0, start)
        self._counters, self._amounts = counters, amounts

    def counters_after(self, used: int) -> Counters:
        return added(self._counters, self._amounts[:used]) if self._amounts else self._counters

    def after(self, used: int) -> LazyLedger | None:
        count, lazy_ledger = self._last if self._last[0] <= used else (0, self._start)
        if used > count:
            lazy_ledger = LazyLedger(lazy_ledger or {}, self._updates[count:used])
            self._last = (used, lazy_ledger)
        return lazy_ledger


class LedgerTracker:
    """Gives each block at the top of one lane its `BlockLedger`."""

    def __init__(self, root: Node, start: LazyLedger | None, counters: Counters) -> None:
        self._root, self._lazy_ledger, self._length, self._counters = root, start, 0, counters

    def __call__(self, block: Block) -> Block:
        before, given = self._lazy_ledger, block.origins
        updates, amounts = (given.updates, given.amounts) if isinstance(given, CountedUpdates) else (given, ())
        of_block = BlockLedger(before, updates, self._counters, amounts)
        if block.rows:
            if before and self._length >= _MOST_UPDATES:
                before.beyond(self._root, block.start)
                self._length = 0
            self._lazy_ledger = LazyLedger(before or {}, updates)
            self._counters = of_block.counters_after(len(block.rows))
            self._length += len(block.rows)
        return Block(block.rows, of_block, *block[2:])


def _beyond(ledger: Ledger, low_water: LowWater) -> Ledger:
    kept: Ledger = {}
    for slice_id, (done, begun, reach, row_bytes, tokens) in ledger.items():
        slice_, row = low_water.mark(slice_id.route, slice_id.span)
        if slice_id.number >= slice_ and not low_water.is_past(slice_id.route):
            if slice_id.number == slice_:
                done, begun = done.since(row), begun.since(row)
            if begun.value:
                begun = begun.without(done)
            if tokens:
                tokens = {number: tokens[number] for number in begun.numbers().tolist() if number in tokens}
            if done.value or tokens:
                kept[slice_id] = LedgerEntry(done, begun, reach, row_bytes, tokens)
            elif begun.value:
                kept[slice_id] = LedgerEntry(begun=begun)
    return kept


def to_saved(ledger: Ledger) -> SavedLedger:
    saved: SavedLedger = {}
    for (route, span, number), (done, begun, reach, row_bytes, tokens) in ledger.items():
        words = [str(reach), done.text(), begun.text(), f"{row_bytes:g}"]
        words += [f"{row}={used.text()}" for row, used in sorted(tokens.items())]
        saved.setdefault(route.name, {})[f"{span}.{number}"] = " ".join(words)
    return saved


def from_saved(saved: SavedLedger) -> Ledger:
    ledger: Ledger = {}
    for route, entries in saved.items():
        for name, text in entries.items():
            (span, slice_), (reach, done, begun, row_bytes, *documents) = name.split("."), text.split(" ")
            tokens = {int(row): UsedTokens.parse(used) for row, used in (each.split("=") for each in documents)}
            entry = LedgerEntry(Bits.parse(done), Bits.parse(begun), int(reach), float(row_bytes), tokens)
            ledger[SliceId(route_named(route), int(span), int(slice_))] = entry
    return ledger
