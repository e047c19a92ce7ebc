"""One lane of `interleave_datasets`: which source gives the next row, and when the lane ends."""

from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, TypedDict

import numpy as np

from ...core.block import Block, Row
from ...core.cursor import Cursor
from ...core.lane import Lane
from ...core.position import START, at
from ...errors import warn
from ...ledger.origins import MixedOrigins, Origin, in_order
from ...randomness import Indices, uniform, uniforms
from ..mixture import SourcePlace
from .config import ALL_EXHAUSTED, FIRST_EXHAUSTED
from .ending import share_left

if TYPE_CHECKING:
    from .node import Interleave


class _OnSeveralLanes(TypedDict, total=False):
    """As in `Ending`."""

    owed: int
    follows: bool


class InterleaveSource(SourcePlace, _OnSeveralLanes):
    rows: int
    """Given in this lap."""
    spent: bool
    """Whether it has been read to its end once."""


class _Led(TypedDict, total=False):
    leader: int
    """As in `Ending`. Without one, the lane applies the stopping strategy to its own shares."""


class InterleaveAnchor(_Led):
    draw: int
    """How many rows the lane has drawn."""
    last: int | None
    """The source of the last of them."""
    sources: list[InterleaveSource]


_MOST_ROWS = 2048  # in a block
UNREAD = InterleaveSource(position=START, lap=0, rows=0, spent=False, closed=False)


