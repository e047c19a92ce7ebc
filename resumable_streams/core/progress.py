"""What lanes have read and handed on, as numbers that add up over lanes and ranks."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Literal, NamedTuple

from ..ledger.counters import INNER_SOURCE, NONE, SOURCE, Counters, total
from ..ledger.route import Route

if TYPE_CHECKING:
    from .node import Node

Measure = Literal["lap", "read", "read_before", "rows", "skipped", "numbered", "dropped", "bad_rows", "bad_files"]
"""`read` counts the bytes or items of the pass under way, of which `read_before` came before the last change. `rows`
counts the rows since that change, and `skipped` those beyond a source's low-water marks. `numbered` counts the rows of
a stage that numbers them, and `dropped` tokens."""
Measures = Mapping[Measure, float]
Key = tuple[Measure, tuple[int, ...], int]
"""With the branches that lead to a node, and the number of mixes and repeats above it."""


class Counts(NamedTuple):
    measures: dict[Key, float]
    counters: Counters

    def below(self, measure: Measure, branches: tuple[int, ...] = ()) -> float:
        """The sum over all nodes that these branches lead to."""
        items = self.measures.items()
        return sum(value for (name, path, _), value in items if name == measure and path[: len(branches)] == branches)


def key_at(measure: Measure, route: Route) -> Key:
    return measure, route.branches, len(route.laps)


def summed(several: Iterable[Counts]) -> Counts:
    parts = list(several)
    measures: dict[Key, float] = defaultdict(float)
    for each in parts:
        for key, value in each.measures.items():
            measures[key] += value
    return Counts(dict(measures), total(each.counters for each in parts))


@dataclass(frozen=True)
class Reached:
    """The job's counts, as one node of the plan sees them. `Node.share` turns them into a share of its pass."""

    counts: Counts
    lanes: int
    has_run_out: bool
    """Whether the stream has ended, and not through a `take`."""
    route: Route = field(default=Route())
    """Only the number of its laps counts."""
    epochs: dict[str, float] = field(default_factory=dict)
    """A mix enters here how many passes it has made over each source."""

    def get(self, measure: Measure) -> float:
        return self.counts.measures.get(key_at(measure, self.route), 0.0)

    def given(self, name: str) -> tuple[float, float]:
        """A named source's rows and tokens."""
        counters = self.counts.counters
        return counters.get(SOURCE + name) or counters.get(INNER_SOURCE + name, NONE)

    def in_parent(self, node: "Node", index: int) -> "Reached":
        return replace(self, route=node.links[index].route(self.route, index, lap=0))

    def passes(self, node: "Node") -> list[float]:
        """How many passes `node` has made over each parent, such as 2.5."""
        passes = []
        for index, parent in enumerate(node.parents):
            below = self.in_parent(node, index)
            laps = below.get("lap") / self.lanes if node.links[index].has_laps else 0
            passes.append(laps + parent.share(below))
        return passes


def mean(values: Sequence[float], weights: Sequence[float]) -> float:
    if not any(weights):
        return 1.0
    return sum(value * weight for value, weight in zip(values, weights)) / sum(weights)
