"""One lane of `rs.mix`. The next row is from the source that is furthest behind its share.

Each source's share accrues at the weight in force, so a change of weights causes no burst. The lane never sees the
job's step. It follows the schedule at its own count times the number of lanes.
"""

from collections.abc import Iterator
from itertools import accumulate
from typing import TypedDict

import numpy as np

from ...core.block import Block
from ...core.position import at
from ...ledger.counters import CountedOrigins, Marks
from ...ledger.origins import MixedOrigins, in_order
from ...randomness import Indices
from .schedule import Phase, Schedule
from .source import MixSource, SourceAnchor


class MixAnchor(TypedDict):
    count: float
    """The job's count of rows or tokens, as this lane takes it to be."""
    since: float
    """The count at which the weights last changed."""
    sources: list[SourceAnchor]


class Mixer:
    """It gives the same order however its rows are cut into blocks."""

    def __init__(
        self, schedule: Schedule, sources: list[MixSource], lanes: int, anchor: MixAnchor, most_tokens: float
    ) -> None:
        """A block ends once it has `most_tokens`."""
        self._most_tokens = most_tokens
        self._schedule, self._sources, self._lanes, self._first_anchor = schedule, sources, lanes, anchor
        self._count, self._since = anchor["count"], anchor["since"]
        self._phase = self._present_phase()
        for source in self._weighted():
            source.open()  # starts their downloads together

    def blocks(self) -> Iterator[Block]:
        position = at(self._first_anchor)
        while sources := self._ready_sources():
            drawn, tokens = self._order(sources)
            counts, order = np.bincount(drawn, minlength=len(sources)).tolist(), drawn.tolist()
            rows, origins = zip(*(source.take(count) for source, count in zip(sources, counts)))
            marks = Marks([source.counter for source in sources], drawn, tokens)
            start, position = position, at(self._anchor())
            yield Block(in_order(rows, order), CountedOrigins(MixedOrigins(origins, drawn), marks), start, position)
        yield Block([], [], position, at(self._anchor()))

    def _anchor(self) -> MixAnchor:
        return MixAnchor(count=self._count, since=self._since, sources=[each.anchor() for each in self._sources])

    def _present_phase(self) -> Phase:
        return self._schedule.phase(self._since, [each.name for each in self._sources if not each.has_left])

    def _weighted(self) -> list[MixSource]:
        return [each for each in self._sources if each.name in self._phase.weights]

    def _ready_sources(self) -> list[MixSource]:
        """Those that have weight now, each with rows at hand. None at the end."""
        while True:
            while self._count >= self._phase.stop:
                self._change_weights(self._phase.stop)
            sources = self._weighted()
            if all(source.look() for source in sources):
                return sources
            self._change_weights(self._count)

    def _change_weights(self, count: float) -> None:
        for source in self._weighted():
            source.ahead -= self._phase.weights[source.name] * (count - self._since) / self._lanes
        self._since = count
        self._phase = self._present_phase()

    def _order(self, sources: list[MixSource]) -> tuple[Indices, Indices]:
        """The source and the tokens of each row of the next block. This moves the count to the block's end."""
        due = [each.due(self._phase.weights[each.name]) for each in sources]
        lengths = [len(each) for each in due]
        by_turn = np.argsort(np.concatenate(due), kind="stable")
        # The order is known up to the last row at hand of the source that runs out of those first.
        is_last = np.zeros(len(by_turn), bool)
        is_last[[stop - 1 for stop in accumulate(lengths)]] = True
        by_turn = by_turn[: is_last[by_turn].argmax() + 1]
        tokens = np.concatenate([each.tokens for each in sources])[by_turn]
        sizes = np.concatenate([each.sizes for each in sources])[by_turn]
        counts = np.concatenate(([self._count], sizes * self._lanes)).cumsum()
        in_phase, in_budget = counts.searchsorted(self._phase.stop), tokens.cumsum().searchsorted(self._most_tokens) + 1
        length = min(len(by_turn), int(in_phase), int(in_budget))
        self._count = float(counts[length])
        return np.arange(len(sources)).repeat(lengths)[by_turn[:length]], tokens[:length]
