"""One lane of `rs.mix`. The next row is from the source that is furthest behind its share.

Each source's share accrues at the weight in force, so a change of weights causes no burst. The lane never sees the
job's step. It follows the schedule at its own count times the number of lanes.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from typing import TypedDict, TypeVar

from ..core.block import Block
from ..core.position import at
from .mix_source import MixSource, SourceAnchor
from .schedule import Phase, Schedule

T = TypeVar("T")
_BLOCK_TOKENS = 8192  # a resume tokenizes the used part of one block again


class MixAnchor(TypedDict):
    count: float
    """The job's count of rows or tokens, as this lane takes it to be."""
    since: float
    """The count at which the weights last changed."""
    sources: list[SourceAnchor]


class Mixer:
    """It gives the same order however its rows are cut into blocks."""

    def __init__(self, schedule: Schedule, sources: list[MixSource], lanes: int, anchor: MixAnchor) -> None:
        self._schedule, self._sources, self._lanes, self._first_anchor = schedule, sources, lanes, anchor
        self._count, self._since = anchor["count"], anchor["since"]
        self._phase = self._present_phase()
        for source in self._weighted():
            source.open()  # starts their downloads together

    def blocks(self) -> Iterator[Block]:
        position = at(self._first_anchor)
        while sources := self._ready_sources():
            order = self._order(sources)
            rows, origins = zip(*(source.take(order.count(index)) for index, source in enumerate(sources)))
            start, position = position, at(self._anchor())
            yield Block(_in_order(rows, order), _in_order(origins, order), start, position)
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

    def _order(self, sources: list[MixSource]) -> list[int]:
        """The source of each row of the next block. This moves the count to the block's end."""
        turns = [list(zip(each.due(self._phase.weights[each.name]), repeat(i))) for i, each in enumerate(sources)]
        # The order is known up to the last row at hand of the source that runs out of those first.
        merged, last_known = sorted(turn for each in turns for turn in each), min(each[-1] for each in turns)
        order = [index for _, index in merged[: bisect_right(merged, last_known)]]
        sizes = _in_order([iter(each.sizes) for each in sources], order)
        counts = list(accumulate((size * self._lanes for size in sizes), initial=self._count))
        tokens = list(accumulate(_in_order([iter(each.tokens) for each in sources], order), initial=0))
        length = min(len(order), bisect_left(counts, self._phase.stop), bisect_left(tokens, _BLOCK_TOKENS))
        self._count = counts[length]
        return order[:length]


def _in_order(parts: Sequence[Iterator[T]], order: list[int]) -> list[T]:
    return list(map(next, map(parts.__getitem__, order)))
