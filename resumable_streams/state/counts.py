"""What lanes have read and handed on, as numbers that add up over lanes and ranks."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple, cast

from ..core.description import Description
from ..core.position import CountingAnchor
from ..ledger.assignments import Assignment
from ..ledger.bits import Bits
from ..ledger.counters import DROPPED, Counters, total
from ..ledger.route import Route, route_named
from ..ledger.slices import Slice
from ..sources.files.anchor import FilesAnchor
from ..sources.files.node import Files
from ..sources.files.span_reader import SpanAnchor
from ..sources.indexed import Indexed, IndexedAnchor
from ..stages.pack.base import Pack, PackAnchor
from ..stages.select import COUNTED
from ..stages.take_in_order import TakeInOrder
from .lane_snapshot import LaneSnapshot
from .positions import SPAN, LowWater, Visit, walk_position

Measure = Literal["lap", "read", "read_before", "rows", "numbered"]
"""`read` counts the bytes or items of the pass under way, of which `read_before` came before the last change. `rows`
counts those since that change, and `numbered` the rows of a stage that numbers them."""
Key = tuple[Measure, tuple[int, ...], int]
"""With the branches that lead to a node, and the number of mixes and repeats above it."""


class Counts(NamedTuple):
    measures: dict[Key, float]
    counters: Counters
    bad_rows: float = 0
    bad_files: float = 0


def key_at(measure: Measure, route: Route) -> Key:
    return measure, route.branches, len(route.laps)


def summed(several: Iterable[Counts]) -> Counts:
    parts = list(several)
    measures: dict[Key, float] = defaultdict(float)
    for key, value in (item for each in parts for item in each.measures.items()):
        measures[key] += value
    bad_rows, bad_files = sum(each.bad_rows for each in parts), sum(each.bad_files for each in parts)
    return Counts(dict(measures), total(each.counters for each in parts), bad_rows, bad_files)


def counts_in(plan: Description, lanes: Iterable[LaneSnapshot]) -> Counts:
    return summed(_LaneCounts(plan, lane).counts for lane in lanes)


class _LaneCounts:
    def __init__(self, plan: Description, lane: LaneSnapshot) -> None:
        self._measures: dict[Key, float] = defaultdict(float)
        self._bad_rows, self._bad_files = float(lane.carryover.bad_rows), float(lane.carryover.bad_files)
        self._counters = lane.counters
        # Rows beyond the low-water marks: those that positions skip, and those that the ledger has, with their bytes.
        self._skipped: dict[Route, float] = defaultdict(float)
        self._done: dict[Route, tuple[float, float]] = defaultdict(lambda: (0.0, 0.0))
        for name, (first, _) in sorted(
            lane.carryover.laps.items(), key=lambda item: route_named(item[0]), reverse=True
        ):
            self._measures[key_at("lap", route_named(name).on_lap(first))] = first
        for visit in walk_position(plan, lane.position):
            self._visit(visit)
        low_water = LowWater(plan, lane.position)
        for name, carryover in lane.carryover.assignments.items():
            if not low_water.is_past(route := route_named(name)):
                self._add_inherited(carryover, route, low_water)
        for slice_id, entry in (lane.lazy_ledger.beyond(plan, lane.position) if lane.lazy_ledger else {}).items():
            self._add_done(slice_id.route, entry.done.size, entry.row_bytes)
        for route, (rows, size) in self._done.items():
            self._measures[key_at("read", route)] += size * max(1.0, self._skipped[route] / rows)
            self._measures[key_at("rows", route)] += max(rows, self._skipped[route])

    @property
    def counts(self) -> Counts:
        return Counts(dict(self._measures), self._counters, self._bad_rows, self._bad_files)

    def _visit(self, visit: Visit) -> None:
        kind, position, part, route, _ = visit
        measures, anchor, skip = self._measures, position["at"], position.get("skip", 0)
        self._bad_rows += part * position.get("bad", 0)
        if route.laps:
            measures[key_at("lap", route)] = route.laps[-1]
        if kind in (SPAN, Files.kind, Indexed.kind):
            self._skipped[route] += part * skip
        if not anchor:
            return
        if kind == Indexed.kind:
            measures[key_at("read", route)] += part * cast(IndexedAnchor, anchor)["read"]
            measures[key_at("rows", route)] += part * cast(IndexedAnchor, anchor)["read"]
        elif kind == Files.kind:
            measures[key_at("rows", route)] += part * cast(FilesAnchor, anchor)["given"]
        elif kind == SPAN:
            span = cast(SpanAnchor, anchor)
            measures[key_at("read", route)] += part * span["read"]
            measures[key_at("rows", route)] -= part * skip  # they are in "given", and beyond the mark
            self._bad_rows += part * span["bad_rows"]
            self._bad_files += part * span["bad_files"]
        elif kind == Pack.kind and (dropped := cast(PackAnchor, anchor).get("dropped")):
            self._counters = total([self._counters, {DROPPED: (0, part * dropped)}])
        elif kind in (TakeInOrder.kind, COUNTED):
            measures[key_at("numbered", route)] += part * (cast(CountingAnchor, anchor)["row"] + skip)

    def _add_inherited(self, carryover: Assignment, route: Route, low_water: LowWater) -> None:
        self._measures[key_at("lap", route)] += carryover.number  # where its limit has been lowered to one lap
        self._measures[key_at("read", route)] += carryover.read
        self._measures[key_at("read_before", route)] += carryover.read
        for span, number, slice_ in carryover.listed():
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
