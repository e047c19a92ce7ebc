"""The ledger: which source rows the model has had, beyond those that lie before a lane's position in each source."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, cast, overload

import numpy as np

from ..randomness import Indices
from .bits import NO_BITS, Bits
from .counters import Amounts, CountedOrigins, Counters, added, amounts_of
from .origins import (
    Counted,
    Divided,
    MixedOrigins,
    Numbered,
    Origin,
    OriginsInPlace,
    Part,
    Place,
    SourceRow,
    is_one_row,
    recorded_row,
    uncounted,
)
from .slices import SliceId
from .tokens import NO_TOKENS, ByRow, UsedTokens, together


class LedgerEntry(NamedTuple):
    """What the ledger has of one slice.

    >>> LedgerEntry(done=Bits.of([4])).union(LedgerEntry(done=Bits.of([7]))).done.numbers().tolist()
    [4, 7]
    """

    done: Bits = NO_BITS
    begun: Bits = NO_BITS
    """Rows with several outputs, of which at least one has gone."""
    reach: int = 0
    row_bytes: float = 0.0
    """These two are as in `Slice`."""
    tokens: ByRow = NO_TOKENS
    """For the begun rows that are documents of `pack`."""

    def union(self, other: "LedgerEntry") -> "LedgerEntry":
        """`other` is the later one."""
        reach, row_bytes = max(self[2:4], other[2:4])
        tokens = together(self.tokens, other.tokens)
        return LedgerEntry(self.done.union(other.done), self.begun.union(other.begun), reach, row_bytes, tokens)


Ledger = dict[SliceId, LedgerEntry]
NO_ENTRY = LedgerEntry()
_OpenPart = tuple[SourceRow, int, int, int]
"""A document's row and size, and the start and the stop of some of its tokens."""


class Gone(NamedTuple):
    """What has become of some source rows. Turning it into entries takes time, and most are soon behind the mark."""

    done: list[SourceRow]
    begun: list[SourceRow]
    parts: list[_OpenPart]


class GoneRows(Sequence[Gone]):
    """The updates of a block, in three lists for all its rows. Three for each would keep the garbage collector busy."""

    def __init__(self, together: Gone, edges: Indices) -> None:
        """`edges` has the lengths of the three lists before the first row, and after each."""
        self.together, self._edges = together, edges

    @classmethod
    def of(cls, origins: Iterable[Origin]) -> "GoneRows":
        done, begun, parts = gone = Gone([], [], [])
        edges = [0, 0, 0]
        for origin in origins:
            _note_gone([origin], gone)
            edges += len(done), len(begun), len(parts)
        return cls(gone, np.array(edges).reshape(-1, 3))

    def __len__(self) -> int:
        return len(self._edges) - 1

    @overload
    def __getitem__(self, index: int) -> Gone: ...
    @overload
    def __getitem__(self, index: slice) -> "GoneRows": ...
    def __getitem__(self, index: int | slice) -> "Gone | GoneRows":
        if isinstance(index, int):
            return self[range(len(self))[index] :][:1].together
        start, stop, _ = index.indices(len(self))
        edges = self._edges[start : max(start, stop) + 1]
        lists: Iterable[tuple[Any, int, int]] = zip(self.together, edges[0].tolist(), edges[-1].tolist())
        return GoneRows(Gone._make(each[low:high] for each, low, high in lists), edges - edges[0])


LedgerUpdate = SourceRow | Gone | Ledger
"""What handing on one row adds to the ledger. Usually that is the one source row which it was made from."""


class CountedUpdates:
    """The ledger updates of a block in a plan that has counters, with what each row adds to those."""

    def __init__(self, updates: Sequence[LedgerUpdate], amounts: Sequence[Amounts]) -> None:
        self.updates, self.amounts = updates, amounts

    def __getitem__(self, part: slice) -> "CountedUpdates":
        return CountedUpdates(self.updates[part], self.amounts[part])


def enter(ledger: Ledger, updates: Sequence[LedgerUpdate]) -> None:
    if isinstance(updates, GoneRows):
        _enter_gone(ledger, updates.together)
    elif isinstance(updates, MixedOrigins):
        for part in updates.parts:
            enter(ledger, cast(Sequence[LedgerUpdate], part))
    elif isinstance(updates, OriginsInPlace) and isinstance(rows := updates.rows, range) and rows.step == 1:
        _enter_done(ledger, {updates.place: (1 << len(rows)) - 1 << rows.start} if rows else {})
    else:
        gone = Gone([], [], [])
        for update in updates:
            if type(update) is tuple:
                gone.done.append(cast(SourceRow, update))
            elif isinstance(update, Gone):
                gone.done.extend(update.done)
                gone.begun.extend(update.begun)
                gone.parts.extend(update.parts)
            else:
                merge(ledger, cast(Ledger, update))
        _enter_gone(ledger, gone)


def _enter_gone(ledger: Ledger, gone: Gone) -> None:
    bits: dict[Place, int] = defaultdict(int)
    for place, row in gone.done:
        bits[place] |= 1 << row
    _enter_done(ledger, bits)
    for place, row in gone.begun:
        if not bits.get(place, 0) >> row & 1:
            merge(ledger, {place.slice_id: LedgerEntry(begun=Bits(place.first + row, 1))})
    for (place, row), size, start, stop in gone.parts:
        if not bits.get(place, 0) >> row & 1:
            tokens = {place.first + row: UsedTokens(size, ((start, stop),))}
            merge(ledger, {place.slice_id: LedgerEntry(NO_BITS, NO_BITS, place.reach, place.row_bytes, tokens)})


