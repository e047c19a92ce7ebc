"""Dealing portions into hands of about equal bytes: a source's remainder to lanes, and a lane's part to its spans."""

import heapq
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

from ...core.portion import Portion
from .portions import cut, shared

_SLACK = 16  # a hand may be off by a sixteenth, which saves cuts
_SMALL = 4 << 20  # bytes


@dataclass(frozen=True)
class Dealer:
    """Each hand starts with begun portions, so that a change opens no more files than were open already."""

    splits: Callable[[Portion], bool]
    may_share: bool = False
    """Whether a portion that cannot be cut may go to several hands, which then all read its bytes."""

    def deal(self, portions: list[Portion], count: int, fresh: int = 0) -> list[list[Portion]]:
        """The portions that are not begun keep their order, and `fresh` of the hands start with them."""
        begun = [each for each in portions if each.is_begun]
        pool = deque(each for each in portions if not each.is_begun)
        if count == 1:
            return [[*begun, *pool]]
        target = sum(each.size for each in portions) / count
        hands = [*([] for _ in range(fresh)), *_spread(self._shared_if_unsure(begun, count), count - fresh)]
        for hand in hands:
            pool += self._trim(hand, target)
        rooms = [max(0.0, target - sum(each.size for each in hand)) for hand in hands]
        scale = sum(each.size for each in pool) / (sum(rooms) or 1)
        room, empty = 0.0, sum(not hand for hand in hands)
        for hand, own in zip(hands, rooms):
            empty -= not hand
            room = self._fill(hand, pool, room + own * scale, target / _SLACK, keep=empty)
        min(hands, key=lambda hand: sum(each.size for each in hand)).extend(pool)
        return hands

    def _shared_if_unsure(self, begun: list[Portion], count: int) -> list[Portion]:
        """How much is left of a small compressed file or a replayed shard is hardly known. So parts are equal."""
        is_unsure = [self.may_share and each.hi - each.lo < _SMALL and not self.splits(each) for each in begun]
        parts = count // max(1, sum(is_unsure))
        return [
            part
            for each, unsure in zip(begun, is_unsure)
            for part in (shared(each, [1] * parts) if unsure and parts > 1 else [each])
        ]

    def _split(self, portion: Portion, size: float) -> list[Portion]:
        """Two parts, of which the first has at least about `size` bytes. Or one, if it cannot be split."""
        if self.splits(portion) and (parts := cut(portion, round(size))):
            return list(parts)
        return shared(portion, [size, portion.size - size]) if self.may_share and size > 0 else [portion]

    def _trim(self, hand: list[Portion], target: float) -> list[Portion]:
        """Take from a hand what it has too much. All that can be cut off goes before any portion is shared."""
        removed: list[Portion] = []
        for dealer in (Dealer(self.splits), self):
            for index, portion in enumerate(hand):
                excess = sum(each.size for each in hand) - target
                if excess <= target / _SLACK:
                    return removed
                hand[index], *rest = dealer._split(portion, max(portion.size - excess, portion.size / _SLACK))
                removed += rest
        return removed

    def _fill(self, hand: list[Portion], pool: deque[Portion], room: float, slack: float, keep: int) -> float:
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

    def _divides(self, pool: deque[Portion]) -> bool:
        return self.may_share or self.splits(pool[-1])


def _spread(portions: list[Portion], count: int) -> list[list[Portion]]:
    """Equal numbers of them to each hand, the largest first and to the lightest."""
    hands: list[list[Portion]] = [[] for _ in range(count)]
    loads = [(0, 0, index) for index in range(count)]
    for portion in sorted(portions, key=lambda each: -each.size):
        number, load, index = loads[0]
        hands[index].append(portion)
        heapq.heapreplace(loads, (number + 1, load + portion.size, index))
    return hands
