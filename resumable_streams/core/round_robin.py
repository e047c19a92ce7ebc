"""One row from each live part in turn: the order of lanes, and of the open files under a shuffle."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from .block import Cursor, Row
from .origins import Origin
from .randomness import Indices

ENDLESS = 1 << 48


class RoundRobin:
    """`turn` is the lowest number whose turn it may be. `given` counts each part's rows."""

    def __init__(self, cursors: Mapping[int, Cursor], turn: int) -> None:
        self.cursors, self.turn = cursors, turn
        self.given = dict.fromkeys(cursors, 0)
        self.live = sorted(cursors)

    def look(self) -> list[Row]:
        """As many whole rounds as are at hand; none at the end."""
        ready = {number: count for number in self.live if (count := self.cursors[number].ready())}
        self.live = sorted(ready, key=lambda number: (number < self.turn, number))
        rounds = min(ready.values(), default=0)
        rows: list[Row] = _in_turn([self.cursors[number].look(rounds) for number in self.live])
        return rows

    def look_at_origins(self, count: int) -> Sequence[Origin]:
        """Those of the first `count` rows that `look` gave."""
        rounds = -(-count // len(self.live))
        origins: Sequence[Origin] = _in_turn([self.cursors[number].look_at_origins(rounds) for number in self.live])
        return origins[:count]

    def advance(self, count: int) -> None:
        """Pass `count` of the rows that `look` gave and that are not passed yet."""
        if count:
            rounds, extra = divmod(count, len(self.live))
            for place, number in enumerate(self.live):
                self.cursors[number].advance(rounds + (place < extra))
                self.given[number] += rounds + (place < extra)
            self.turn = self.live[extra - 1] + 1
            self.live = self.live[extra:] + self.live[:extra]


def _in_turn(parts: list[Any]) -> Any:
    return parts[0] if len(parts) == 1 else list(chain.from_iterable(zip(*parts)))


def shares_of(count: int, sizes: Indices, turn: int) -> tuple[Indices, int]:
    """How many of the next `count` rows each part gives, if they hold `sizes` rows, and the turn after them."""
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