class Interleaver:
    """One lane of a mix. A block ends where a source would have to read on, so the order is that of single draws."""

    def __init__(self, mix: "Interleave", lane: Lane, anchor: InterleaveAnchor) -> None:
        self.mix, self.lane, self.first_anchor = mix, lane, anchor
        self.draw, self.last, self.sources = anchor["draw"], anchor["last"], list(anchor["sources"])
        self.key, self.leader = mix.order_key(lane, lane.identity), anchor.get("leader")
        self.lanes = [mix.lane_for(index, lane) for index in range(len(mix.parents))]
        self.cursors: dict[int, Cursor] = {}
        # Earlier weights, which a version-1 state can hold, end at any draw.
        self.draws_blocks = "earlier" not in anchor and "disturbed" not in anchor
        self.empty_laps = [0] * len(self.sources)
        self.use_weights(mix.config.weights)
        if mix.config.by_size and lane.carryover.assignments:
            self.use_weights([size * share_left(each) for size, each in zip(mix.config.weights, self.lanes)])

    def anchor(self) -> InterleaveAnchor:
        anchor = InterleaveAnchor(draw=self.draw, last=self.last, sources=self.sources.copy())
        return anchor if self.leader is None else {**anchor, "leader": self.leader}

    def blocks(self) -> Iterator[Block]:
        self._open()
        position = at(self.first_anchor)
        while (index := self.next_source()) is not None:
            at_hand = {each: self._at_hand(each) for each in self.choices}
            drawn = self._order(at_hand) if self.draws_blocks and at_hand[index] > 1 else np.array([index])
            rows: list[Sequence[Row]] = [()] * len(self.sources)
            origins: list[Sequence[Origin]] = [()] * len(self.sources)
            for each, count in enumerate(np.bincount(drawn).tolist()):
                if count:
                    cursor, source = self.cursors[each], self.sources[each]
                    rows[each], origins[each] = cursor.look(count), cursor.look_at_origins(count)
                    cursor.advance(count)
                    self.sources[each] = {**source, "position": cursor.position(), "rows": source["rows"] + count}
                    if self._pays(source):
                        self.sources[each]["owed"] -= count
                        self.use_weights(self.weights)
            self.draw, self.last = self.draw + len(drawn), int(drawn[-1])
            start, position = position, at(self.anchor())
            yield Block(in_order(rows, drawn.tolist()), MixedOrigins(origins, drawn), start, position)

    def _at_hand(self, index: int) -> int:
        count, source = self.cursors[index].at_hand() if index in self.cursors else 0, self.sources[index]
        return min(count, source["owed"]) if self._pays(source) else count

    def _may_stop(self, source: InterleaveSource) -> bool:
        return source["spent"] or self.mix.config.stopping_strategy == FIRST_EXHAUSTED

    def _pays(self, source: InterleaveSource) -> bool:
        """Whether its rows now count against what it owes."""
        return "owed" in source and self._may_stop(source)

    def _order(self, at_hand: Mapping[int, int]) -> Indices:
        """The sources of the next draws, up to the last row that one has at hand, or before a row that is not."""
        count, choices = min(_MOST_ROWS, sum(at_hand.values())), np.array(self.choices)
        if self.mix.config.in_turn:
            drawn = choices[(self._choose() + np.arange(count)) % len(choices)]
        elif self._draws_by_rows_left:
            return np.array(self._order_by_rows_left(at_hand, count))
        else:
            numbers = uniforms(self.key, self.draw, count) * self.bounds[-1]
            drawn = choices[np.searchsorted(self.bounds[:-1], numbers, side="right")]
        for index, rows in at_hand.items():
            places = np.flatnonzero(drawn == index)
            if len(places) >= max(1, rows):
                drawn = drawn[: places[rows - 1] + 1 if rows else places[0]]
        return np.asarray(drawn)

    def _order_by_rows_left(self, at_hand: Mapping[int, int], count: int) -> list[int]:
        given, rest, order = self._given(), [at_hand[index] for index in self.choices], []
        for number in uniforms(self.key, self.draw, count).tolist():
            place = _place_of(number, self._bounds_after(given))
            if rest[place]:
                order.append(self.choices[place])
                given[place], rest[place] = given[place] + 1, rest[place] - 1
            if not rest[place]:
                break
        return order

    def _open(self) -> None:
        lane = self.lane
        for index in self.choices:
            self._cursor(index)  # starts their downloads together
        if lane.ledger_writer.recovering:  # the ledger needs the blocks in hand of every source
            for index, source in enumerate(self.sources):
                if source["position"] != START and not source["closed"]:
                    self._cursor(index).ready()
        # Found now, an empty share ends the lane before the other sources have given rows out of proportion.
        ends_with_first = self.mix.config.stopping_strategy == FIRST_EXHAUSTED
        is_at_risk = lane.count > 1 and lane.rules.rotates_shares and ends_with_first
        if not self.draw and (is_at_risk or lane.carryover.changes):
            for index in self.choices:
                while not self.sources[index]["closed"] and not self._cursor(index).ready():
                    self._ran_out(index)

    def next_source(self) -> int | None:
        # As in `datasets`, a source counts as exhausted the moment its last row is out.
        if self.last in self.choices and not self._cursor(self.last).ready():
            self._ran_out(self.last)
        while self.choices:
            if self._cursor(index := self.choices[self._choose()]).ready():
                return index
            self._ran_out(index)
        return None

    def _choose(self) -> int:
        """A place in `choices`."""
        if self.mix.config.in_turn:
            return 0 if self.last is None else bisect_right(self.choices, self.last) % len(self.choices)
        bounds = self._bounds_after(self._given()) if self._draws_by_rows_left else self.bounds
        return _place_of(uniform(self.key, self.draw), bounds)

    @property
    def _draws_by_rows_left(self) -> bool:
        return self.mix.config.by_size and self.lane.rules.draws_by_rows_left

    def _given(self) -> list[int]:
        return [self.sources[index]["rows"] for index in self.choices]

    def _bounds_after(self, given: list[int]) -> list[float]:
        lanes, weights = self.lane.count, self.weights
        return list(accumulate([max(1.0, weights[index] / lanes - rows) for index, rows in zip(self.choices, given)]))

    def _cursor(self, index: int) -> Cursor:
        if index not in self.cursors:
            source = self.sources[index]
            lane = self.lanes[index].on_lap(source["lap"])
            self.cursors[index] = self.mix.parents[index].cursor(lane, source["position"])
        return self.cursors[index]

    def _ran_out(self, index: int) -> None:
        source, position, lane = self.sources[index], self.cursors.pop(index).position(), self.lanes[index]
        self.empty_laps[index] = 0 if source["rows"] else self.empty_laps[index] + 1
        is_read_once = self.leader is not None and not source.keys() & {"owed", "follows"}
        repeats = self.mix.config.stopping_strategy == ALL_EXHAUSTED and not is_read_once
        if repeats and not lane.is_source_empty(source["lap"], self.empty_laps[index]):
            self.sources[index] = {**source, **UNREAD, "lap": source["lap"] + 1, "spent": True}
        else:
            spent = source["spent"] or bool(source["rows"]) or lane.count == 1 or lane.rules.rotates_shares
            self.sources[index] = {**source, "position": position, "spent": spent, "closed": True}
            is_made_up_for = self.mix.config.by_size or self.leader is not None
            if not source["rows"] and lane.count > 1 and not is_made_up_for and not lane.laps_under_way:
                self._warn_of_empty_share(index)
        self.use_weights(self.weights)

    def _warn_of_empty_share(self, index: int) -> None:
        ends = self.mix.config.stopping_strategy == FIRST_EXHAUSTED and self.sources[index]["spent"]
        effect = "they end at once and leave the others' rows unread" if ends else "the mix cannot hold its weights"
        warn(
            f"Source {index} of a mix has no rows in some of the {self.lane.count} lanes, so {effect}. If the source "
            'is not empty, use fewer lanes or stopping_strategy="all_exhausted".'
        )

    def use_weights(self, weights: list[float]) -> None:
        """Work out which sources can be drawn. None can once the stopping strategy says that the mix is over."""
        weighted = {index: source for index, source in enumerate(self.sources) if weights[index] > 0}
        if self.leader is not None:
            weighted, over = (
                {index: each for index, each in weighted.items() if not self._is_done(each, self.leader)},
                False,
            )
        elif self.mix.config.stopping_strategy == FIRST_EXHAUSTED:
            over = any(source["spent"] for source in weighted.values())
        else:
            over = all(source["spent"] or source["closed"] for source in weighted.values())
        self.weights = weights
        self.choices = [] if over else [index for index, source in weighted.items() if not source["closed"]]
        self.bounds = list(accumulate(weights[index] for index in self.choices))

    def _is_done(self, source: InterleaveSource, leader: int) -> bool:
        has_given_all = source.get("owed") == 0 or ("follows" in source and self.sources[leader]["closed"])
        return has_given_all and self._may_stop(source)


def _place_of(number: float, bounds: list[float]) -> int:
    return bisect_right(bounds, number * bounds[-1], hi=len(bounds) - 1)
