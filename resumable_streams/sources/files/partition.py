"""Dividing files among lanes: they are laid end to end, and cut into shares of equal bytes."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, pairwise

from ...ledger.slices import Share, Slice
from ...randomness import key_of

_EVEN_GRAIN = 8  # an even partition moves a cut by at most an eighth of a share
Numbered = tuple[int, Slice]  # all or part of the slice with this number


class Partition:
    """Cuts `slices` into `count` disjoint shares.

    A shard that does not split goes whole to one share. In an `even` partition a large one is shared instead: each
    share that it reaches into reads all of it and keeps its part of the rows (`Share`). With
    `share_few`, that also happens when there are fewer such shards than shares.

    A slice of 0 bytes is a damaged file that one share must report. It follows the end of the slice before it, and
    has no effect on how the others are cut.
    """

    def __init__(
        self,
        slices: Sequence[Slice],
        count: int,
        splits: Callable[[Slice], bool],
        name_of: Callable[[Slice], str],
        even: bool = False,
        share_few: bool = False,
    ) -> None:
        self._count, self._splits, self._name_of, self._even = count, splits, name_of, even
        self._slices: list[Slice] = []
        self._empty_after: dict[int, list[Slice]] = {}  # by the number of the slice before them, or -1
        for slice_ in slices:
            if slice_.lo < slice_.hi:
                self._slices.append(slice_)
            else:
                self._empty_after.setdefault(len(self._slices) - 1, []).append(slice_)
        self._starts = [0, *accumulate(slice_.hi - slice_.lo for slice_ in self._slices)]
        self.grain = self._starts[-1] // count // (_EVEN_GRAIN if even else 1)
        self._whole: list[list[Numbered]] | None = None
        if self._slices and not even and not any(splits(slice_) for slice_ in self._slices):
            few = share_few and len(self._slices) < count
            self._whole = self._shared_by_row() if few else self._lightest_first()

    def share(self, index: int) -> list[Slice]:
        leading = self._empty_after.get(-1, [])
        if not self._slices:
            return leading if index == 0 else []
        share = []
        parts = self._span(index) if self._whole is None else self._whole[index]
        for number, slice_ in parts:
            if number == 0 and slice_.lo == self._slices[0].lo:
                share += leading
            share.append(slice_)
            if slice_.hi == self._slices[number].hi:
                share += self._empty_after.get(number, [])
        return share

    def _span(self, index: int) -> Iterator[Numbered]:
        low, high = (self._starts[-1] * edge // self._count for edge in (index, index + 1))
        for number in range(bisect_right(self._starts, low) - 1, len(self._slices)):
            slice_, start, stop = self._slices[number], self._starts[number], self._starts[number + 1]
            if start >= high or low == high:
                break
            if self._splits(slice_) or (self._even and stop - start > self.grain):
                yield number, slice_.but(lo=slice_.lo + max(0, low - start), hi=slice_.hi - max(0, stop - high))
            elif low <= (start + stop - 1) // 2 < high:
                yield number, slice_

    def _shared_by_row(self) -> list[list[Numbered]]:
        """Each share gets some rows of one slice. Larger slices are shared by more."""
        sizes = [slice_.hi - slice_.lo for slice_ in self._slices]
        readers, loads = [1] * len(sizes), [(-float(size), number) for number, size in enumerate(sizes)]
        heapq.heapify(loads)
        for _ in range(self._count - len(sizes)):
            number = loads[0][1]
            readers[number] += 1
            heapq.heapreplace(loads, (-sizes[number] / readers[number], number))
        shares: list[list[Numbered]] = []
        for number, slice_ in enumerate(self._slices):
            parts = min(readers[number], sizes[number])  # a part of 0 bytes would be taken for a damaged file
            edges = [sizes[number] * part // parts for part in range(parts + 1)]
            for lo, hi in pairwise(edges):
                shares.append([(number, slice_.but(lo=lo, hi=hi, share=Share(lo, hi, sizes[number], parts)))])
        return shares + [[] for _ in range(self._count - len(shares))]

    def _lightest_first(self) -> list[list[Numbered]]:
        shares: list[list[Numbered]] = [[] for _ in range(self._count)]
        # Many sources of one file each would otherwise all fall to the first lane.
        first = key_of(self._name_of(self._slices[0])) if len(self._slices) < self._count else 0
        loads = [(0, index) for index in range(self._count)]
        for number, slice_ in enumerate(self._slices):
            load, index = loads[0]
            shares[(first + index) % self._count].append((number, slice_))
            heapq.heapreplace(loads, (load + slice_.hi - slice_.lo, index))
        return shares
