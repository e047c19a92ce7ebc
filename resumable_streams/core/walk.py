"""Following a lane's position down a plan. The plan may be a saved one, since nothing here reads a row."""

from typing import NamedTuple

from ..ledger.route import Route
from .inputs import Input
from .lane import Lane
from .node import Node
from .position import START, Mark, Position

_AT_START = Mark()


class Visit(NamedTuple):
    node: Node
    position: Position
    route: Route
    part: float
    """How much of the reading there is this lane's. Where 8 lanes all read the same rows, it is an eighth."""


def walk(root: Node, position: Position) -> list[Visit]:
    """The position in `root`, and then those in all the nodes below it that have begun.

    >>> root = rs.resumable([{"n": 1}, {"n": 2}]).repeat(2).run.plan.root
    >>> cursor = root.cursor(Lane())
    >>> _ = cursor.take(3)
    >>> [(visit.node.kind, visit.route.name) for visit in walk(root, cursor.position())]
    [('repeat', '/'), ('indexed', '/1')]
    """
    visits: list[Visit] = []
    _walk(Visit(root.expansion, position, Route(), 1.0), visits)
    return visits


def _walk(visit: Visit, visits: list[Visit]) -> None:
    visits.append(visit)
    node, position, route, part = visit
    if position["at"] and node.parents:
        for index, each in enumerate(node.inputs(position["at"])):
            below = node.links[index].route(route, index, each.lap)
            _walk(Visit(node.parents[index].expansion, each.position, below, part / each.readers), visits)


def step_down(node: Node, lane: Lane, position: Position) -> list[tuple[Lane, Input]]:
    """One step of a walk that needs lanes: for each parent, the lane before it is put on its lap, and its place."""
    lanes = [node.lane_for(index, lane) for index in range(len(node.parents))]
    if position["at"]:
        return list(zip(lanes, node.inputs(position["at"])))
    return [(below, Input(START, below.laps_under_way.start)) for below in lanes]


class LowWater:
    """A lane's low-water marks: in each span, the row before which all rows are done."""

    def __init__(self, root: Node, position: Position) -> None:
        self._laps: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._marks: dict[tuple[Route, int], Mark] = {}
        for node, inner, route, _ in walk(root, position):
            self._laps[route.branches] = route.laps
            if inner["at"]:
                for span, mark in node.marks(inner["at"]).items():
                    self._marks[route, span] = mark

    def is_past(self, route: Route) -> bool:
        """Whether the lane has gone on to a later lap."""
        for depth in range(len(route.branches) + 1 if route.laps else 0):
            laps = self._laps.get(route.branches[:depth], ())
            if route.laps[: len(laps)] < laps:
                return True
        return False

    def mark(self, route: Route, span: int) -> Mark:
        return self._marks.get((route, span), _AT_START)
