"""Where rows come from. Origins travel beside a block's rows, so no function of the user's ever sees them."""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cached_property
from itertools import repeat
from typing import NamedTuple, TypedDict, TypeVar, cast, overload
from weakref import WeakKeyDictionary

import numpy as np

from ..errors import BadDataError, ResumableError, bad_data
from ..formats.base import Reader, Row
from ..formats.skips import SkipCounter
from ..randomness import Indices
from .slices import SliceId

T = TypeVar("T")
_FEW_ROWS = 64


class Place:
    """Consecutive rows that a source gave as one block. Map-style data has no file and no reader."""

    __slots__ = ("_offsets", "excluded", "file", "first", "reach", "reader", "row_bytes", "skips", "slice_id", "times")

    def __init__(
        self,
        slice_id: SliceId,
        first: int,
        reach: int = 0,
        row_bytes: float = 0.0,
        offsets: Sequence[int] | Callable[[], Sequence[int]] = (),
        file: str = "",
        reader: Reader | None = None,
        skips: SkipCounter | None = None,
    ) -> None:
        """`first` is the first row's number in the stretch, and no row starts at the byte `reach` or later.

        `row_bytes` is the mean size of the stretch's rows so far, by which progress counts rows in bytes.
        """
        self.slice_id, self.first, self.reach, self._offsets = slice_id, first, reach, offsets
        self.row_bytes, self.file, self.reader, self.skips = row_bytes, file, reader, skips
        self.times: list[float] = []
        """Under a shuffle by slices, when each row is due: see `sources/files/by_bytes.py`."""
        self.excluded: Collection[int] = ()
        """Those of its rows that `stream.exclude` names."""

    def offsets(self) -> Sequence[int]:
        """Finding them takes time, and putting that off keeps the block's bytes in memory."""
        if callable(self._offsets):
            self._offsets = self._offsets()
        return self._offsets

    def __reduce__(self) -> tuple[object, ...]:
        # Only the ledger needs a place in another process.
        return Place, (self.slice_id, self.first, self.reach, self.row_bytes)


SourceRow = tuple[Place, int]  # the int counts from the place's first row


class Divided:
    """Rows that went into several outputs: a document in two packed rows, or the batch of a map that resizes it."""

    __slots__ = ("__weakref__", "is_begun", "is_document", "left", "origin", "size")

    def __init__(self, origin: "Origin", size: int, *, is_document: bool = False) -> None:
        self.is_document = is_document
        self.origin, self.size, self.left, self.is_begun = origin, size, size, False
        """`left` counts the outputs, or the tokens, that have not yet left the lane."""


class Part(NamedTuple):
    whole: Divided
    size: int = 1
    start: int = 0
    """In a document, its first token."""


class Numbered(NamedTuple):
    """A row that also stands for other rows of the ledger: its number in a `take`, or dropped rows before it."""

    row: SourceRow | list["Origin"]
    inner: "Origin"
    counts_inner: bool
    """Whether the ledger records `inner` too."""


class Counted(NamedTuple):
    """A row that adds to one of the lane's counters when it is handed on."""

    inner: "Origin"
    counter: str
    tokens: int
    rows: int = 1


Origin = SourceRow | Part | Numbered | Counted | list["Origin"]  # a list for a row that was made from several


def uncounted(origin: Origin) -> Origin:
    while type(origin) is Counted:
        origin = origin.inner
    return origin


class OriginsInPlace(Sequence[SourceRow]):
    """The origins of some rows of one place. Most streams never look at single ones, so they are made on demand."""

    def __init__(self, place: Place, rows: Sequence[int]) -> None:
        self.place, self.rows = place, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __iter__(self) -> Iterator[SourceRow]:
        self.place.offsets()  # these rows may be held for long, in a shuffle
        return zip(repeat(self.place), self.rows)

    def times(self) -> list[float]:
        times = self.place.times
        return times if len(self.rows) == len(times) else [times[row] for row in self.rows]

    @overload
    def __getitem__(self, index: int) -> SourceRow: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[SourceRow]: ...
    def __getitem__(self, index: int | slice) -> SourceRow | Sequence[SourceRow]:
        if isinstance(index, slice):
            return OriginsInPlace(self.place, self.rows[index])
        return self.place, self.rows[index]


def in_order(parts: Sequence[Sequence[T]], order: list[int]) -> list[T]:
    """The next item of `parts[i]` for each i of `order`."""
    return list(map(next, map(list(map(iter, parts)).__getitem__, order)))


class MixedOrigins(Sequence[Origin]):
    """The origins of a block of a mix, kept by source. The ledger does not need them in the order of the rows."""

    def __init__(self, parts: Sequence[Sequence[Origin]], order: Indices) -> None:
        """`order` has the place in `parts` of each row's source."""
        self.parts, self._order = parts, order

    def __len__(self) -> int:
        return len(self._order)

    def __iter__(self) -> Iterator[Origin]:
        return iter(in_order(self.parts, self._order.tolist()))

    @overload
    def __getitem__(self, index: int) -> Origin: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Origin]: ...
    def __getitem__(self, index: int | slice) -> Origin | Sequence[Origin]:
        if isinstance(index, int):
            return self._listed[index]
        start, stop, _ = index.indices(len(self))
        if stop - start < _FEW_ROWS:  # `pack` takes one row at a time
            return self._listed[index]
        firsts, stops = (np.bincount(self._order[:end], minlength=len(self.parts)).tolist() for end in (start, stop))
        return MixedOrigins([part[lo:hi] for part, lo, hi in zip(self.parts, firsts, stops)], self._order[index])

    @cached_property
    def _listed(self) -> list[Origin]:
        return list(self)


