"""What the lanes of a saved run have not read: for each source and each pass under way, a list of slices."""

import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import NamedTuple, cast

from ..core.cursor import Cursor
from ..core.inputs import Input
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import START, CountingAnchor, Position
from ..ledger.bits import Bits
from ..ledger.slices import Slice, SliceId
from ..ledger.writer import NO_ENTRY, Ledger, LedgerEntry, LedgerWriter, merge
from ..sources.base import Divisible
from ..stages.shard_by_row import ShardByRow
from ..stages.take_in_order import TakeAnchor, TakeInOrder
from .recovery import Recovery
from .tree import Branches

_MOST_LAPS = 256  # that are kept of a source which repeats without an end, if some lane has fallen so far behind


class Reading(NamedTuple):
    """One saved lane, in one node."""

    lane: Lane
    position: Position
    ledger: Ledger


class Counts(NamedTuple):
    """What the stages above a source had counted, from the source up."""

    takes: tuple[tuple[int, int], ...] = ()
    """For each `take` after a shuffle: its count, and how many more rows these lanes owed it."""
    indices: tuple[int, ...] = ()
    """For each stage that gives indices: the next."""


@dataclass
class Remainder:
    """What is unread of one pass over a source."""

    laps: tuple[int, ...]
    slices: list[Slice] = field(default_factory=list)
    counts: Counts = field(default_factory=Counts)
    number: int = 0
    """How many passes came before, where `laps` does not tell."""


