"""A plan as a preview sees it: named sources, a schedule that draws from them, and the stages above."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, cast

from ...core.node import Node
from ...core.sample import Sample
from ...core.size import Size
from ...sources.base import Pinned
from ...stages.counting import run_on
from ...stages.mix.config import MixConfig
from ...stages.mix.schedule import Schedule
from ...stages.pack.base import packings_in

_NO_ROWS = Sample()


class Recipe(NamedTuple):
    sources: Mapping[str, Node]
    schedule: Schedule
    by: Literal["rows", "tokens"]
    max_epochs: Mapping[str, float | None]
    above: Sequence[Node]
    """From the bottom up."""

    @classmethod
    def of(cls, root: Node) -> "Recipe":
        """Without a mix, the one source is all that lies below `repeat` and `pack`."""
        way = [root]
        while len(way[-1].parents) == 1 and not way[-1].parent_names:
            way.append(way[-1].parents[0])
        if way[-1].parent_names:
            config = cast(MixConfig, way[-1].config)
            sources, limits = dict(zip(config.names, way[-1].parents)), dict(zip(config.names, config.max_epochs))
            return cls(sources, Schedule.of(config.schedule), config.by, limits, way[:-1][::-1])
        depth = max(
            (depth + 1 for depth, node in enumerate(way[:-1]) if _repeats(node) or packings_in(node)), default=0
        )
        name = way[-1].source_name
        return cls({name: way[depth]}, Schedule({0: {name: 1}}), "rows", {name: 1}, way[:depth][::-1])

    @property
    def repeats(self) -> float:
        """How often the stages above start the mix again."""
        sizes = [node.size([Size(1)]) for node in self.above if _repeats(node)]
        return math.prod(math.inf if size.is_endless else size.rows for size in sizes)

    def through_stages(self, sample: Sample) -> list[Sample]:
        """The sample, and then what each stage makes of it. Those that only order, repeat or take rows do nothing."""
        samples = [sample]
        for node in self.above:
            given = samples[-1]
            if _changes_rows(node):
                copies = [row.copy() if type(row) is dict else row for row in given.rows]  # a map may change its own
                given = run_on(node.on_scratch(), [replace(given, rows=copies)])
            samples.append(given)
        return samples

    def most_rows(self, samples: Sequence[Sample]) -> float:
        """Those that a `take` above lets through. `samples` is what `through_stages` gave."""
        most = math.inf
        for node, before, after in zip(self.above, samples, samples[1:]):
            if node.links[0].most_rows is not None or isinstance(node, Pinned):
                size = node.size([Size(min(most, 1e18), is_endless=most == math.inf)])
                most = math.inf if size.is_endless else size.rows
            elif _repeats(node) and most < math.inf:
                size = node.size([Size(most)])
                most = math.inf if size.is_endless else size.rows
            elif after.rows:
                most *= len(after.rows) / len(before.rows)
        return most


def _repeats(node: Node) -> bool:
    return node.links[0].has_laps


def _changes_rows(node: Node) -> bool:
    return node.sampled([_NO_ROWS]) is None
