"""A lap with a part of the rows, as the last of `repeat(2.5)`, cannot go back for the others."""

import math
from collections.abc import Sequence

from ..core.progress import Counts
from ..errors import StateMismatchError
from ..ledger.route import route_named
from ..state.lane_snapshot import LaneSnapshot
from .leaves import Leaf
from .remainder import Remainder


def raised_parts(saved: Leaf, present: Leaf) -> list[tuple[int, float]]:
    """The depth and limit of each saved level with such a lap, if an edit of it asks for more rows."""
    if not _passes(saved) < _passes(present) < math.inf:  # without an end, the next lap brings what was left out
        return []
    limits, kept = (level.limit for level in saved.levels), {level.limit for level in present.levels}
    return [(depth, limit) for depth, limit in enumerate(limits) if limit and limit % 1 and limit not in kept]


def _passes(leaf: Leaf) -> float:
    return math.prod(math.inf if level.limit is None else level.limit for level in leaf.levels)


def has_begun(
    leaf: Leaf, depth: int, lap: int, remainders: Sequence[Remainder], lanes: Sequence[tuple[LaneSnapshot, Counts]]
) -> bool:
    """Whether any row of that lap is done: in a slice under way, since the last change, or before that."""
    if any(slice_.is_begun for each in remainders if each.laps[depth] >= lap for slice_ in each.slices):
        return True
    rounding = 1 if leaf.node.corpus else 0  # the sizes of turns are rounded to bytes
    for lane, counts in lanes:
        reached = counts.measures.get(("lap", leaf.levels[depth].branches, depth + 1), 0)
        has_read = counts.below("read", leaf.branches) > counts.below("read_before", leaf.branches)
        if reached > lap or (reached == lap and has_read):
            return True
        for name, assignment in lane.carryover.assignments.items():
            branches, laps = route_named(name)
            if branches == leaf.branches and laps[depth] >= lap and assignment.read > rounding:
                return True
    return False


def too_late(title: str, limit: float) -> StateMismatchError:
    return StateMismatchError(
        f"The limit of {limit} passes over {title} can no longer be raised in this epoch: its last pass has begun, and "
        "the rows that it has left out would be missing. Keep the limit, make it None, or resume from a checkpoint "
        "before that pass."
    )
