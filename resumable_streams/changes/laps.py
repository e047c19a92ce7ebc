"""Putting the passes that were under way on the laps of the new plan."""

from collections.abc import Sequence

from ..ledger.route import Route
from .leaves import Level

Laps = tuple[int, ...]
_ENDLESS = 1 << 20  # stands for the number of laps of an inner level that has no limit


def times_of(levels: Sequence[Level]) -> list[int | None]:
    """Of the levels that can make more than one lap."""
    return [level.times for level in levels if level.times != 1]


def pass_number(levels: Sequence[Level], laps: Laps) -> int:
    """Under `repeat(2).repeat(5)`, lap 1 of lap 3 is pass 7."""
    number = 0
    for level, lap in zip(levels, laps):
        number = number * (level.times or _ENDLESS) + lap
    return number


def laps_of(levels: Sequence[Level], number: int) -> Laps:
    outermost = next((depth for depth, level in enumerate(levels) if level.times != 1), None)
    if outermost is None:
        return (0,) * len(levels)
    laps = [0] * len(levels)
    for depth in range(len(levels) - 1, outermost, -1):
        number, laps[depth] = divmod(number, levels[depth].times or _ENDLESS)
    laps[outermost] = number
    return tuple(laps)


class LapTable:
    """The first and the last lap under way at each level. Sources below one level must start on the same lap."""

    def __init__(self) -> None:
        self.laps: dict[str, tuple[int, int]] = {}

    def first_laps(self, levels: Sequence[Level]) -> Laps:
        """Those on which a source without a past begins."""
        laps: Laps = ()
        for level in levels:
            laps += (self.laps.get(Route(level.branches, laps).name, (0, 0))[0],)
        return laps

    def place(self, levels: Sequence[Level], numbers: Sequence[int]) -> list[Laps]:
        """The laps for a source's passes with these numbers. The first source that is placed below a level decides.

        If there are more laps than numbers, the source is ahead of the others and has no rows on the first laps.
        """
        if not times_of(levels):  # only the first is read
            return [(0,) * len(levels) + ((ahead,) if ahead else ()) for ahead in range(len(numbers))]
        own = laps_of(levels, numbers[0])
        agreed: Laps = ()
        for depth, level in enumerate(levels):
            lap = own[depth] if own[:depth] == agreed else 0
            agreed += (self.laps.get(Route(level.branches, agreed).name, (lap, lap))[0],)
        start = pass_number(levels, agreed)
        if agreed < own and None not in times_of(levels):
            numbers = [*range(start, numbers[0]), *numbers]
        elif agreed != own:
            numbers = range(start, start + len(numbers))
        placed = [laps_of(levels, number) for number in numbers]
        for laps in placed:
            for depth, level in enumerate(levels):
                name, lap = Route(level.branches, laps[:depth]).name, laps[depth]
                first, last = self.laps.get(name, (lap, lap))
                self.laps[name] = (min(first, lap), max(last, lap))
        return placed
