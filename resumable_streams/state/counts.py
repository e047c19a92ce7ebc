"""What a lane has read and handed on, from its position and its ledger."""

from collections import defaultdict
from collections.abc import Iterable

from ..core.node import Node
from ..core.progress import Counts, Key, key_at, summed
from ..core.walk import LowWater, Visit, walk
from ..ledger.assignments import Assignment
from ..ledger.bits import Bits
from ..ledger.counters import DROPPED, total
from ..ledger.route import Route, route_named
from ..ledger.slices import Slice
from .lane_snapshot import LaneSnapshot


def counts_in(root: Node, lanes: Iterable[LaneSnapshot]) -> Counts:
    return summed(_LaneCounts(root, lane).counts for lane in lanes)


class _LaneCounts:
    def __init__(self, root: Node, lane: LaneSnapshot) -> None:
        self._measures: dict[Key, float] = defaultdict(float)
        self._measures[key_at("bad_rows", Route())] = lane.carryover.bad_rows
        self._measures[key_at("bad_files", Route())] = lane.carryover.bad_files
        self._counters = lane.counters
        # Rows beyond the low-water marks: those that positions skip, and those that the ledger has, with their bytes.
        self._skipped: dict[Route, float] = defaultdict(float)
        self._done: dict[Route, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for name, (first, _) in sorted(
            lane.carryover.laps.items(), key=lambda item: route_named(item[0]), reverse=True
        ):
            self._measures[key_at("lap", route_named(name).on_lap(first))] = first
        for visit in walk(root, lane.position):
            self._visit(visit)
        low_water = LowWater(root, lane.position)
        for name, assignment in lane.carryover.assignments.items():
            if not low_water.is_past(route := route_named(name)):
                self._add_assignment(assignment, route, low_water)
        for slice_id, entry in (lane.lazy_ledger.beyond(root, lane.position) if lane.lazy_ledger else {}).items():
            self._add_done(slice_id.route, entry.done.size, entry.row_bytes)
        for route, (rows, size) in self._done.items():
            self._measures[key_at("read", route)] += size * max(1.0, self._skipped[route] / rows)
            self._measures[key_at("rows", route)] += max(rows, self._skipped[route])

    @property
    def counts(self) -> Counts:
        return Counts(dict(self._measures), self._counters)

    def _visit(self, visit: Visit) -> None:
        node, position, route, part = visit
        if "bad" in position:
            self._measures[key_at("bad_rows", route)] += part * position["bad"]
        if route.laps:
            self._measures[key_at("lap", route)] = route.laps[-1]
        for measure, value in node.measures(position).items():
            if measure == "skipped":
                self._skipped[route] += part * value
            elif measure == "dropped":
                self._counters = total([self._counters, {DROPPED: (0, part * value)}])
            else:
                self._measures[key_at(measure, route)] += part * value

    def _add_assignment(self, assignment: Assignment, route: Route, low_water: LowWater) -> None:
        self._measures[key_at("lap", route)] += assignment.number  # where its limit has been lowered to one lap
        self._measures[key_at("read", route)] += assignment.read
        self._measures[key_at("read_before", route)] += assignment.read
        for span, number, slice_ in assignment.listed():
            first, row = low_water.mark(route, span)
            if slice_.done and number >= first:
                self._add_done(route, _own_done_rows(slice_, row if number == first else 0), slice_.row_bytes)

    def _add_done(self, route: Route, rows: float, row_bytes: float) -> None:
        if rows and row_bytes:
            before = self._done[route]
            self._done[route] = (before[0] + rows, before[1] + rows * row_bytes)


def _own_done_rows(slice_: Slice, first: int) -> int:
    done = Bits.parse(slice_.done).since(first)
    return int(slice_.share.has(done.numbers()).sum()) if slice_.share else done.size
