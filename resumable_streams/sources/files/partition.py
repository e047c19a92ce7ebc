"""Dividing files among lanes: they are laid end to end, and cut into shares of equal bytes."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate

from ...formats.base import Extent
from ...randomness import key_of
from ...storage.settings import Shard

_EVEN_GRAIN = 8  # an even partition moves a cut by at most an eighth of a share
Numbered = tuple[int, Extent]  # all or part of the piece with this number


class Partition:
    """Cuts `pieces` into `count` disjoint shares.

    A shard that does not split goes whole to one share. In an `even` partition a large one is shared instead: each
    share that it reaches into reads all of it and keeps its part of the rows (`Share`). With
    `share_few`, that also happens when there are fewer such shards than shares.

    A piece of 0 bytes is a damaged file that one share must report. It follows the end of the piece before it, and
    has no effect on how the others are cut.
    """

    def __init__(
        self,
        pieces: Sequence[Extent],
        count: int,
        splits: Callable[[Shard], bool],
        even: bool = False,
        share_few: bool = False,
    ) -> None:
        self._count, self._splits, self._even = count, splits, even
        self._pieces: list[Extent] = []
        self._empty_after: dict[int, list[Extent]] = {}  # by the number of the piece before them, or -1
        for piece in pieces:
            if piece.lo < piece.hi:
                self._pieces.append(piece)
            else:
                self._empty_after.setdefault(len(self._pieces) - 1, []).append(piece)
        self._starts = [0, *accumulate(piece.hi - piece.lo for piece in self._pieces)]
        self.grain = self._starts[-1] // count // (_EVEN_GRAIN if even else 1)
        self._whole: list[list[Numbered]] | None = None
        if self._pieces and not even and not any(splits(piece.shard) for piece in self._pieces):
            few = share_few and len(self._pieces) < count
            self._whole = self._shared_by_row() if few else self._lightest_first()

    def share(self, index: int) -> list[Extent]:
        leading = self._empty_after.get(-1, [])
        if not self._pieces:
            return leading if index == 0 else []
        share = []
        for number, piece in self._span(index) if self._whole is None else self._whole[index]:
            if number == 0 and piece.lo == self._pieces[0].lo:
                share += leading
            share.append(piece)
            if piece.hi == self._pieces[number].hi:
                share += self._empty_after.get(number, [])
        return share

    def _span(self, index: int) -> Iterator[Numbered]:
        low, high = (self._starts[-1] * edge // self._count for edge in (index, index + 1))
        for number in range(bisect_right(self._starts, low) - 1, len(self._pieces)):
            piece, start, stop = self._pieces[number], self._starts[number], self._starts[number + 1]
            if start >= high or low == high:
                break
            if self._splits(piece.shard) or (self._even and stop - start > self.grain):
                yield number, piece._replace(lo=piece.lo + max(0, low - start), hi=piece.hi - max(0, stop - high))
            elif low <= (start + stop - 1) // 2 < high:
                yield number, piece

    def _shared_by_row(self) -> list[list[Numbered]]:
        """Each share gets some rows of one piece. Larger pieces are shared by more."""
        sizes = [piece.hi - piece.lo for piece in self._pieces]
        readers, loads = [1] * len(sizes), [(-float(size), number) for number, size in enumerate(sizes)]
        heapq.heapify(loads)
        for _ in range(self._count - len(sizes)):
            number = loads[0][1]
            readers[number] += 1
            heapq.heapreplace(loads, (-sizes[number] / readers[number], number))
        shares: list[list[Numbered]] = []
        for number, piece in enumerate(self._pieces):
            parts = min(readers[number], sizes[number])  # a part of 0 bytes would be taken for a damaged file
            edges = [sizes[number] * part // parts for part in range(parts + 1)]
            shares += [
                [(number, piece._replace(lo=edges[part], hi=edges[part + 1], turns=parts))] for part in range(parts)
            ]
        return shares + [[] for _ in range(self._count - len(shares))]

    def _lightest_first(self) -> list[list[Numbered]]:
        shares: list[list[Numbered]] = [[] for _ in range(self._count)]
        # Many sources of one file each would otherwise all fall to the first lane.
        first = key_of(basename(self._pieces[0].shard)) if len(self._pieces) < self._count else 0
        loads = [(0, index) for index in range(self._count)]
        for number, piece in enumerate(self._pieces):
            load, index = loads[0]
            shares[(first + index) % self._count].append((number, piece))
            heapq.heapreplace(loads, (load + piece.hi - piece.lo, index))
        return shares


def basename(shard: Shard) -> str:
    return shard.name.rpartition("/")[2]
