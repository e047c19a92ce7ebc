"""Reading a lane's position without the stream, by walking it beside the plan that the state describes."""

from typing import NamedTuple, cast

from ..core.description import Description
from ..core.position import Position, StageAnchor
from ..ledger.route import Route
from ..sources.files.anchor import FilesAnchor, span_number
from ..sources.files.node import Files
from ..sources.files.span_reader import SpanAnchor
from ..sources.indexed import Indexed, IndexedAnchor, next_row
from ..stages.concat import Concat, ConcatAnchor
from ..stages.convert import Convert
from ..stages.interleave.node import Interleave
from ..stages.mix.node import Mix
from ..stages.mixture import places_in
from ..stages.repeat import Repeat, RepeatAnchor
from ..stages.select import Select, layout_of
from ..stages.shard_by_row import ShardByRow, ShardByRowAnchor
from ..stages.take_in_order import TakeInOrder
from ..stages.tokenize.base import Tokenize
from ..stages.zip import Zip, ZipAnchor

SPAN = "span"  # the kind of a position in one of the spans of a source's files


class Visit(NamedTuple):
    kind: str
    position: Position
    part: float = 1.0
    """How much of the reading there is this lane's. Where 8 lanes all read the same rows, it is an eighth."""
    route: Route = Route()
    span: int = 0


def walk_position(node: Description, position: Position) -> list[Visit]:
    """The position of `node`, and then those of all the nodes below it that have begun."""
    visits: list[Visit] = []
    _walk(node, position, 1.0, Route(), visits)
    return visits


def _walk(node: Description, position: Position, part: float, route: Route, visits: list[Visit]) -> None:
    while node["kind"] in (Convert.kind, Tokenize.kind, Select.kind):  # these have the position of what they run
        node = layout_of(node) if node["kind"] == Select.kind else node["from"][0]
    kind, anchor = node["kind"], position["at"]
    visits.append(Visit(kind, position, part, route))
    if not anchor or kind == Indexed.kind:
        return
    if kind == Files.kind:
        files = cast(FilesAnchor, anchor)
        visits += [Visit(SPAN, each, part, route, -1) for each in files.get("past", [])]
        first = span_number(files.get("generation", 0), 0)
        visits += [Visit(SPAN, each, part, route, span) for span, each in enumerate(files["streams"], first)]
        return
    if kind == ShardByRow.kind:
        part /= cast(ShardByRowAnchor, anchor)["stride"]
    for parent, (inner, below) in zip(node["from"], _below(kind, anchor, route)):
        _walk(parent, inner, part, below, visits)


def _below(kind: str, anchor: object, route: Route) -> list[tuple[Position, Route]]:
    match kind:
        case Interleave.kind | Mix.kind:
            sources = places_in(anchor)
            return [(each["position"], route.into(index).on_lap(each["lap"])) for index, each in enumerate(sources)]
        case Concat.kind:
            return [(each, route.into(index)) for index, each in enumerate(cast(ConcatAnchor, anchor)["sources"])]
        case Zip.kind:
            return [(each, route.into(index)) for index, each in enumerate(cast(ZipAnchor, anchor))]
        case Repeat.kind:
            route = route.on_lap(cast(RepeatAnchor, anchor)["lap"])
        case ShardByRow.kind | TakeInOrder.kind:
            route = route.into(0)
    return [(cast(StageAnchor, anchor)["parent"], route)]


class LowWater:
    """A lane's low-water marks: in each span, the row before which all rows are done."""

    def __init__(self, plan: Description, position: Position) -> None:
        self._laps: dict[tuple[int, ...], tuple[int, ...]] = {}
        self._marks: dict[tuple[Route, int], tuple[int, int]] = {}
        for kind, inner, _, route, span in walk_position(plan, position):
            self._laps[route.branches] = route.laps
            if not (anchor := inner["at"]):
                continue
            if kind == Indexed.kind:
                self._marks[route, span] = next_row(cast(IndexedAnchor, anchor))
            elif kind in (SPAN, ShardByRow.kind, TakeInOrder.kind):
                counts = cast(dict[str, int], anchor)
                self._marks[route, span] = (counts.get("piece", 0), counts.get("row", 0))

    def is_past(self, route: Route) -> bool:
        """Whether the lane has gone on to a later lap."""
        for depth in range(len(route.branches) + 1 if route.laps else 0):
            laps = self._laps.get(route.branches[:depth], ())
            if route.laps[: len(laps)] < laps:
                return True
        return False

    def mark(self, route: Route, span: int) -> tuple[int, int]:
        """The number of the open slice, and of a row in it."""
        return self._marks.get((route, span), (0, 0))


def open_files(plan: Description, position: Position) -> list[SpanAnchor]:
    spans = [visit.position["at"] for visit in walk_position(plan, position) if visit.kind == SPAN]
    return [anchor for anchor in cast(list[SpanAnchor | None], spans) if anchor and "place" in anchor]
