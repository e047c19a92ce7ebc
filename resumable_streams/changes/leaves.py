"""Following a plan's nodes down to what the ledger counts as sources."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ..core.inputs import Link
from ..core.node import Node
from ..sources.base import Divisible

Branches = tuple[int, ...]


class Level(NamedTuple):
    """A repeat, or a source's place in a mix."""

    branches: Branches
    limit: float | None
    """As `Link.most_laps`."""

    @property
    def times(self) -> int | None:
        """The most laps that it begins."""
        return None if self.limit is None else math.ceil(self.limit)


class Counter(NamedTuple):
    """A `take` after a shuffle, or a stage that gives indices, whose count must go on through a change."""

    link: Link
    branches: Branches
    depth: int
    """How many levels are above it."""


class Leaf(NamedTuple):
    node: Divisible
    branches: Branches
    levels: tuple[Level, ...]
    counters: tuple[Counter, ...]
    """From the top down."""
    is_read_by_all: bool
    """Whether every lane reads all of it."""


def leaves_of(root: Node) -> list[Leaf]:
    return list(_leaves(root, (), (), (), False))


def leaves_below(branches: Branches, leaves: Sequence[Leaf]) -> list[Leaf]:
    return [leaf for leaf in leaves if leaf.branches[: len(branches)] == branches]


def _leaves(
    node: Node, branches: Branches, levels: tuple[Level, ...], counters: tuple[Counter, ...], is_read_by_all: bool
) -> Iterator[Leaf]:
    node = node.expansion
    if isinstance(node, Divisible):
        yield Leaf(node, branches, levels, counters, is_read_by_all)
        return
    for index, parent in enumerate(node.parents):
        link = node.links[index]
        counter = (Counter(link, branches, len(levels)),) if link.numbers_rows else ()
        below = (*branches, index) if link.is_branch else branches
        level = (Level(below, link.most_laps),) if link.has_laps else ()
        yield from _leaves(parent, below, levels + level, counters + counter, is_read_by_all or link.is_read_by_all)
