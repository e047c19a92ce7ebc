"""One lane of `rs.mix`. The next row is from the source that is furthest behind its share.

Each source's share accrues at the weight in force, so a change of weights causes no burst. The lane never sees the
job's step. It follows the schedule at its own count times the number of lanes.
"""

import heapq
import math
from collections import deque
from collections.abc import Iterator
from itertools import accumulate
from typing import TypedDict

import numpy as np
import numpy.typing as npt

from ...core.block import Block
from ...core.position import at
from ...core.steering import Probe
from ...ledger.counters import CountedOrigins, Marks
from ...ledger.origins import MixedOrigins, in_order
from ...randomness import Indices
from .schedule import SteeredSchedule
from .source import UNKNOWN, MixSource, SourceAnchor

AT_ONCE = 16
"""A block has rows of at most so many sources. A mix of no more opens all at its start."""


class MixAnchor(TypedDict):
    count: float
    """The job's count of rows or tokens, as this lane takes it to be."""
    since: float
    """The count at which the weights last changed."""
    sources: list[SourceAnchor]


_Turn = tuple[float, int]
"""When a source's next row is due, and the source's index. The earliest goes first."""
_Counts = npt.NDArray[np.float64]
_NEVER: _Turn = (math.inf, 0)


class Mixer:
    """It gives the same order however its rows are cut into blocks.

    The sources wait in a heap, and a block is drawn from the first few. So a row costs as much among 1,000 sources as
    among 20, and a source is opened only when it is near its turn.
    """

    def __init__(
        self, schedule: SteeredSchedule, sources: list[MixSource], lanes: int, anchor: MixAnchor, most_tokens: float
    ) -> None:
        """A block ends once it has `most_tokens`."""
        self._most_tokens = most_tokens
        self._schedule, self._sources, self._lanes, self._first_anchor = schedule, sources, lanes, anchor
        self._count, self._since, self._anchors = anchor["count"], anchor["since"], list(anchor["sources"])
        self._width = AT_ONCE
        """How many sources the next block is drawn from. Fewer while their rows at hand allow only short blocks."""
        self._start_phase()
        self._open_ahead(AT_ONCE)

    def blocks(self, probe: Probe | None) -> Iterator[Block]:
        position = at(self._first_anchor)
        if probe:
            probe.count = self._count
        for source in self._sources:
            source.rebuild_for_the_ledger()
        while indices := self._ready_sources():
            sources = [self._sources[index] for index in indices]
            drawn, tokens, reached = self._order(sources, indices)
            counts, order = np.bincount(drawn, minlength=len(sources)).tolist(), drawn.tolist()
            rows, origins = zip(*(source.take(count) for source, count in zip(sources, counts)))
            for index, source in zip(indices, sources):
                self._anchors[index] = source.anchor()
                heapq.heappush(self._heap, self._turn(index))
            if len(self._sources) > AT_ONCE:
                self._width = min(AT_ONCE, len(order) + 1)
            if order:
                marks = Marks([source.counter for source in sources], drawn, tokens)
                start, position = position, at(self._anchor())
                block = Block(
                    in_order(rows, order), CountedOrigins(MixedOrigins(origins, drawn), marks), start, position
                )
                yield from _singly(block, reached, probe) if probe else [block]
        yield Block([], [], position, at(self._anchor()))

    def _anchor(self) -> MixAnchor:
        return MixAnchor(count=self._count, since=self._since, sources=self._anchors.copy())

    def _turn(self, index: int) -> _Turn:
        source = self._sources[index]
        return source.next_due(self._phase.weights[source.name]), index

    def _start_phase(self) -> None:
        self._phase = self._schedule.phase(self._since, {each.name for each in self._sources if not each.has_left})
        weighted = (index for index, each in enumerate(self._sources) if each.name in self._phase.weights)
        self._heap = sorted(map(self._turn, weighted))
        self._unopened = deque(self._sources[index] for _, index in self._heap if not self._sources[index].is_open)

    def _open_ahead(self, count: int) -> None:
        """Start the downloads of the sources that are due next."""
        for _ in range(min(count, len(self._unopened))):
            self._unopened.popleft().open()

    def _ready_sources(self) -> list[int]:
        """Those that are due first, off the heap and each with rows at hand. None at the end."""
        while True:
            while self._count >= self._phase.stop:
                self._change_weights(self._phase.stop)
            indices = self._first_due()
            self._open_ahead(sum(not self._sources[index].has_looked for index in indices))
            if all(self._sources[index].look() for index in indices):
                return indices
            self._change_weights(self._count)

    def _first_due(self) -> list[int]:
        """A source may turn out to have ended, which changes the weights. That must show at a fixed place in the order:
        right after its last row, or for one that waits, at its turn."""
        heap, indices = self._heap, list[int]()
        while heap:
            due, index = heap[0]
            if due > UNKNOWN and indices and (len(indices) >= self._width or self._sources[index].waits):
                break
            indices.append(heapq.heappop(heap)[1])
        return sorted(indices)

    def _change_weights(self, count: float) -> None:
        for source in self._sources:
            source.ahead -= self._phase.weights.get(source.name, 0) * (count - self._since) / self._lanes
        self._since, self._anchors = count, [each.anchor() for each in self._sources]
        self._start_phase()

    def _order(self, sources: list[MixSource], indices: list[int]) -> tuple[Indices, Indices, _Counts]:
        """For each row of the next block: its source, its tokens and the count after it. This moves the count on."""
        due = [each.due(self._phase.weights[each.name]) for each in sources]
        horizon, next_index = self._heap[0] if self._heap else _NEVER
        before_the_others = sum(
            int(each.searchsorted(horizon, "right" if index < next_index else "left"))
            for each, index in zip(due, indices if self._heap else ())
        )
        lengths = [len(each) for each in due]
        by_turn = np.argsort(np.concatenate(due), kind="stable")
        # The order is known up to the last row at hand of the source that runs out of those first.
        _, last = min((each[-1], stop - 1) for each, stop in zip(due, accumulate(lengths)))
        by_turn = by_turn[: (by_turn == last).argmax() + 1]
        tokens = np.concatenate([each.tokens for each in sources])[by_turn]
        sizes = np.concatenate([each.sizes for each in sources])[by_turn]
        counts = np.concatenate(([self._count], sizes * self._lanes)).cumsum()
        in_phase, in_budget = counts.searchsorted(self._phase.stop), tokens.cumsum().searchsorted(self._most_tokens) + 1
        length = min(len(by_turn), int(in_phase), int(in_budget), before_the_others if self._heap else len(by_turn))
        self._count = float(counts[length])
        return np.arange(len(sources)).repeat(lengths)[by_turn[:length]], tokens[:length], counts[1 : length + 1]


def _singly(block: Block, reached: _Counts, probe: Probe) -> Iterator[Block]:
    for row, count in zip(block.slices(1), reached.tolist()):
        probe.count = count
        yield row
