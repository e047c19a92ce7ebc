"""Keeping a lane's ledger as its rows are handed on."""

from collections.abc import Sequence
from itertools import chain

from ..core.bits import Bits
from ..core.block import Block
from ..core.counters import Amounts, Counters, added
from ..core.description import Description
from ..core.ledger import CountedReceipts, Entry, Ledger, Receipt, enter
from ..core.origins import Stretch
from ..core.position import Position
from ..core.route import route_named
from .positions import LowWater

_LONGEST_TRAIL = 8192  # receipts
SavedLedger = dict[str, dict[str, str]]
"""By route, and by `span.portion`: an entry's reach, done rows, begun rows and bytes a row, between spaces."""


class Trail:
    """A ledger, as an earlier trail and the receipts since. Adding them up waits until a state needs it.

    What a trail stands for never changes, so a snapshot that holds one is right at any moment.
    """

    __slots__ = ("_link",)

    def __init__(self, before: "Trail | Ledger", receipts: Sequence[Receipt] = ()) -> None:
        self._link = (before, receipts)

    def ledger(self, plan: Description, position: Position) -> Ledger:
        """Without the rows that lie before `position`, which must be the lane's at this trail's end."""
        before, _ = self._link
        if isinstance(before, Trail):  # later trails begin with that one, and need not add it up again
            before._link = (before.whole(), ())
        ledger = _beyond(self.whole(), LowWater(plan, position))
        self._link = (ledger, ())
        return ledger

    def whole(self) -> Ledger:
        parts = []
        before: Trail | Ledger = self
        while isinstance(before, Trail):
            before, receipts = before._link
            parts.append(receipts)
        ledger = before.copy()
        # Most of the cost of `enter` is for each place, so short lists go in together.
        enter(ledger, list(chain.from_iterable(part for part in parts if isinstance(part, list))))
        for part in parts:
            if part and not isinstance(part, list):
                enter(ledger, part)
        return ledger

    def __reduce__(self) -> tuple[object, ...]:
        return Trail, (self.whole(),)


class BlockTrail:
    """Takes the place of a block's receipts, and gives the trail and the counters after any of its rows."""

    __slots__ = ("_amounts", "_counters", "_last", "_receipts", "_start")

    def __init__(
        self, start: Trail | None, receipts: Sequence[Receipt], counters: Counters, amounts: Sequence[Amounts]
    ) -> None:
        """Without `start`, the lane's ledger is unknown, and the first receipt brings it."""
        self._start, self._receipts, self._last = start, receipts, (0, start)
        self._counters, self._amounts = counters, amounts

    def counters_after(self, used: int) -> Counters:
        return added(self._counters, self._amounts[:used]) if self._amounts else self._counters

    def after(self, used: int) -> Trail | None:
        count, trail = self._last if self._last[0] <= used else (0, self._start)
        if used > count:
            trail = Trail(trail or {}, self._receipts[count:used])
            self._last = (used, trail)
        return trail


class Trailing:
    """Gives each block at the top of one lane its `BlockTrail`."""

    def __init__(self, plan: Description, start: Trail | None, counters: Counters) -> None:
        self._plan, self._trail, self._length, self._counters = plan, start, 0, counters

    def __call__(self, block: Block) -> Block:
        before, given = self._trail, block.origins
        receipts, amounts = (given.receipts, given.amounts) if isinstance(given, CountedReceipts) else (given, ())
        trail = BlockTrail(before, receipts, self._counters, amounts)
        if block.rows:
            if before and self._length >= _LONGEST_TRAIL:
                before.ledger(self._plan, block.start)
                self._length = 0
            self._trail, self._counters = Trail(before or {}, receipts), trail.counters_after(len(block.rows))
            self._length += len(block.rows)
        return Block(block.rows, trail, block.start, block.end)


def _beyond(ledger: Ledger, low_water: LowWater) -> Ledger:
    kept: Ledger = {}
    for stretch, (done, begun, reach, row_bytes) in ledger.items():
        portion, row = low_water.mark(stretch.route, stretch.span)
        if stretch.portion >= portion and not low_water.is_past(stretch.route):
            if stretch.portion == portion:
                done, begun = done.since(row), begun.since(row)
            if begun.value:
                begun = begun.without(done)
            if done.value or begun.value:
                kept[stretch] = Entry(done, begun, reach, row_bytes) if done.value else Entry(begun=begun)
    return kept


def to_saved(ledger: Ledger) -> SavedLedger:
    saved: SavedLedger = {}
    for (route, span, portion), (done, begun, reach, row_bytes) in ledger.items():
        saved.setdefault(route.name, {})[f"{span}.{portion}"] = f"{reach} {done.text()} {begun.text()} {row_bytes:g}"
    return saved


def from_saved(saved: SavedLedger) -> Ledger:
    ledger: Ledger = {}
    for route, entries in saved.items():
        for name, text in entries.items():
            (span, portion), (reach, done, begun, row_bytes) = name.split("."), text.split(" ")
            stretch = Stretch(route_named(route), int(span), int(portion))
            ledger[stretch] = Entry(Bits.parse(done), Bits.parse(begun), int(reach), float(row_bytes))
    return ledger
