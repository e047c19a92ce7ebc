"""The order of a shuffle by slices. It is computed and not listed, so it is as small for 18 million slices as for 10.

A source's bytes are laid end to end and cut into `count` equal *cells*. *Turn* n is the n-th cell of the order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

import msgspec

from ..randomness import below, key_of, spread

_STRIDES = range(3, 64, 2)


class Order(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """Which cell each turn has. Any run of turns is spread evenly over the cells:

    >>> order = Order(key=1, count=8, size=800, layout="")
    >>> sorted(order.cell(turn) // 2 for turn in range(4))
    [0, 1, 2, 3]
    """

    key: int | None
    """Without one, the cells come in their own order."""
    count: int
    layout: str
    """The bytes that the cells divide: see `sources/files/layout.py`."""
    size: int
    """How many of those bytes are still in the source."""
    grain: int = 0
    """As in `Extent.outer`."""
    lap: tuple[int, int] | None = None
    """For a later lap: a key, and the number of lanes. Each hand has the cells of the first lap, in another order."""

    def cell(self, turn: int) -> int:
        if self.lap:
            key, lanes = self.lap
            (number, place), rounds = divmod(turn, lanes), self.count // lanes
            other = (number * _stride(key, rounds) + key) % rounds
            turn = other * lanes + (place - self.rotation(number, lanes) + self.rotation(other, lanes)) % lanes
        return turn if self.key is None else spread(self.key, turn, self.count)

    def rotation(self, round_: int, lanes: int) -> int:
        """Each round of turns is dealt from a random lane on. A fixed stride would give a lane one part of the data."""
        return below(self.key or 0, round_, lanes)

    def but(self, **changes: object) -> "Order":
        return msgspec.structs.replace(self, **changes)


@lru_cache(maxsize=1024)
def _stride(key: int, rounds: int) -> int:
    """A small odd one keeps runs of rounds evenly spread."""
    strides = [stride for stride in _STRIDES if math.gcd(stride, rounds) == 1] or [1]
    return strides[key_of(key) % len(strides)]


class Hand(msgspec.Struct, frozen=True, omit_defaults=True, kw_only=True):
    """The turns of one lane: those that are `listed`, and then one of each round of `lanes` turns from `first` on.

    >>> hands = [Hand(order=Order(key=1, count=6, size=600, layout=""), lanes=2, number=n) for n in (0, 1)]
    >>> sorted(hand.turn(index) for hand in hands for index in range(hand.length))
    [0, 1, 2, 3, 4, 5]
    """

    order: Order
    listed: tuple[int, ...] = ()
    first: int = 0
    """The turns from here on are a whole number of rounds."""
    lanes: int = 1
    number: int = 0
    """Which of the `lanes` hands it is."""
    round: int = 0
    """The first that it has still to read."""

    @property
    def length(self) -> int:
        return len(self.listed) + (self.order.count - self.first) // self.lanes - self.round

    @property
    def size(self) -> int:
        """About how many bytes it has."""
        return self.length * self.order.size // self.order.count

    def turn(self, index: int) -> int:
        if index < len(self.listed):
            return self.listed[index]
        round_ = self.round + index - len(self.listed)
        return self.first + round_ * self.lanes + (self.number + self.order.rotation(round_, self.lanes)) % self.lanes

    def rest(self, start: int, earlier: Iterable[int] = ()) -> "Hand":
        """Its turns from the index `start` on, after those at the indices `earlier`."""
        listed = (*map(self.turn, earlier), *self.listed[start:])
        return self.but(listed=listed, round=self.round + max(0, start - len(self.listed)))

    def but(self, **changes: object) -> "Hand":
        return msgspec.structs.replace(self, **changes)


class Turns:
    """The turns of a lane's hands as one sequence, in which each hand is spread evenly.

    A lane has several hands once files have been added, since those get an order of their own.
    """

    def __init__(self, hands: Sequence[Hand]) -> None:
        self.hands, self._lengths = hands, [hand.length for hand in hands]
        self.length = sum(self._lengths)

    def at(self, position: int) -> tuple[int, int]:
        """Which hand has this position, and its index there."""
        total = self.length
        for number, length in enumerate(self._lengths):
            before = position * length // total
            if (position + 1) * length // total > before:
                return number, before
            position, total = position - before, total - length
        raise IndexError(position)

    def rest(self, start: int, earlier: Iterable[int]) -> list[Hand]:
        """The hands with only the positions from `start` on, and the positions `earlier`."""
        indices: dict[int, list[int]] = defaultdict(list)
        for number, index in map(self.at, earlier):
            indices[number].append(index)
        hands, total, start = [], self.length, min(start, self.length)
        for number, (hand, length) in enumerate(zip(self.hands, self._lengths)):
            before = start * length // total if length else 0
            hands.append(hand.rest(before, indices[number]))
            start, total = start - before, total - length
        return [hand for hand in hands if hand.length]


class Redealt(NamedTuple):
    hands: list[Hand]
    """One for each new lane, all of one length."""
    spare: list[int]
    """The turns that are left over, which are fewer than the lanes."""


def redealt(hands: Iterable[Hand], lanes: int) -> Iterator[Redealt]:
    """For each order, what all lanes of a job have left of it, dealt to `lanes` lanes."""
    groups: dict[tuple[Order, int, int], list[Hand]] = defaultdict(list)
    for hand in hands:
        groups[hand.order, hand.first, hand.lanes].append(hand)
    for (order, first, old_lanes), group in groups.items():
        has_all_hands = len(group) == old_lanes  # a lane that has read all of its own has none
        reached = max(hand.round for hand in group) if has_all_hands else (order.count - first) // old_lanes
        listed = [hand.turn(index) for hand in group for index in range(len(hand.listed) + reached - hand.round)]
        first += reached * old_lanes
        odd = (order.count - first) % lanes
        listed = sorted([*listed, *range(first, first + odd)])
        spare = len(listed) % lanes
        rounds = [(start, order.rotation(start, lanes)) for start in range(spare, len(listed), lanes)]
        new = []
        for number in range(lanes):
            own = tuple(listed[start + (number + rotation) % lanes] for start, rotation in rounds)
            new.append(Hand(order=order, listed=own, first=first + odd, lanes=lanes, number=number))
        yield Redealt(new, listed[:spare])
