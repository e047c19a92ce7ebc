"""Carrying the counters, and the place on the schedule, through a change."""

from collections.abc import Sequence
from typing import cast

from ..core.node import Node
from ..core.plan import Plan
from ..core.walk import walk
from ..ledger.counters import INNER_SOURCE, NONE, PACKED, SOURCE, TOKENIZED, Counters, added, total
from ..stages.mix.mixer import MixAnchor
from ..state.lane_snapshot import LaneSnapshot
from .matching import Matching
from .sources import PlacedSource, outermost_mix

_ROUNDING = 1e-3


def carried(lanes: Sequence[LaneSnapshot], saved: Node, present: Node, matching: Matching) -> list[Counters]:
    """Each lane's counters, under the present names."""
    pairs = [(match.saved, match.source) for match in matching.matches if match.saved and match.source.name]
    renamed = [_renamed(lane.counters, pairs) for lane in lanes]
    if outermost_mix(saved) or not outermost_mix(present):
        return renamed
    # Rows from before the mix count on the schedule, and also for their source if there was only one.
    kept = [new for old, new in pairs if not old.absent] if len(matching.in_plan) == 1 else []
    name = SOURCE + (kept[0].mixes[-1][1] if kept else "")
    return [_with_earlier_rows(counters, lane.rows, name) for counters, lane in zip(renamed, lanes)]


def _renamed(saved: Counters, pairs: Sequence[tuple[PlacedSource, PlacedSource]]) -> Counters:
    """A source takes its counts along, also out of an inner mix and into one. The job's total stays."""
    new_names = {new.name for _, new in pairs}
    moves = {
        (_counters_of(old), _counters_of(new))
        for old, new in pairs
        if old.name and (old.name == new.name or old.name not in new_names)
    }
    counters, arrived = dict(saved), set()
    for (old, *old_groups), (new, *new_groups) in sorted(moves):
        # A source that has been away does not tell in which mix it was.
        name = old.partition(SOURCE)[2]
        found = next((each for each in (old, SOURCE + name, INNER_SOURCE + name) if each in saved), None)
        if found is None or (found != new and new in saved) or found in arrived:
            continue
        arrived.add(found)
        rows, tokens = saved[found]
        if found == new and (old_groups == new_groups or not old_groups):
            continue
        leaving = [(each, -rows, -tokens) for each in (found, *old_groups) if each in saved]
        counters = dict(added(counters, [leaving, [(each, rows, tokens) for each in (new, *new_groups)]]))
    if counters == saved:
        return saved
    counters = {name: counts for name, counts in counters.items() if name == SOURCE or max(counts) > _ROUNDING}
    # A stage between two mixes, such as `pack`, makes the rows of a group differ from those of its sources.
    (rows, tokens), (now_rows, now_tokens) = _of_all_sources(saved), _of_all_sources(counters)
    if abs(rows - now_rows) + abs(tokens - now_tokens) > _ROUNDING:
        return total([counters, {SOURCE: (rows - now_rows, tokens - now_tokens)}])
    return counters


def _counters_of(source: PlacedSource) -> tuple[str, ...]:
    """Its own, and then that of each group of sources which it is in."""
    *inner, outermost = [name for _, name in source.mixes] or [source.name]
    return (*(INNER_SOURCE + name for name in inner), SOURCE + outermost)


def _with_earlier_rows(counters: Counters, lane_rows: int, name: str) -> Counters:
    rows, tokens = counters.get(TOKENIZED) or counters.get(PACKED) or (lane_rows, 0)
    known_rows, known_tokens = _of_all_sources(counters)
    return total([counters, {name: (max(0, rows - known_rows), max(0, tokens - known_tokens))}])


def _of_all_sources(counters: Counters) -> tuple[float, float]:
    return total({"": counts} for name, counts in counters.items() if name.startswith(SOURCE)).get("", NONE)


def scheduled(saved: Plan, lanes: Sequence[LaneSnapshot], by: str) -> float:
    """The job's count of rows or tokens. If these are only some of its lanes, the others are taken to be like them."""
    if not lanes:
        return 0.0
    handed_on = _of_all_sources(total(lane.counters for lane in lanes))[by == "tokens"] * saved.lanes / len(lanes)
    mix = outermost_mix(saved.root)
    if not mix or mix.by != by or len(mix.schedule["points"]) == 1:
        return handed_on
    # A filter after the mix drops rows that the schedule has counted.
    return max(handed_on, sum(_drawn(saved.root, lane) for lane in lanes) / len(lanes))


def _drawn(root: Node, lane: LaneSnapshot) -> float:
    anchors = (visit.position["at"] for visit in walk(root, lane.position) if visit.node.parent_names)
    anchor = cast(MixAnchor | None, next(anchors, None))
    return anchor["count"] if anchor else lane.carryover.scheduled
