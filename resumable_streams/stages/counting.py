"""Counting a node's rows: roughly, from a sample that goes through its stages, and exactly, lane by lane."""

import math
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from ..core.block import Block
from ..core.config import Config
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import START, Position
from ..core.rebuilding import Rebuilding
from ..core.round_robin import ENDLESS, shares_of
from ..core.sample import Budget, Sample
from ..errors import ResumableError
from ..ledger.assignments import NOTHING
from ..ledger.writer import LedgerWriter
from ..sources.base import Source, sources_in
from .shuffle import Shuffle, keeps_each_row

MOST_ROWS_COUNTED = 100_000
_MOST_LANES_COUNTED = 256


def sample_of(node: Node, budget: Budget, note: Callable[[Node, list[Sample]], None] = lambda *_: None) -> Sample:
    """`note` is told each stage, with the samples of its parents."""
    if isinstance(node, Source):
        return node.sample(budget)
    samples = [sample_of(parent, budget, note) for parent in node.parents]
    note(node, samples)
    return node.sampled(samples) or run_on(node, samples)


def run_on(node: Node, samples: list[Sample]) -> Sample:
    """Each row that comes out has the weight of those that it was made from."""
    parents = tuple(_Given(config=Config(), given=sample) for sample in samples)
    rows, origins = replace(node, parents=parents).cursor(Lane()).take(sys.maxsize)
    whole = Sample.joined(samples)
    known_rows = all(each.known_rows for each in samples) and len(rows) == len(whole.rows)
    return replace(whole, rows=rows, origins=origins, known_rows=known_rows)


@dataclass(frozen=True, kw_only=True, eq=False)
class _Given(Node):
    given: Sample

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return iter([Block(self.given.rows, self.given.origins, START, START)])


def estimated_rows(node: Node) -> float | None:
    """Exact for small data. None if no sample can tell, as for a long generator."""
    while keeps_each_row(node) or isinstance(node, Shuffle):
        (node,) = node.parents
    if node.known_size.is_endless or node.known_size.is_exact:
        return math.inf if node.known_size.is_endless else node.known_size.rows
    try:
        return round(sample_of(node.on_scratch(), Budget().shared_by(len(sources_in(node)))).total().value)
    except ResumableError:  # if that is damage, reading will report it
        return None


def is_cheap_to_count(rows: float, lanes: int) -> bool:
    return rows <= MOST_ROWS_COUNTED and lanes <= _MOST_LANES_COUNTED


def equal_share(rows: int, lane: Lane) -> int:
    return len(range(lane.index, rows, lane.count))


def counted_share(node: Node, rows: int, lane: Lane) -> int:
    """How many of the job's first `rows` rows of `node` are this lane's. Each process reads them to find out."""
    return _shares(node, rows, replace(lane, index=0))[lane.index]


@lru_cache(maxsize=64)
def _shares(node: Node, rows: int, first: Lane) -> list[int]:
    """Lanes are taken for endless until reading shows that one ends before its share."""
    lanes, node = first.count, node.on_scratch()
    sizes, passed, positions = np.full(lanes, ENDLESS), [0] * lanes, [START] * lanes
    while True:
        shares: list[int] = shares_of(rows, sizes, 0)[0].tolist()
        if shares == passed or lanes == 1:
            return shares
        for index in (index for index in range(lanes) if shares[index] > passed[index]):
            lane = replace(first, index=index, rebuilding=Rebuilding(), ledger_writer=LedgerWriter(), carryover=NOTHING)
            positions[index], count = node.advance(lane, positions[index], shares[index] - passed[index])
            passed[index] += count
            if passed[index] < shares[index]:
                sizes[index] = passed[index]
