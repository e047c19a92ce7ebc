"""Reading a lane's position without the stream, by walking it beside the plan that the state describes."""

from collections.abc import Iterator
from typing import NamedTuple, cast

from ..core.description import Description
from ..core.position import Position, StageAnchor
from ..sources.files import Files, FilesAnchor
from ..sources.indexed import Indexed
from ..sources.span_reader import SpanAnchor
from ..stages.concat import Concat, ConcatAnchor
from ..stages.convert import Convert
from ..stages.mix import Mix, MixAnchor
from ..stages.select import Select, layout_of
from ..stages.shard_by_row import ShardByRow, ShardByRowAnchor
from ..stages.zip import Zip, ZipAnchor

SPAN = "span"  # the kind of a position in one of the spans of a source's files


class Visit(NamedTuple):
    kind: str
    position: Position
    part: float
    """How much of the reading there is this lane's. Where 8 lanes all read the same rows, it is an eighth."""


def walk_position(node: Description, position: Position, part: float = 1.0) -> Iterator[Visit]:
    """The position of `node`, and then those of all the nodes below it that have begun."""
    while node["kind"] in (Convert.kind, Select.kind):  # these have the position of what they run
        node = node["from"][0] if node["kind"] == Convert.kind else layout_of(node)
    yield Visit(node["kind"], position, part)
    if not position["at"]:
        return
    if node["kind"] == ShardByRow.kind:
        part /= cast(ShardByRowAnchor, position["at"])["stride"]
    for parent, inner in _below(node, position["at"]):
        yield from walk_position(parent, inner, part)


def _below(node: Description, anchor: object) -> list[tuple[Description, Position]]:
    match node["kind"]:
        case Files.kind:
            files = cast(FilesAnchor, anchor)
            return [({"kind": SPAN}, position) for position in files.get("past", []) + files["streams"]]
        case Mix.kind:
            positions = [source["position"] for source in cast(MixAnchor, anchor)["sources"]]
        case Concat.kind:
            positions = cast(ConcatAnchor, anchor)["sources"]
        case Zip.kind:
            positions = cast(ZipAnchor, anchor)
        case kind if kind in (Indexed.kind, SPAN):
            return []
        case _:
            positions = [cast(StageAnchor, anchor)["parent"]]
    return list(zip(node["from"], positions))


def open_files(plan: Description, position: Position) -> list[SpanAnchor]:
    spans = [visit.position["at"] for visit in walk_position(plan, position) if visit.kind == SPAN]
    return [anchor for anchor in cast(list[SpanAnchor | None], spans) if anchor and "place" in anchor]


def mark_blocks_in_hand(plan: Description, position: Position) -> None:
    """Note, in a position that nothing else holds yet, that its blocks may not come out the same again."""
    for visit in walk_position(plan, position):
        if visit.position.get("skip") or "of" in visit.position:
            visit.position["changed"] = True
