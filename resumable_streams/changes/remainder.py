"""Step 3 of a change: what the lanes of a saved run have not read."""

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
from ..core.walk import step_down
from ..ledger.assignments import Assignment
from ..ledger.bits import Bits
from ..ledger.joining import stop_of
from ..ledger.slices import Slice, SliceId
from ..ledger.tokens import together
from ..ledger.turns import Hand
from ..ledger.unmet import Unmet
from ..ledger.writer import NO_ENTRY, Ledger, LedgerEntry, LedgerWriter, merge
from ..sources.base import Divisible
from .leaves import Branches
from .recovery import Recovery

_MOST_LAPS = 256  # that are kept of a source which repeats without an end, if some lane has fallen so far behind


class SavedLane(NamedTuple):
    """One saved lane, in one node."""

    lane: Lane
    position: Position
    ledger: Ledger


class Numbering(NamedTuple):
    """How far the stages above a source had numbered their rows, from the source up."""

    takes: tuple[tuple[int, int], ...] = ()
    """For each `take` after a shuffle: its count, and how many more rows these lanes owed it."""
    indices: tuple[int, ...] = ()
    """For each stage that gives indices: the next."""


@dataclass(frozen=True)
class Remainder:
    """What the whole job has not read in one pass over one source.

    Here two lanes have each read 100 bytes of their half of a file:

    >>> remainder = Remainder([Slice(lo=0, hi=500, at=100), Slice(lo=500, hi=1000, at=600)])
    >>> sum(each.size for each in remainder.slices)
    800
    """

    slices: list[Slice] = field(default_factory=list)
    number: int = 0
    """How many passes over the source came before this one in the epoch."""
    laps: tuple[int, ...] = ()
    """As in `Route`."""
    inner_times: list[int | None] | None = None
    """The most laps of each level but the outermost. `number` means the same only under the same ones."""
    numbering: Numbering = field(default=Numbering())
    hands: Sequence[Hand] = ()
    """Under a shuffle by slices, the turns that nobody has begun."""
    unmet: Unmet = field(default=Unmet())


