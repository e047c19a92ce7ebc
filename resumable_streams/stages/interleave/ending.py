"""Where `interleave_datasets` ends on several lanes, so that the job has as many rows as one lane would.

A lane's shares of two sources differ in their rows. If each lane applied the stopping strategy to its own shares, it
would stop at the shorter one, and half of the rows could be lost. So the end follows from the whole sources' rows.
The *leader* is the source that decides it, and every lane reads all of its share of that one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ...core.lane import Lane
from ...core.node import Node
from ..counting import counted_share, equal_share, is_cheap_to_count

_SAME = 0.02  # a source that would last as long as the leader within this is read exactly once too
_FAR = 4  # times the rows that a source has
_FEW_ROWS = 100  # of a lane


class Ending(NamedTuple):
    """A source that is in neither `owed` nor `followers` is read once."""

    leader: int
    owed: dict[int, int]
    """How many rows of a source the lane gives. Under `all_exhausted`, how many after its first pass."""
    followers: list[int]
    """These go on while the leader does. They are so far from their end that the lane's share does not matter."""


def share_left(lane: Lane) -> float:
    """How much of one source of a mix was unread at the last change. Never 0, which would leave the source unread."""
    passes = lane.assignments_below
    return max(1e-9, sum(each.left for each in passes) / len(passes)) if passes else 1.0


def ending_of(
    sources: Sequence[Node], lanes: Sequence[Lane], rows: Sequence[float], weights: Sequence[float], *, at_first: bool
) -> Ending | None:
    """`at_first` is for `first_exhausted`. None if the mix has no end."""
    drawn = [index for index, weight in enumerate(weights) if weight]
    left = {i: 0 if lanes[i].laps_under_way.start else rows[i] * share_left(lanes[i].on_lap(0)) for i in drawn}
    if math.inf in left.values() and not (at_first and min(left.values()) < math.inf):
        return None
    leader = (min if at_first else max)(drawn, key=lambda index: left[index] / weights[index])
    ending = Ending(leader, {}, [])
    for index in drawn:
        due, lane = left[leader] * weights[index] / weights[leader], lanes[index]
        in_a_whole_epoch = rows[leader] * weights[index] / weights[leader]
        if index == leader or _is_same(due, left[index]) or (at_first and _is_same(in_a_whole_epoch, rows[index])):
            continue
        if not left[index] / _FAR <= due <= left[index] * _FAR and due >= _FEW_ROWS * lane.count:
            ending.followers.append(index)
        elif at_first and is_cheap_to_count(due, lane.count) and not lane.carryover.changes:
            ending.owed[index] = counted_share(sources[index], round(due), lane.on_lap(0))
        else:
            ending.owed[index] = equal_share(round(due if at_first else due - left[index]), lane)
    return ending


def _is_same(one: float, other: float) -> bool:
    return abs(one - other) < _SAME * one
