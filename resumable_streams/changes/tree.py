"""Following a plan's nodes down to what the ledger counts as sources."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from ..core.lane import Lane
from ..core.node import Node
from ..core.position import START, Position, StageAnchor
from ..stages.concat import Concat, ConcatAnchor
from ..stages.convert import Convert
from ..stages.mixture import Mixture, places_in
from ..stages.repeat import Repeat, RepeatAnchor
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..stages.take_in_order import TakeInOrder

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

    @property
    def is_read_by_all(self) -> bool:
        """Whether every lane reads all of it."""
        return any(isinstance(each.node, ShardByRow) for each in self.counters)


def is_leaf(node: Node) -> bool:
    return (
        node.keeps_numbers
        if isinstance(node, ShardByRow)
        else not node.parents and not isinstance(node, (Mixture, Concat))
    )


def running(node: Node) -> Node:
    """The node that has this node's positions."""
    while isinstance(node, (Convert, Select)):
        node = node.expansion if isinstance(node, Select) else node.parent
    return node


def leaves_of(root: Node) -> list[Leaf]:
    return list(_leaves(Leaf(root)))


def _leaves(at: Leaf) -> Iterator[Leaf]:
    node = running(at.node)
    if is_leaf(node):
        yield at._replace(node=node)
        return
    for index, parent in enumerate(node.parents):
        _, branches, levels, counters = at
        if isinstance(node, (ShardByRow, TakeInOrder)):
            counters += (Counter(node, branches, len(levels)),)
        if isinstance(node, (Mixture, Concat, ShardByRow, TakeInOrder)):
            branches += (index,)
        if isinstance(node, (Mixture, Repeat)):
            levels += (Level(branches, node.times if isinstance(node, Repeat) else node.most_laps(index)),)
        yield from _leaves(Leaf(parent, branches, levels, counters))


class Below(NamedTuple):
    """Where a lane stands in one parent of a node."""

    lane: Lane
    position: Position
    lap: int | None = None
    """For a mix or a repeat. `lane` is not on it yet."""
    goes_on: bool = True
    """Whether the lane will make later laps."""


def below(node: Node, lane: Lane, position: Position) -> list[Below]:
    """One for each parent."""
    anchor = position["at"]
    if isinstance(node, Mixture):
        lane = node.lane_below(lane)
        sources = places_in(anchor) if anchor else node.first_places(lane)
        return [
            Below(node.lane_for(index, lane), each["position"], each["lap"], not each["closed"])
            for index, each in enumerate(sources)
        ]
    if isinstance(node, Concat):
        positions = cast(ConcatAnchor, anchor)["sources"] if anchor else [START] * len(node.parents)
        return [Below(node.lane_for(index, lane), each) for index, each in enumerate(positions)]
    inner = cast(StageAnchor, anchor)["parent"] if anchor else START
    if isinstance(node, Repeat):
        lap = cast(RepeatAnchor, anchor)["lap"] if anchor else lane.inherited_laps.start
        return [Below(node.lane_below(lane), inner, lap)]
    if isinstance(node, ShardByRow):
        return [Below(node.lane_below(lane, node.portions(lane)[0]), inner)]
    return [Below(node.lane_below(lane) if isinstance(node, TakeInOrder) else lane, inner)]
