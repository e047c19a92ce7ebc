"""A lane's counters of the rows and tokens that it has handed on: by source of a mix, and for `pack`.

Stages do not count. They mark a row's origin as `Counted`, and the top of the lane adds up the marks. So a row that is
read ahead, dropped by a later filter or built again on a resume is not counted.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, cast, overload
from weakref import WeakKeyDictionary

import numpy as np

from ..randomness import Indices
from .origins import Counted, Divided, Numbered, Origin, Part

Counters = Mapping[str, tuple[float, float]]
"""Rows and tokens by counter. A document of which half is in a packed row counts as half a row."""
Amounts = Sequence[tuple[str, float, float]]
"""What one row adds: counters, each with rows and tokens."""

SOURCE = "source "  # and the name of a source of the outermost mix
INNER_SOURCE = "inner source "  # and the name of a source of a mix within a mix
TOKENIZED, PACKED, PADDED, CUT, DROPPED = "tokenized", "packed", "padded", "cut", "dropped"
UNCOLLATED = "uncollated"  # bad rows that a loader has left out of its batches
EXCLUDED = "excluded"  # source rows that `stream.exclude` has left out
NONE = (0.0, 0.0)

# A batch of 1,000 rows can have as many outputs, and each of those would add it up again.
_of_divided: WeakKeyDictionary[Divided, Counters] = WeakKeyDictionary()


def beside_excluded(origin: Origin, left_out: list[Origin], count: int) -> Origin:
    """When this row is handed on, those that were left out beside it are done, and `count` as excluded."""
    return Counted(Numbered(left_out, origin, counts_inner=True), EXCLUDED, 0, count) if left_out else origin


def amounts_of(origin: Origin) -> Amounts:
    amounts: list[tuple[str, float, float]] = []
    _collect(origin, 1, 1, amounts)
    return amounts


def _collect(origin: Any, size: int, of: int, amounts: list[tuple[str, float, float]]) -> None:
    """The amounts of `origin`, times `size / of`."""
    while (kind := type(origin)) is not tuple:
        if kind is Counted:
            origin, name, tokens, rows = origin
            amounts.append((name, rows, tokens) if size == of else (name, rows * size / of, tokens * size / of))
        elif kind is list:
            for each in origin:
                _collect(each, size, of, amounts)
            return
        elif kind is Numbered:
            origin = origin.inner
        else:
            whole = origin.whole
            origin, size, of = whole.origin, size * origin.size, of * whole.size
            if type(origin) is list:
                if whole not in _of_divided:
                    _of_divided[whole] = added({}, [amounts_of(origin)])
                for name, (rows, tokens) in _of_divided[whole].items():
                    amounts.append((name, rows * size / of, tokens * size / of))
                return


def mix_names(origin: Origin) -> tuple[str, ...]:
    """The row's source in each mix that it has come through, from the outermost. For several rows, the first's."""
    names: tuple[str, ...] = ()
    while type(origin) is not tuple:
        if isinstance(origin, Counted) and origin.counter.startswith((SOURCE, INNER_SOURCE)):
            names += (origin.counter.partition(SOURCE)[2],)
        if isinstance(origin, (Counted, Numbered)):
            origin = origin.inner
        elif isinstance(origin, Part):
            origin = origin.whole.origin
        else:
            origin = cast(list[Origin], origin)[0]
    return names


class Marks(Sequence[Amounts]):
    """What each row of a block of a mix adds to its source's counter, as arrays."""

    def __init__(self, counters: Sequence[str], sources: Indices, tokens: Indices) -> None:
        """`sources` has each row's place in `counters`."""
        self.counters, self.sources, self.tokens = counters, sources, tokens

    def __len__(self) -> int:
        return len(self.sources)

    @overload
    def __getitem__(self, index: int) -> Amounts: ...
    @overload
    def __getitem__(self, index: slice) -> "Marks": ...
    def __getitem__(self, index: int | slice) -> "Amounts | Marks":
        if isinstance(index, slice):
            return Marks(self.counters, self.sources[index], self.tokens[index])
        return [(self.counters[self.sources[index]], 1, int(self.tokens[index]))]

    def together(self) -> Amounts:
        rows, tokens = (np.bincount(self.sources, weights).tolist() for weights in (None, self.tokens))
        return [amount for amount in zip(self.counters, rows, tokens) if amount[1]]


class CountedOrigins(Sequence[Counted]):
    """If no stage lies above the mix, nothing looks at single marks. So they are made on demand."""

    def __init__(self, inner: Sequence[Origin], marks: Marks) -> None:
        self.inner, self.marks = inner, marks

    def __len__(self) -> int:
        return len(self.inner)

    def __iter__(self) -> Iterator[Counted]:
        counters = map(self.marks.counters.__getitem__, self.marks.sources.tolist())
        return map(Counted, self.inner, counters, self.marks.tokens.tolist())

    @overload
    def __getitem__(self, index: int) -> Counted: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Counted]: ...
    def __getitem__(self, index: int | slice) -> Counted | Sequence[Counted]:
        if isinstance(index, slice):
            return CountedOrigins(self.inner[index], self.marks[index])
        ((counter, _, tokens),) = self.marks[index]
        return Counted(self.inner[index], counter, int(tokens))


def added(counters: Counters, of_rows: Iterable[Amounts]) -> Counters:
    sums = dict(counters)
    if isinstance(of_rows, Marks):
        of_rows = [of_rows.together()]
    for amounts in of_rows:
        for name, rows, tokens in amounts:
            before = sums.get(name, NONE)
            sums[name] = (before[0] + rows, before[1] + tokens)
    return sums


def total(several: Iterable[Counters], scale: float = 1.0) -> Counters:
    return added(
        {}, ([(name, rows * scale, tokens * scale) for name, (rows, tokens) in each.items()] for each in several)
    )
