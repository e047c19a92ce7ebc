"""Taking the samples through a plan."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import NamedTuple

from ...core.block import Block, Row
from ...core.config import Config
from ...core.lane import Lane
from ...core.node import Node, Stage, nodes_in, within
from ...core.position import START, Position
from ...errors import ResumableError
from ...sources.files.node import Files
from ...sources.indexed import Indexed
from ...stages.concat import Concat
from ...stages.interleave.node import Interleave
from ...stages.mix.node import Mix
from ...stages.mix.source import Unit
from ...stages.pack.base import Pack
from ...stages.repeat import Repeat
from ...stages.select import Select
from ...stages.shard_by_row import ShardByRow
from ...stages.shuffle import Shuffle
from ...stages.take_in_order import TakeInOrder
from ...stages.tokenize.base import TOKENS
from .sample import Sample, Total
from .sources import Budget, sample_files, sample_items


class Estimate(NamedTuple):
    """Of one epoch. Both counts are `math.inf` for a stream without an end."""

    rows: float
    tokens: float | None
    """None if the rows have no tokens. After `pack` it includes the padding."""
    rows_error: float
    tokens_error: float | None
    """The true count lies this near in about 19 cases of 20, if the sampled places are like the rest."""
    sources: Mapping[str, "Estimate"] = MappingProxyType({})
    """One pass over each source of a mix, by name."""


def estimate(root: Node, lanes: int) -> Estimate:
    sampler = _Sampler(Budget().shared_by(sum(not node.parents for node in nodes_in(root))))
    found = _estimate_of(sampler.sample(root), _token_column(root))
    pack = next((node for node in nodes_in(root) if isinstance(node, Pack)), None)
    if pack and lanes > 1:  # each lane has a last row of its own, which is padded or dropped
        tokens_error = None if found.tokens_error is None else found.tokens_error + lanes * pack.packing.length
        found = found._replace(rows_error=found.rows_error + lanes, tokens_error=tokens_error)
    return found._replace(sources=sampler.sources)


def _token_column(root: Node) -> str:
    for node in nodes_in(root):
        if isinstance(node, (Pack, Mix)):
            return node.packing.column if isinstance(node, Pack) else node.unit.column
    return TOKENS


def _tokens_in(row: Row, column: str) -> int:
    return Unit("rows", column).tokens_in([row])[0]


def _estimate_of(sample: Sample, column: str) -> Estimate:
    def rounded(total: Total) -> Total:
        return (
            Total(math.inf, 0) if sample.is_endless and sample.rows else Total(round(total.value), round(total.error))
        )

    rows = rounded(sample.total())
    rows_error = 0 if sample.known_rows else rows.error
    if not any(isinstance(row, Mapping) and column in row for row in sample.rows):
        return Estimate(rows.value, None, rows_error, None)
    tokens = rounded(sample.total(lambda row: _tokens_in(row, column)))
    return Estimate(rows.value, tokens.value, rows_error, tokens.error)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Given(Node):
    sample: Sample

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return iter([Block(self.sample.rows, self.sample.origins, START, START)])


class _Sampler:
    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self.sources: dict[str, Estimate] = {}

    def sample(self, node: Node) -> Sample:
        if isinstance(node, Files):
            return _selected(sample_files(node, self._budget), *node.config.rows)
        if isinstance(node, Indexed):
            return sample_items(node, self._budget)
        samples = list(map(self.sample, node.parents))
        match node:
            case Mix():
                return self._of_mix(node, samples)
            case Interleave():
                return _of_interleave(node, samples)
            case Concat():
                return Sample.joined(samples)
            case Repeat():
                return samples[0].times(math.inf if node.times is None else max(0, node.times))
            case Select():
                return _selected(samples[0], node.start, node.stop)
            case TakeInOrder():
                return _selected(samples[0], 0, node.count)
            case Shuffle() | ShardByRow():
                return samples[0]
            case Stage():
                return _through(node, samples[0])
        raise ResumableError("estimate() cannot sample concatenate_datasets(axis=1). Estimate one of its sources.")

    def _of_mix(self, node: Mix, samples: list[Sample]) -> Sample:
        def size_of(row: Row) -> float:
            return _tokens_in(row, node.unit.column) if node.unit.by == "tokens" else 1

        limits = {}
        for name, sample, most in zip(node.config.names, samples, node.config.max_epochs):
            self.sources[name] = _estimate_of(sample, node.unit.column)
            limits[name] = math.inf if most is None or sample.is_endless else most * sample.total(size_of).value
        drawn = node.schedule.drawn(limits)
        is_endless = math.inf in drawn.values()
        amounts = node.schedule.at(0) if is_endless else drawn
        resized = [sample.resized(amounts.get(name, 0), size_of) for name, sample in zip(node.config.names, samples)]
        return replace(Sample.mixed(resized), is_endless=is_endless)


def _of_interleave(node: Interleave, samples: list[Sample]) -> Sample:
    drawn = [(sample, weight) for sample, weight in zip(samples, node.config.weights) if weight]
    if node.config.stopping_strategy == "all_exhausted_without_replacement":
        return Sample.mixed([sample for sample, _ in drawn])
    lasts = [math.inf if sample.is_endless else sample.total().value / weight for sample, weight in drawn]
    length = (min if node.config.stopping_strategy == "first_exhausted" else max)(lasts, default=0)
    resized = [sample.resized(weight * (1 if length == math.inf else length)) for sample, weight in drawn]
    return replace(Sample.mixed(resized), is_endless=length == math.inf)


def _selected(sample: Sample, start: int, stop: int | None) -> Sample:
    if stop is None and (sample.is_endless or not start):
        return sample
    size = stop if sample.is_endless else round(sample.total().value)
    first, last = within((0, size), start, stop)
    return replace(sample.resized((last or 0) - first), known_rows=last == stop)


def _through(stage: Stage, sample: Sample) -> Sample:
    rows, origins = stage.on(_Given(config=Config(), sample=sample)).cursor(Lane()).take(1 << 62)
    return replace(sample, rows=rows, origins=origins, known_rows=sample.known_rows and len(rows) == len(sample.rows))
