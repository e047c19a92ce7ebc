"""Carrying the counters, and the place on the schedule, through a change."""

from collections.abc import Sequence
from typing import cast

from ..core.description import Description
from ..ledger.counters import INNER_SOURCE, NONE, PACKED, SOURCE, TOKENIZED, Counters, total
from ..stages.mix.mixer import MixAnchor
from ..stages.mix.node import Mix
from ..state.lane_snapshot import LaneSnapshot
from ..state.positions import walk_position
from .matching import Matching
from .sources import mixes_above, sources_in


def outermost_mix(plan: Description) -> Description | None:
    mixes = [mix for source in sources_in(plan) for mix, _ in mixes_above(source)[-1:]]
    return mixes[0] if mixes else None


def carried(lane: LaneSnapshot, saved: Description, present: Description, matching: Matching) -> Counters:
    """The lane's counters, under the present names."""
    pairs = [(match.saved, match.source) for match in matching.matches if match.saved and match.source.name]
    counters = dict(lane.counters)
    new_names = {present.name for _, present in pairs}
    for old, new in pairs:
        name = (SOURCE if len(mixes_above(new)) == 1 else INNER_SOURCE) + new.name
        for before in (SOURCE + old.name, INNER_SOURCE + old.name) if old.name else ():
            if before in counters and name not in counters and (old.name == new.name or old.name not in new_names):
                counters[name] = counters.pop(before)
    if outermost_mix(saved) or not outermost_mix(present):
        return counters
    # Rows from before the mix count on the schedule, and also for their source if there was only one.
    kept = [new for old, new in pairs if not old.absent] if len(matching.in_plan) == 1 else []
    rows, tokens = counters.get(TOKENIZED) or counters.get(PACKED) or (lane.rows, 0)
    known_rows, known_tokens = _of_all_sources(counters)
    name = SOURCE + (mixes_above(kept[0])[-1][1] if kept else "")
    return total([counters, {name: (max(0, rows - known_rows), max(0, tokens - known_tokens))}])


def _of_all_sources(counters: Counters) -> tuple[float, float]:
    return total({"": counts} for name, counts in counters.items() if name.startswith(SOURCE)).get("", NONE)


def scheduled(saved: Description, lanes: Sequence[LaneSnapshot], lane_count: int, by: str) -> float:
    """The job's count of rows or tokens. If these are only some of its lanes, the others are taken to be like them."""
    handed_on = _of_all_sources(total(lane.counters for lane in lanes))[by == "tokens"] * lane_count / len(lanes)
    mix = outermost_mix(saved)
    if not mix or mix["by"] != by or len(mix["schedule"]["points"]) == 1:
        return handed_on
    # A filter after the mix drops rows that the schedule has counted.
    return max(handed_on, sum(_drawn(saved, lane) for lane in lanes) / len(lanes))


def _drawn(plan: Description, lane: LaneSnapshot) -> float:
    anchors = (visit.position["at"] for visit in walk_position(plan, lane.position) if visit.kind == Mix.kind)
    anchor = cast(MixAnchor | None, next(anchors, None))
    return anchor["count"] if anchor else lane.carryover.scheduled
