"""A sample: some rows that stand for all of a node's, in clusters that were read together."""

import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..ledger.origins import Counted, Divided, Numbered, Origin, Part, Place
from ..ledger.route import Route
from ..ledger.slices import SliceId
from .block import Row
from .size import within


class Budget(NamedTuple):
    sampled: float = 16e6
    """Bytes of files whose rows go through the stages."""
    fetched: float = 32e6
    """No further place is opened after this. A row group, for one, can be much larger than what is used of it."""
    rows: float = 300_000

    def shared_by(self, sources: float) -> "Budget":
        return Budget(*(each / sources for each in self))


class Cluster(NamedTuple):
    source: object
    size: float
    """Its bytes, or its rows where the source's number of rows is known."""
    weight: float
    """How many rows each of its rows stands for."""
    unread: float
    """The share of the source that is in no cluster."""


class Total(NamedTuple):
    value: float
    error: float


@dataclass(frozen=True)
class Sample:
    """Here two rows were found in 100 of a source's 1,000 bytes:

    >>> Sample.of([(["a", "bcd"], 100)], whole=1000).total(len).value
    40.0
    """

    rows: list[Row] = field(default_factory=list)
    origins: list[Origin] = field(default_factory=list)
    clusters: Mapping[Place, Cluster] = field(default_factory=dict)
    is_endless: bool = False
    """Then the weights give only the proportions."""
    known_rows: bool = False
    """Whether the number of rows is certain, as after a `take`."""

    @classmethod
    def of(cls, parts: Sequence[tuple[list[Row], float]], whole: float) -> "Sample":
        """From the clusters of one source, each with its size, and the size of the source."""
        source, read = object(), sum(size for _, size in parts)
        places = [Place(SliceId(Route(), 0, 0), 0, offsets=range(len(rows)), file="a sample") for rows, _ in parts]
        weight, unread = (whole / read, max(0.0, 1 - read / whole)) if read else (0.0, 0.0)
        return cls(
            [row for rows, _ in parts for row in rows],
            [(place, index) for place, (rows, _) in zip(places, parts) for index in range(len(rows))],
            {place: Cluster(source, size, weight, unread) for place, (_, size) in zip(places, parts)},
        )

    @classmethod
    def joined(cls, samples: Sequence["Sample"]) -> "Sample":
        return cls(
            [row for each in samples for row in each.rows],
            [origin for each in samples for origin in each.origins],
            {place: cluster for each in samples for place, cluster in each.clusters.items()},
            any(each.is_endless for each in samples),
        )

    @classmethod
    def mixed(cls, samples: Sequence["Sample"]) -> "Sample":
        """Like `joined`, with each one's rows spread over the whole. How well rows pack depends on their neighbours."""
        whole = cls.joined(samples)
        places = [index / len(each.rows) for each in samples for index in range(len(each.rows))]
        order = sorted(range(len(places)), key=places.__getitem__)
        return replace(whole, rows=[whole.rows[i] for i in order], origins=[whole.origins[i] for i in order])

    def times(self, factor: float) -> "Sample":
        if factor == math.inf:
            return replace(self, is_endless=bool(self.rows))
        return replace(
            self, clusters={at: each._replace(weight=each.weight * factor) for at, each in self.clusters.items()}
        )

    def resized(self, amount: float, size_of: Callable[[Row], float] = lambda row: 1) -> "Sample":
        """With the same proportions, and `amount` in all."""
        size = self.total(size_of).value
        return replace(self, is_endless=False).times(amount / size if size else 0)

    def selected(self, start: int, stop: int | None) -> "Sample":
        """For `take` and `skip`. Any rows are taken to be like those."""
        if stop is None and (self.is_endless or not start):
            return self
        size = stop if self.is_endless else round(self.total().value)
        first, last = within((0, size), start, stop)
        return replace(self.resized((last or 0) - first), known_rows=last == stop)

    def total(self, size_of: Callable[[Row], float] = lambda row: 1) -> Total:
        """The error is two standard errors, from how much the clusters of each source differ for their size."""
        sums: dict[Place, float] = defaultdict(float)
        known: dict[Divided, Mapping[Place, float]] = {}
        for row, origin in zip(self.rows, self.origins):
            size = size_of(row)
            for place, share in _shares(origin, known).items():
                sums[place] += size * share * self.clusters[place].weight
        by_source: dict[object, list[Place]] = defaultdict(list)
        for place, cluster in self.clusters.items():
            by_source[cluster.source].append(place)
        variances = (_variance([(sums[at], self.clusters[at]) for at in places]) for places in by_source.values())
        return Total(sum(sums.values()), 2 * math.sqrt(sum(variances)))


def _variance(clusters: list[tuple[float, Cluster]]) -> float:
    total, count, unread = sum(value for value, _ in clusters), len(clusters), clusters[0][1].unread
    if count == 1:  # nothing tells how the rest differs
        return unread * (total / 4) ** 2
    ratio = total / (sum(each.size for _, each in clusters) or 1)
    return unread * count / (count - 1) * sum((value - ratio * each.size) ** 2 for value, each in clusters)


def _shares(origin: Origin, known: dict[Divided, Mapping[Place, float]]) -> Mapping[Place, float]:
    """How much of a row was made from each cluster."""
    if isinstance(origin, (Counted, Numbered)):
        return _shares(origin.inner, known)
    if isinstance(origin, Part):
        if origin.whole not in known:
            known[origin.whole] = _shares(origin.whole.origin, known)
        return known[origin.whole]
    if not isinstance(origin, list):
        return {origin[0]: 1.0}
    sizes = [each.size if isinstance(each, Part) else 1 for each in origin]
    shares, whole = defaultdict[Place, float](float), sum(sizes)
    for each, size in zip(origin, sizes):
        for place, share in _shares(each, known).items():
            shares[place] += share * size / whole
    return shares
