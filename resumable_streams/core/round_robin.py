"""One row from each live part in turn: the order of lanes, and of the open files under a shuffle."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import TypeVar

import numpy as np

from ..ledger.origins import Origin
from ..randomness import Indices
from .block import Row
from .cursor import Cursor

T = TypeVar("T")
ENDLESS = 1 << 48


class RoundRobin:
    """Takes a row from each numbered cursor in turn. The next comes from the first live one at or after `turn`."""

    def __init__(self, cursors: Mapping[int, Cursor], turn: int) -> None:
        self.cursors, self.turn = cursors, turn
        self.live = sorted(cursors)

    def look(self) -> Sequence[Row]:
        """As many whole rounds as are at hand; none at the end."""
        ready = {number: count for number in self.live if (count := self.cursors[number].ready())}
        self.live = sorted(ready, key=lambda number: (number < self.turn, number))
        rounds = min(ready.values(), default=0)
        return _in_turn([self.cursors[number].look(rounds) for number in self.live])

    def look_at_origins(self, count: int) -> Sequence[Origin]:
        """Those of the first `count` rows that `look` gave."""
        rounds = -(-count // len(self.live))
        return _in_turn([self.cursors[number].look_at_origins(rounds) for number in self.live])[:count]

    def advance(self, count: int) -> None:
        """Pass `count` of the rows that `look` gave and that are not passed yet."""
        if count:
            rounds, extra = divmod(count, len(self.live))
            for place, number in enumerate(self.live):
                self.cursors[number].advance(rounds + (place < extra))
            self.turn = self.live[extra - 1] + 1
            self.live = self.live[extra:] + self.live[:extra]


def _in_turn(parts: Sequence[Sequence[T]]) -> Sequence[T]:
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(zip(*parts)))


def shares_of(count: int, sizes: Indices, turn: int) -> tuple[Indices, int]:
    """How many of the next `count` rows each part gives, if they hold `sizes` rows, and the turn after them.

    >>> shares_of(7, np.array([1, 9, 9]), turn=0)
    (array([1, 3, 3]), 3)
    """
    count = min(count, int(np.minimum(sizes, count).sum()))
    low, high = 0, count  # the number of rounds that come before the last row's
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if np.minimum(sizes, middle).sum() < count else (low, middle - 1)
    shares = np.minimum(sizes, low)
    order = np.roll(np.arange(len(sizes)), -turn)
    last_round = order[sizes[order] > low][: count - shares.sum()]
    shares[last_round] += 1
    return shares, int(last_round[-1]) + 1 if count else turn