def _enter_done(ledger: Ledger, bits: Mapping[Place, int]) -> None:
    for place, value in bits.items():
        entry = LedgerEntry(Bits(place.first, value), NO_BITS, place.reach, place.row_bytes)
        ledger[place.slice_id] = ledger[place.slice_id].union(entry) if place.slice_id in ledger else entry


def merge(ledger: Ledger, other: Ledger) -> None:
    for slice_id, entry in other.items():
        ledger[slice_id] = ledger[slice_id].union(entry) if slice_id in ledger else entry


class LedgerWriter:
    """Turns the origins of the rows that leave a lane into ledger updates.

    Each lane has one. A stage tells it about rows that will never leave the lane, such as those that a filter drops.
    A row with several outputs is done when the last of them has gone, in whichever order they go.
    """

    def __init__(self, *, recovering: bool = False, for_all_lanes: bool = False) -> None:
        self.recovering = recovering
        """Whether the lane was opened without a ledger, and gets it from the blocks that are built again."""
        self.for_all_lanes = for_all_lanes
        """Whether to count the rows of other lanes too, where all lanes read the same ones."""
        self.pending: Ledger = {}
        """It goes out with the next row's update."""
        self.skipped: Counters = {}
        """The counts of the rows that `skip` was told of."""
        self.counted_before = 0
        """How many of the next rows that `skip` is told of had been handed on already."""

    def updates(self, origins: Sequence[Origin]) -> Sequence[LedgerUpdate]:
        """For the rows that have reached the top of the lane."""
        updates: Sequence[Any] = origins
        if not _are_plain(origins):
            updates = GoneRows.of(origins)
        if self.pending and updates:
            enter(self.pending, updates[:1])
            updates, self.pending = [self.pending, *updates[1:]], {}
        return updates

    def counted_updates(self, origins: Sequence[Origin]) -> CountedUpdates:
        if isinstance(origins, CountedOrigins) and _are_plain(origins.inner):
            return CountedUpdates(self.updates(origins.inner), origins.marks)
        origins = list(origins)
        return CountedUpdates(self.updates(list(map(uncounted, origins))), list(map(amounts_of, origins)))

    def skip(self, origins: Sequence[Origin]) -> None:
        """These rows are passed over at the top of the lane."""
        self.passed(origins)
        self.skipped = added(self.skipped, map(amounts_of, origins[self.counted_before :]))
        self.counted_before = max(0, self.counted_before - len(origins))

    def passed(self, origins: Sequence[Origin]) -> None:
        """These rows count as handed on."""
        _enter_gone(self.pending, _gone(origins))

    def rebuilt(self, origins: Sequence[Origin]) -> None:
        """These rows were handed on before the state was saved."""
        if self.recovering:
            self.passed(origins)
        elif not _are_plain(origins):
            _gone(origins)

    def dropped(self, origins: Iterable[Origin]) -> None:
        """These rows will never be handed on, so no other output of the same source rows has to wait for them."""
        for origin in origins:
            if isinstance(origin, list):
                self.dropped(origin)
            elif isinstance(origin, Counted) or (isinstance(origin, Numbered) and origin.counts_inner):
                self.dropped([origin.inner])
            elif isinstance(origin, Part):
                whole = origin.whole
                whole.left -= origin.size
                if not whole.left:
                    (self.passed if whole.is_begun else self.dropped)([whole.origin])

    def divide(self, origins: Sequence[Origin], outputs: int) -> list[Origin]:
        """The origins of `outputs` rows, each of which may be made from all of these."""
        if not outputs:
            self.dropped(origins)
        return [Part(Divided(list(origins), outputs))] * outputs


def _are_plain(origins: Sequence[Origin]) -> bool:
    if isinstance(origins, MixedOrigins):
        return all(map(_are_plain, origins.parts))
    return isinstance(origins, OriginsInPlace) or set(map(type, origins)) <= {tuple}


def _gone(origins: Iterable[Origin]) -> Gone:
    """Count these outputs as gone."""
    _note_gone(list(origins), gone := Gone([], [], []))
    return gone


def _note_gone(todo: list[Any], gone: Gone) -> None:
    done, begun, parts = gone
    while todo:  # every packed row comes through here, and `type` takes half the time of `isinstance`
        kind = type(origin := todo.pop())
        if kind is Counted:
            todo.append(origin[0])
        elif kind is Part:
            whole, size, start = origin
            whole.left -= size
            if not whole.left:
                todo.append(whole.origin)
            else:
                row: Any = uncounted(whole.origin)
                is_plain = type(row) is tuple
                if not whole.is_begun:
                    begun += [row] if is_plain else recorded_rows([row])
                if whole.is_document and (is_plain or is_one_row(row)):
                    parts.append((row if is_plain else recorded_row(row), whole.size, start, start + size))
            whole.is_begun = True
        elif kind is list:
            todo += origin
        elif kind is Numbered:
            todo += [origin.row, origin.inner] if origin.counts_inner else [origin.row]
        else:
            done.append(origin)


def recorded_rows(origins: Iterable[Origin]) -> list[SourceRow]:
    """All the rows that the ledger has for these."""
    rows: list[SourceRow] = []
    todo, wholes = list(origins), set()
    while todo:
        origin = todo.pop()
        if type(origin) is tuple:
            rows.append(cast(SourceRow, origin))
        elif isinstance(origin, list):
            todo += origin
        elif isinstance(origin, Counted):
            todo.append(origin.inner)
        elif isinstance(origin, Numbered):
            todo += [origin.row, origin.inner] if origin.counts_inner else [origin.row]
        elif isinstance(origin, Part) and origin.whole not in wholes:
            wholes.add(origin.whole)
            todo.append(origin.whole.origin)
    return rows