class RemainderFinder:
    def __init__(self, root: Node, lanes: list[SavedLane], recovery: Recovery, *, same_functions: bool) -> None:
        self.remainders: dict[Branches, list[Remainder]] = defaultdict(list)
        """By source, with the earliest pass first. A source that cannot be worked out has none."""
        self.partly_used = 0
        """How many rows have had some of their outputs handed on, but not all, and must start again."""
        self.continued = 0
        """How many documents go on where they were."""
        self._recovery, self._same_functions = recovery, same_functions
        self._routes = {slice_id.route for each in lanes for slice_id in each.ledger}
        self._visit(root, lanes, Numbering())

    def _visit(self, node: Node, lanes: list[SavedLane], numbering: Numbering) -> None:
        node = node.expansion
        if isinstance(node, Divisible):
            self._visit_leaf(node, lanes, numbering)
            return
        steps = [step_down(node, each.lane, each.position) for each in lanes]
        for parent, link, places in zip(node.parents, node.links, zip(*steps)):
            below = numbering
            if link.most_rows is not None:
                owed = sum(_owed(link.most_rows, each, place) for each, (_, place) in zip(lanes, places))
                below = below._replace(takes=((link.most_rows, owed), *below.takes))
            if link.is_read_by_all:
                below = below._replace(indices=(_next_index(lanes), *below.indices))
                self._visit(parent, [self._as_one_lane(parent, places, lanes)], below)
            elif link.has_laps:
                for on_lap in self._laps(places, lanes):
                    self._visit(parent, on_lap, below)
            else:
                pairs = zip(places, lanes)
                self._visit(parent, [SavedLane(lane, at.position, each.ledger) for (lane, at), each in pairs], below)

    def _laps(self, places: Sequence[tuple[Lane, Input]], lanes: list[SavedLane]) -> Iterator[list[SavedLane]]:
        """For each lap under way, the lanes that have not finished it."""
        laps = [place.lap for _, place in places]
        branches, outer = places[0][0].route
        # A block in hand above can hold rows of laps that no position has come to.
        in_ledger = [
            route.laps[len(outer)]
            for route in self._routes
            if route.branches[: len(branches)] == branches and route.laps[: len(outer)] == outer != route.laps
        ]
        last = max(*laps, *in_ledger, *(lane.laps_under_way.stop - 1 for lane, _ in places))
        for lap in range(max(min(laps), last + 1 - _MOST_LAPS), last + 1):
            on_lap = [
                SavedLane(lane.on_lap(lap), place.position if place.lap == lap else START, each.ledger)
                for (lane, place), each in zip(places, lanes)
                if place.lap == lap or (place.lap < lap and place.goes_on)
            ]
            if on_lap:
                yield on_lap

    def _as_one_lane(self, node: Node, places: Sequence[tuple[Lane, Input]], saved_lanes: list[SavedLane]) -> SavedLane:
        """Every lane reads all of `node`. This is the slowest, with the rows that any has handed on."""
        rows = [_anchor_row(each.position) for each in saved_lanes]
        slowest, lanes = saved_lanes[rows.index(min(rows))], saved_lanes[0].lane.count
        lane, (position, *_) = places[rows.index(min(rows))]
        if lanes == 1:
            return SavedLane(lane, position, slowest.ledger)
        ledger: Ledger = {}
        for each in saved_lanes:
            merge(ledger, each.ledger)
        numbers = ledger.get(SliceId(slowest.lane.route, 0, 0), NO_ENTRY).done
        done, reached = set(numbers.numbers().tolist()), {each.lane.share: row for each, row in zip(saved_lanes, rows)}
        stop = max(*rows, numbers.stop) if len(saved_lanes) == lanes else sys.maxsize  # the others have read to the end
        ledger_writer = LedgerWriter()

        def read(cursor: Cursor) -> None:
            for number in range(min(rows), stop if cursor.ready() else 0):
                if not (origins := cursor.take(1).origins):
                    break
                if number in done or number < reached.get(number % lanes, sys.maxsize):
                    ledger_writer.passed(origins)

        if (before := self._recovery.replay(node, lane, position, read)) is None:
            self._recovery.repeats += sum(row - min(rows) for row in rows) // lanes + len(done)
            before, ledger_writer = self._recovery.ledger(node, lane, position), LedgerWriter()
        merge(ledger, before)
        merge(ledger, ledger_writer.pending)
        return SavedLane(lane, position, ledger)

    def _visit_leaf(self, node: Divisible, lanes: list[SavedLane], numbering: Numbering) -> None:
        first = lanes[0].lane
        route, assignment = first.route, first.assignment
        slices: list[Slice] = []
        hands: list[Hand] = []
        for lane, position, ledger in lanes:
            begun = {each.span: each.number for each in sorted(each for each in ledger if each.route == route)}
            rest = node.unread(lane, position, begun)
            slices += (self._with_entry(slice_, ledger.get(slice_id)) for slice_id, slice_ in rest.slices)
            hands += rest.hands
        remainders, number = self.remainders[route.branches], assignment.number if assignment else 0
        is_first = route.name in first.carryover.joined or not (first.epoch or any(route.laps) or number)
        unmet = unmet_in(assignment, by_default=is_first)
        remainders.append(Remainder(slices, number, route.laps, numbering=numbering, hands=hands, unmet=unmet))
        # Without a repeat above it, a source reads only the first of the passes that were under way.
        for ahead in count(1):
            later = [each.lane.carryover.assignments.get(route.on_lap(ahead).name) for each in lanes]
            if later[0] is None:
                break
            slices = [slice_ for each in later if each for slice_ in each.unread(node.whole_file)]
            hands = [hand for each in later if each for hand in each.hands]
            number, unmet = later[0].number, unmet_in(later[0], by_default=False)
            remainders.append(Remainder(slices, number, route.laps, numbering=numbering, hands=hands, unmet=unmet))

    def _with_entry(self, slice_: Slice, entry: LedgerEntry | None) -> Slice:
        if entry is None and not slice_.has_used_rows:
            return slice_
        entry = entry or NO_ENTRY
        done = Bits.parse(slice_.done).union(entry.done).since(slice_.row)
        tokens = tuple(
            (row, used._replace(size=0) if self._same_functions else used)
            for row, used in sorted(together(dict(slice_.tokens), entry.tokens).items())
            if row >= slice_.row and not done.mask(row, 1)[0]
        )
        begun = entry.begun.since(slice_.row).without(done)
        self.partly_used += begun.without(Bits.of([row for row, _ in tokens])).size
        self.continued += len(tokens)
        reach = max(slice_.reach, stop_of(done, tokens) if slice_.order else entry.reach)
        return slice_.but(done=done.text(), tokens=tokens, reach=reach, row_bytes=entry.row_bytes or slice_.row_bytes)


def unmet_in(assignment: Assignment | None, *, by_default: bool) -> Unmet:
    if assignment is None or assignment.unmet is None:
        return Unmet(is_all=by_default)
    return Unmet.parse(assignment.unmet)


def _anchor_row(position: Position) -> int:
    return cast(CountingAnchor, position["at"])["row"] if position["at"] else 0


def _handed_on(saved: SavedLane) -> Bits:
    """The rows of a stage that numbers them, from its anchor on."""
    return saved.ledger.get(SliceId(saved.lane.route, 0, 0), NO_ENTRY).done.since(_anchor_row(saved.position))


def _owed(most_rows: int, saved: SavedLane, place: Input) -> int:
    """How many more rows the lane would have given to a `take`."""
    lane, share = saved.lane, place.most_rows
    if share is None:
        share = lane.carryover.takes.get(lane.route.name, len(range(lane.share, most_rows, lane.count)))
    return share - _anchor_row(saved.position) - _handed_on(saved).size


def _next_index(saved_lanes: list[SavedLane]) -> int:
    lane = saved_lanes[0].lane
    first = lane.carryover.indices.get(lane.route.into(0).name, 0)
    return first + max(max(_anchor_row(each.position), _handed_on(each).stop) for each in saved_lanes)
