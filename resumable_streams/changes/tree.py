"""Following a plan's nodes down to what the ledger counts as sources."""

from collections.abc import Iterator
from typing import NamedTuple

from ..core.node import Node

Branches = tuple[int, ...]


class Level(NamedTuple):
    """A repeat, or a source's place in a mix."""

    branches: Branches
    times: int | None
    """The most laps that it makes."""


class Counter(NamedTuple):
    """A `take` after a shuffle, or a stage that gives indices, whose count must go on through a change."""

    node: Node
    branches: Branches
    depth: int
    """How many levels are above it."""


class Leaf(NamedTuple):
    node: Node
    branches: Branches = ()
    levels: tuple[Level, ...] = ()
    counters: tuple[Counter, ...] = ()
    """From the top down."""
    is_read_by_all: bool = False
    """Whether every lane reads all of it."""


def leaves_of(root: Node) -> list[Leaf]:
    return list(_leaves(Leaf(root)))


def _leaves(at: Leaf) -> Iterator[Leaf]:
    node = at.node.expansion
    if node.is_leaf:
        yield at._replace(node=node)
        return
    for index, parent in enumerate(node.parents):
        link = node.link(index)
        branches, levels, counters = at.branches, at.levels, at.counters
        if link.numbers_rows:
            counters += (Counter(node, branches, len(levels)),)
        if link.is_branch:
            branches += (index,)
        if link.has_laps:
            levels += (Level(branches, link.most_laps),)
        yield from _leaves(Leaf(parent, branches, levels, counters, at.is_read_by_all or link.is_read_by_all))
