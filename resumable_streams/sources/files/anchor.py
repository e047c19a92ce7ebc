"""Where a lane stands in a source of files."""

from typing import TypedDict, cast

from ...core.position import Position
from .span_reader import SpanAnchor


class FilesAnchor(TypedDict, total=False):
    streams: list[Position]
    """The position in each span of the lane's assignment."""
    turn: int
    live: list[int]
    """The spans that have rows left, in the order of their turns. A shuffle by slices has neither of these two."""
    given: int
    """How many rows come before this anchor in the lane."""
    generation: int
    past: list[Position]
    """These two are for `version1.py`: which list of files is being read, and the ends of the earlier lists."""


def anchor_of(position: Position) -> FilesAnchor:
    return cast(FilesAnchor | None, position["at"]) or FilesAnchor(streams=[], turn=0, given=0)


def in_spans(position: Position) -> list[Position]:
    anchor = anchor_of(position)
    return [*anchor.get("past", []), *anchor["streams"]]


def files_open_at(position: Position) -> list[SpanAnchor]:
    anchors = (cast(SpanAnchor | None, each["at"]) for each in in_spans(position))
    return [anchor for anchor in anchors if anchor and "place" in anchor]


def span_number(generation: int, number: int) -> int:
    """Tells apart, in the ledger, the spans of the lists of files that a version-1 state can have."""
    return (generation << 20) + number
