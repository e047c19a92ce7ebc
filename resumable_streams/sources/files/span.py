"""A span: the slices that a lane reads one after another. It has several spans open at a time."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import NamedTuple

from ...ledger.slices import Slice
from ...ledger.turns import Turns
from .corpus import Corpus

_PARTS = 1 << 20  # numbers for the slices of one cell, which can reach over many small files


class Span(NamedTuple):
    """Its `listed` slices come first. Then it has the cells at every `step`-th position of the lane's turns."""

    number: int
    listed: Sequence[Slice]
    corpus: Corpus
    epoch: int
    """For the `set_epoch` of a user's iterable."""
    turns: Turns = Turns([])
    step: int = 1

    def slices_from(self, first: int, stop: int | None = None) -> Iterator[tuple[int, Slice]]:
        """Those with a number from `first` on, and before the position `stop` of the turns. Numbers have gaps."""
        for number in range(first, len(self.listed)):
            yield number, self.listed[number]
        stop = self.turns.length if stop is None else min(stop, self.turns.length)
        for cell in count(self._cell_of(first)):
            if (position := self.number + cell * self.step) >= stop:
                return
            hand, index = self.turns.at(position)
            slices = self.corpus.slices_at(self.turns.hands[hand].order, self.turns.hands[hand].turn(index))
            numbered = enumerate(slices, len(self.listed) + cell * _PARTS)
            yield from (each for each in numbered if each[0] >= first)

    def position_after(self, number: int) -> int:
        """In the turns: that of the span's first cell which has no slice up to this number."""
        return self.number + self.step * (self._cell_of(number) + (number >= len(self.listed)))

    def _cell_of(self, number: int) -> int:
        return max(0, number - len(self.listed)) // _PARTS
