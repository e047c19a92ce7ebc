"""Dividing a lane's memory among the sources of a mix, by their weights."""

from collections.abc import Sequence

from ...core.node import Node, nodes_in
from ...core.shuffling import MemoryPart
from ...sources.base import sources_in
from ..shuffle import ShuffleConfig

BUDGET = MemoryPart(rows=40_000, streams=128)
"""With rows of 3 KB, about 130 MB in windows, and 1 to 4 MB for each open slice."""
_FLOOR = MemoryPart(rows=128, streams=1)


def parts_of(sources: Sequence[Node], weights: Sequence[float], budget: MemoryPart) -> list[MemoryPart] | None:
    """None if all can have what they ask for. No budget is less than what one source asks for."""
    configs = [[node.config for node in nodes_in(source)] for source in sources]
    windows = [max((each.buffer_size for each in own if isinstance(each, ShuffleConfig)), default=0) for own in configs]
    streams = [sum(each.span_count for each in sources_in(source)) for source in sources]
    if budget == BUDGET:
        budget = MemoryPart(max(budget.rows, *windows), max(budget.streams, *streams))
    if sum(windows) <= budget.rows and sum(streams) <= budget.streams:
        return None
    rows = _divided(budget.rows, windows, weights, _FLOOR.rows)
    return list(map(MemoryPart, rows, _divided(budget.streams, streams, weights, _FLOOR.streams)))


def _divided(budget: int, wanted: Sequence[int], weights: Sequence[float], floor: int) -> list[int]:
    """What a source does not need goes to the others.

    >>> _divided(1000, wanted=[500, 900, 900], weights=[8, 1.99, 0.01], floor=10)
    [500, 497, 10]
    """
    parts, weight_left = [floor] * len(wanted), sum(weights)
    drawn = (index for index, weight in enumerate(weights) if weight)
    for index in sorted(drawn, key=lambda index: wanted[index] / weights[index]):
        due = min(wanted[index], int(budget * weights[index] / max(weight_left, weights[index])))
        parts[index], budget, weight_left = max(floor, due), budget - due, weight_left - weights[index]
    return parts
