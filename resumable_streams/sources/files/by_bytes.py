"""The order of a lane's open slices under a shuffle: the next row is from the span that has given the fewest bytes.

So all slices are open equally long, and end in the order in which they began. Each row has a *time*, which is the bytes
of its span before it. That depends on the file alone, and not on the blocks in which a reader gives the rows.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np

from ...core.block import Row, Taken
from ...core.cursor import Cursor
from ...formats.base import Pace
from ...ledger.origins import Origin, OriginsInPlace
from ...ledger.slices import Slice

_MOST_DENSITY = 4


class Clock(NamedTuple):
    """Gives the rows of one span their times. A span is *late* by what its slices have taken beyond their bytes."""

    slice_bytes: int
    phase: float
    """From 0 to 1. The first slice takes 0.5 to 1.5 times as long, so that the job's slices do not all end together."""

    def duration(self, slice_: Slice, pace: Pace) -> int:
        """Its bytes, or more if it has a row group that is far larger, which must not come all at once."""
        return max(slice_.hi - slice_.lo, int(pace.size) // _MOST_DENSITY)

    def times(self, offsets: Sequence[int], pace: Pace, start: int, duration: int) -> list[float]:
        if not offsets:
            return []
        times = start + (np.asarray(offsets) - pace.origin) * (duration / pace.length)
        staggered: list[float] = (times + (self.phase - 0.5) * np.minimum(times, self.slice_bytes)).tolist()
        return staggered


class ByBytes:
    def __init__(self, cursors: Mapping[int, Cursor]) -> None:
        self.cursors = cursors
        self._live = sorted(cursors)
        self._in_hand: dict[int, tuple[list[float], list[Origin]]] = {}
        """For each span, the times and the origins of the block that it is in."""

    def ready(self) -> bool:
        for number in self._live.copy():
            if number in self._in_hand:
                continue
            if self.cursors[number].ready():
                origins = cast(OriginsInPlace, self.cursors[number].in_hand()[0].origins)
                self._in_hand[number] = (origins.times(), list(origins))
            else:
                self._live.remove(number)
        return bool(self._live)

    def take(self) -> Taken:
        """The rows up to the last of the span that runs out of its block first."""
        horizon, last = min((times[-1], number) for number, (times, _) in self._in_hand.items())
        all_times: list[float] = []
        rows: list[Row] = []
        origins: list[Origin] = []
        for number in self._live:
            cursor, (times, own) = self.cursors[number], self._in_hand[number]
            block, used = cursor.in_hand()
            stop = (bisect_right if number <= last else bisect_left)(times, horizon, used)
            all_times += times[used:stop]
            rows += block.rows[used:stop]
            origins += own[used:stop]
            cursor.advance(stop - used)
        del self._in_hand[last]
        order: Sequence[int] = sorted(range(len(rows)), key=all_times.__getitem__)
        return Taken([rows[index] for index in order], [origins[index] for index in order])