class RemainderFinder:
    def __init__(self, root: Node, readings: list[Reading], recovery: Recovery) -> None:
        self.rests: dict[Branches, list[Remainder]] = defaultdict(list)
        """By source, with the earliest pass first. A source that cannot be worked out has none."""
        self.partly_used = 0
        """How many rows have had some of their outputs handed on, but not all."""
        self._recovery = recovery
        self._routes = {slice_id.route for each in readings for slice_id in each.ledger}
        self._visit(root, readings, Counts())

    def _visit(self, node: Node, readings: list[Reading], counts: Counts) -> None:
        node = node.expansion
        if isinstance(node, Divisible):
            self._visit_leaf(node, readings, counts)
        elif isinstance(node, ShardByRow):
            counts = counts._replace(indices=(_next_index(readings), *counts.indices))
            self._visit(node.parent, [self._as_one_lane(node, readings)], counts)
        else:
            if isinstance(node, TakeInOrder):
                counts = counts._replace(
                    takes=((node.count, sum(_owed(node, each) for each in readings)), *counts.takes)
                )
            places = [node.inputs(each.lane, each.position) for each in readings]
            for parent, in_parent in zip(node.parents, zip(*places)):
                for on_lap in self._laps(in_parent, readings):
                    self._visit(parent, on_lap, counts)

    def _laps(self, places: Sequence[Input], readings: list[Reading]) -> Iterator[list[Reading]]:
        """For each lap under way, the lanes that have not finished it."""
        laps = [each.lap for each in places if each.lap is not None]
        if not laps:
            yield [Reading(each.lane, each.position, reading.ledger) for each, reading in zip(places, readings)]
            return
        branches, outer = places[0].lane.route
        # A block in hand above can hold rows of laps that no position has come to.
        in_ledger = [
            route.laps[len(outer)]
            for route in self._routes
            if route.branches[: len(branches)] == branches and route.laps[: len(outer)] == outer != route.laps
        ]
        last = max(*laps, *in_ledger, *(each.lane.laps_under_way.stop - 1 for each in places))
        for lap in range(max(min(laps), last + 1 - _MOST_LAPS), last + 1):
            on_lap = [
                Reading(each.lane.on_lap(lap), each.position if own == lap else START, reading.ledger)
                for each, own, reading in zip(places, laps, readings)
                if own == lap or (own < lap and each.goes_on)
            ]
            if on_lap:
                yield on_lap

    def _as_one_lane(self, node: ShardByRow, readings: list[Reading]) -> Reading:
        """Every lane reads all that is below `node`. This is the slowest, with the rows that any has handed on."""
        rows = [_anchor_row(each.position) for each in readings]
        slowest, lanes = readings[rows.index(min(rows))], readings[0].lane.count
        lane, position, _, _ = node.inputs(slowest.lane, slowest.position)[0]
        if lanes == 1:
            return Reading(lane, position, slowest.ledger)
        ledger: Ledger = {}
        for each in readings:
            merge(ledger, each.ledger)
        numbers = ledger.get(SliceId(slowest.lane.route, 0, 0), NO_ENTRY).done
        done, reached = set(numbers.numbers().tolist()), {each.lane.share: row for each, row in zip(readings, rows)}
        stop = max(*rows, numbers.stop) if len(readings) == lanes else sys.maxsize  # the others have read to the end
        ledger_writer = LedgerWriter()

        def read(cursor: Cursor) -> None:
            for number in range(min(rows), stop if cursor.ready() else 0):
                if not (origins := cursor.take(1).origins):
                    break
                if number in done or number < reached.get(number % lanes, sys.maxsize):
                    ledger_writer.passed(origins)

        if (before := self._recovery.replay(node.parent, lane, position, read)) is None:
            self._recovery.repeats += sum(row - min(rows) for row in rows) // lanes + len(done)
            before, ledger_writer = self._recovery.ledger(node.parent, lane, position), LedgerWriter()
        merge(ledger, before)
        merge(ledger, ledger_writer.pending)
        return Reading(lane, position, ledger)

    def _visit_leaf(self, node: Divisible, readings: list[Reading], counts: Counts) -> None:
        route, carryover = readings[0].lane.route, readings[0].lane.assignment
        rest = Remainder(route.laps, [], counts, carryover.number if carryover else 0)
        for each in readings:
            for slice_id, slice_ in node.unread(each.lane, each.position):
                rest.slices.append(self._with_entry(slice_, each.ledger.get(slice_id)))
        self.rests[route.branches].append(rest)
        # Without a repeat above it, a source reads only the first of the passes that were under way.
        for ahead in count(1):
            later = [each.lane.carryover.assignments.get(route.on_lap(ahead).name) for each in readings]
            if later[0] is None:
                break
            slices = [slice_ for each in later if each for slice_ in each.unread(node.whole_file)]
            self.rests[route.branches].append(Remainder(route.laps, slices, counts, later[0].number))

    def _with_entry(self, slice_: Slice, entry: LedgerEntry | None) -> Slice:
        if entry is None and not slice_.done:
            return slice_
        entry = entry or NO_ENTRY
        done = Bits.parse(slice_.done).union(entry.done).since(slice_.row)
        self.partly_used += entry.begun.since(slice_.row).without(done).size
        reach = max(slice_.reach, done.stop if slice_.order else entry.reach)
        return slice_.but(done=done.text(), reach=reach, row_bytes=entry.row_bytes or slice_.row_bytes)


def _anchor_row(position: Position) -> int:
    return cast(CountingAnchor, position["at"])["row"] if position["at"] else 0


def _handed_on(reading: Reading) -> Bits:
    """The rows of a stage that numbers them, from its anchor on."""
    return reading.ledger.get(SliceId(reading.lane.route, 0, 0), NO_ENTRY).done.since(_anchor_row(reading.position))


def _owed(node: TakeInOrder, reading: Reading) -> int:
    lane, anchor = reading.lane, cast(TakeAnchor | None, reading.position["at"])
    even = len(range(lane.share, node.count, lane.count))
    share = anchor["share"] if anchor else lane.carryover.takes.get(lane.route.name, even)
    return share - _anchor_row(reading.position) - _handed_on(reading).size


def _next_index(readings: list[Reading]) -> int:
    lane = readings[0].lane
    first = lane.carryover.indices.get(lane.route.into(0).name, 0)
    return first + max(max(_anchor_row(each.position), _handed_on(each).stop) for each in readings)
