"""A slice: the rows of one file, or of another sequence of rows, that a lane has still to read."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from ..randomness import GOLDEN, Indices
from .bits import Bits, Mask
from .route import Route
from .tokens import UsedTokens


class Share(NamedTuple):
    """Some of the rows of a file that several lanes read: those whose place lies from `lo` up to `hi`.

    Places run from 0 to `scale`, in `turns` equal ranges that the rows take in turn. Within a range, steps of the
    golden ratio spread the rows evenly. So `Share(10, 20, 30, 3)` has the rows 1, 4, 7 and so on, and either half of it
    has half of those.
    """

    lo: int
    hi: int
    scale: int
    turns: int = 1

    def has(self, rows: Indices) -> Mask:
        return self._is_before(self.hi, rows) & ~self._is_before(self.lo, rows)

    def _is_before(self, place: int, rows: Indices) -> Mask:
        turn = ((place + 1) * self.turns - 1) // self.scale
        start, stop = (self.scale * edge // self.turns for edge in (turn, turn + 1))
        golden = np.uint64(-(-(place - start << 64) // max(1, stop - start)))
        turns = rows % self.turns
        result: Mask = (turns < turn) | ((turns == turn) & (rows.astype(np.uint64) * np.uint64(GOLDEN) < golden))
        return result


class Step(NamedTuple):
    """Map-style data: sends row `n` to `start + stride * n`, after permuting the `size` rows if there is a `key`."""

    start: int
    stride: int
    key: int | None
    size: int


class Slice(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Some rows of one file. They are numbered from 0 at `lo`, bad records included. States hold these field names.

    This is the second half of a file of 1,000 bytes, which has been read as far as byte 600:

    >>> Slice(file=3, lo=500, hi=1000, at=600, row=2, place={"offset": 600}).size
    400
    """

    file: int = 0
    """The file's number in its source's list."""
    lo: int = 0
    hi: int
    """The range of bytes, as in `Extent`. Map-style data counts rows instead."""
    outer: tuple[int, int, int] | None = None
    """As in `Extent`."""
    share: Share | None = None

    place: Any = None
    """The anchor at which reading goes on, if the slice is begun."""
    row: int = 0
    """The number of the row at `place`."""
    at: int = 0
    """About the byte of `place`."""
    done: str = ""
    """As `Bits`, the rows after `place` that the model has had."""
    tokens: tuple[tuple[int, UsedTokens], ...] = ()
    """The rows of which it has had some tokens, each with those."""
    reach: int = 0
    """No row that the model has had starts at this byte or later."""
    row_bytes: float = 0.0
    """About the size of one of those rows, for progress."""

    rules: int | None = None
    """The reading rules by which the rows were numbered, if they are not the source's."""
    keys: tuple[int | None, ...] = ()
    """For rows that a user's code makes: what seeds its random numbers."""
    order: tuple[Step, ...] = ()
    """Map-style data: the steps from a row's number to its index."""

    @property
    def is_begun(self) -> bool:
        return self.place is not None or self.has_used_rows

    @property
    def has_used_rows(self) -> bool:
        """Whether it records some rows by their numbers, which must then stay."""
        return bool(self.done or self.tokens)

    @property
    def is_untouched(self) -> bool:
        """Whether it is all the rows in its range of a file."""
        return not (self.is_begun or self.share or self.outer or self.order)

    @property
    def start(self) -> int:
        return max(self.lo, self.at)

    @property
    def size(self) -> int:
        """About how many bytes of unread rows it has."""
        size = self.hi - self.start
        if self.share:
            size = size * (self.share.hi - self.share.lo) // self.share.scale
        return max(size, self.hi > self.lo)

    def but(self, **changes: object) -> "Slice":
        return msgspec.structs.replace(self, **changes)


class SliceId(NamedTuple):
    """How a lane's ledger knows a slice. `SliceId(route, 0, 2)` is the third slice of the lane's first span."""

    route: Route
    span: int
    number: int


class Unread:
    """Tells which rows of a slice are to be handed on.

    >>> Unread(Slice(hi=100, done=Bits.of([0, 2]).text())).among(0, 5)
    [1, 3, 4]
    """

    def __init__(self, slice_: Slice) -> None:
        self._share, self._done = slice_.share, Bits.parse(slice_.done)

    def has_all_from(self, row: int) -> bool:
        return self._share is None and row >= self._done.stop

    def among(self, first: int, count: int) -> Sequence[int]:
        """Of the `count` rows from `first` on, counted from 0."""
        if self.has_all_from(first):
            return range(count)
        mask = ~self._done.mask(first, count)
        if self._share:
            mask &= self._share.has(np.arange(first, first + count))
        chosen: list[int] = np.flatnonzero(mask).tolist()
        return chosen
