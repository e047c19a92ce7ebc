"""Dealing slices into hands of about equal bytes: a source's remainder to lanes, and a lane's part to its spans."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ..ledger.joining import cut, shared
from ..ledger.slices import Slice

_AFFORDABLE = 32 << 20  # bytes, read by all hands together


@dataclass(frozen=True)
class Dealer:
    """Each hand starts with begun slices, so that a change opens no more files than were open already."""

    splits: Callable[[Slice], bool]
    may_share: bool = False
    """Whether a slice that cannot be cut may go to several hands, which then all read its bytes."""
    slack: float = 1 / 16
    """How far a hand may be off. That saves cuts, each of which makes the state longer."""

    def deal(self, slices: list[Slice], count: int, fresh: int = 0) -> list[list[Slice]]:
        """The slices that are not begun keep their order, and `fresh` of the hands start with them."""
        begun = [each for each in slices if _leads(each)]
        pool = deque(each for each in slices if not _leads(each))
        if count == 1:
            return [[*begun, *pool]]
        target = sum(each.size for each in slices) / count
        hands = [*([] for _ in range(fresh)), *_spread(begun, count - fresh)]
        for hand in hands:
            pool += self._trim(hand, target)
        rooms = [max(0.0, target - sum(each.size for each in hand)) for hand in hands]
        scale = sum(each.size for each in pool) / (sum(rooms) or 1)
        room, empty = 0.0, sum(not hand for hand in hands)
        for hand, own in zip(hands, rooms):
            empty -= not hand
            room = self._fill(hand, pool, room + own * scale, target * self.slack, keep=empty)
        min(hands, key=lambda hand: sum(each.size for each in hand)).extend(pool)
        return hands

    def deal_to_more(self, slices: list[Slice], count: int) -> list[list[Slice]]:
        """Like `deal`, when there are more hands than there were.

        How many rows a begun slice has left is known only roughly. With a few of them in small data, that upsets the
        balance. There it costs little to give every hand an equal share of each.
        """
        begun: list[Slice] = []
        others: list[Slice] = []
        for slice_ in slices:
            head, *rest = (slice_.is_begun and self.splits(slice_) and cut(slice_, 0)) or (slice_,)
            (begun if slice_.is_begun else others).append(head)
            others += rest
        size = sum(each.hi - each.start for each in begun)
        upsets_balance = len(begun) < 2 * count and size >= self.slack * sum(each.size for each in others)
        if not upsets_balance or size * count > _AFFORDABLE:
            return self.deal(slices, count)
        hands = self.deal(others, count)
        for slice_ in begun:
            for hand, part in zip(hands, shared(slice_, [1] * count)):
                hand.insert(0, part)
        return hands

    def _split(self, slice_: Slice, size: float) -> list[Slice]:
        """Two parts, of which the first has at least about `size` bytes. Or one, if it cannot be split."""
        if self.splits(slice_) and (parts := cut(slice_, round(size))):
            return list(parts)
        return shared(slice_, [size, slice_.size - size]) if self.may_share and size > 0 else [slice_]

    def _trim(self, hand: list[Slice], target: float) -> list[Slice]:
        """Take from a hand what it has too much. All that can be cut off goes before any slice is shared."""
        removed: list[Slice] = []
        for dealer in (Dealer(self.splits), self):
            for index, slice_ in enumerate(hand):
                excess = sum(each.size for each in hand) - target
                if excess <= target * self.slack:
                    return removed
                hand[index], *rest = dealer._split(slice_, max(slice_.size - excess, slice_.size * self.slack))
                removed += rest
        return removed

    def _fill(self, hand: list[Slice], pool: deque[Slice], room: float, slack: float, keep: int) -> float:
        """Returns the room that is left over, or overdrawn. `keep` later hands are still empty."""
        while pool and (room > slack or not hand):
            parts = self._split(pool[0], max(room, slack)) if pool[0].size > max(room, slack) + slack else [pool[0]]
            if (
                len(parts) == 1
                and hand
                and (parts[0].size > 2 * room or (len(pool) <= keep and not self._divides(pool)))
            ):
                break
            pool.popleft()
            pool.extendleft(parts[1:])
            hand.append(parts[0])
            room -= parts[0].size
        return room

    def _divides(self, pool: deque[Slice]) -> bool:
        return self.may_share or self.splits(pool[-1])


def _leads(slice_: Slice) -> bool:
    """Map-style data goes on where it was without an anchor, so each of its slices may be a begun one."""
    return slice_.is_begun or bool(slice_.order)


def _spread(slices: list[Slice], count: int) -> list[list[Slice]]:
    """Equal numbers of them to each hand. The smallest comes first there, so that it is soon off the state."""
    hands: list[list[Slice]] = [[] for _ in range(count)]
    loads = [(0, 0, index) for index in range(count)]
    for slice_ in sorted(slices, key=lambda each: -each.size):
        number, load, index = loads[0]
        hands[index].insert(0, slice_)
        heapq.heapreplace(loads, (number + 1, load + slice_.size, index))
    return hands