def source_rows(origin: Origin) -> list[SourceRow]:
    """The rows of files or map-style data that a row was made from."""
    if isinstance(origin, list):
        return [row for each in origin for row in source_rows(each)]
    if isinstance(origin, Part):
        return source_rows(origin.whole.origin)
    return source_rows(origin.inner) if isinstance(origin, (Numbered, Counted)) else [origin]


# A batch of 1,000 rows can have as many outputs, and each of those would ask about all of them.
_is_batch_excluded: WeakKeyDictionary[Divided, bool] = WeakKeyDictionary()


def is_excluded(origin: Origin) -> bool:
    """Whether any of its `source_rows` is."""
    if isinstance(origin, (Counted, Numbered)):
        return is_excluded(origin.inner)
    if isinstance(origin, list):
        return any(map(is_excluded, origin))
    if not isinstance(origin, Part):
        return origin[1] in origin[0].excluded
    if origin.whole.is_document:
        return is_excluded(origin.whole.origin)
    if origin.whole not in _is_batch_excluded:
        _is_batch_excluded[origin.whole] = is_excluded(origin.whole.origin)
    return _is_batch_excluded[origin.whole]


def recorded_row(origin: Origin) -> SourceRow:
    """The row that the ledger has for it, or the first of several."""
    if isinstance(origin, list):
        return recorded_row(origin[0])
    if isinstance(origin, Part):
        return recorded_row(origin.whole.origin)
    if isinstance(origin, Numbered):
        return recorded_row(origin.inner if origin.counts_inner else origin.row)
    return recorded_row(origin.inner) if isinstance(origin, Counted) else origin


def is_one_row(origin: Origin) -> bool:
    """Whether it is all that has become of one source row."""
    if isinstance(origin, (Counted, Numbered)):
        return is_one_row(origin.inner)
    return not isinstance(origin, (list, Part))


def end_of(origin: Origin) -> int:
    """A number that changes if a row ends in another source row, or at another token of it."""
    origin = uncounted(origin)
    if type(origin) is tuple:
        place, row = cast(SourceRow, origin)
        return place.first + row
    if isinstance(origin, list):
        return end_of(origin[-1])
    if isinstance(origin, Part):
        return end_of(origin.whole.origin) + (origin.size << 20)
    return end_of(cast(Numbered, origin).inner)


class _FileAndOffset(TypedDict):
    file: str
    offset: int


class ShownOrigin(_FileAndOffset, total=False):
    """An `Address` as users hold it."""

    batch: int


RowOrigin = ShownOrigin | list[ShownOrigin]
"""What `origin_column` holds. It is a list for a row that was made from several."""


class Address(NamedTuple):
    """Where a source row is stored. Unlike a `SourceRow`, it means the same in any lane and process.

    >>> Address("a.jsonl", 120).shown()
    {'file': 'a.jsonl', 'offset': 120}
    """

    file: str
    """Empty for map-style data."""
    offset: int
    batch: int | None = None
    """Arrow files number their rows within each batch."""

    @classmethod
    def of(cls, row: SourceRow) -> "Address":
        place, offset = row[0], row[0].offsets()[row[1]]
        return cls(place.file, **place.reader.origin(offset)) if place.reader else cls(place.file, offset)

    def shown(self) -> ShownOrigin:
        if self.batch is None:
            return {"file": self.file, "offset": self.offset}
        return {"file": self.file, "batch": self.batch, "offset": self.offset}

    def __str__(self) -> str:
        return str(self.shown())


def error_at(origin: Origin, problem: str, column: str | None) -> BadDataError:
    (place, row), *others = source_rows(origin)
    offset = place.offsets()[row]
    where = place.reader.place(offset) if place.reader else f"index {offset:,}"
    if others:
        where += f" or one of the {len(others):,} rows mapped with it"
    return bad_data(place.file or "Map-style data", offset, problem, column=column, place=where)


def with_origin_column(rows: list[Row], origins: Sequence[Origin], column: str) -> list[Row]:
    for row in rows:
        if not isinstance(row, dict):
            raise ResumableError(f"origin_column needs rows that are dicts, and these are {type(row).__name__}.")
        if column in row:
            raise ResumableError(f"The rows already have a column {column!r}. Choose another origin_column.")
    return [{**row, column: _shown(origin)} for row, origin in zip(rows, origins)]


def _shown(origin: Origin) -> RowOrigin:
    if isinstance(origin, (Numbered, Counted)):
        return _shown(origin.inner)
    if isinstance(origin, (list, Part)):
        return [Address.of(row).shown() for row in source_rows(origin)]
    return Address.of(origin).shown()
