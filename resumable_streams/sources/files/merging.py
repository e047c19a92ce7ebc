"""The rows of a lane's open spans as one stream of blocks: by bytes under a shuffle by slices, and else in turn."""

from collections.abc import Iterator

from ...core.block import Block
from ...core.position import Position, at
from ...core.round_robin import RoundRobin
from .anchor import FilesAnchor
from .by_bytes import ByBytes


def blocks_by_bytes(anchor: FilesAnchor, spans: ByBytes) -> Iterator[Block]:
    given = anchor["given"]

    def position() -> Position:
        return at(FilesAnchor(streams=[cursor.position() for cursor in spans.cursors.values()], given=given))

    while spans.ready():
        start, (rows, origins) = position(), spans.take()
        given += len(rows)
        yield Block(rows, origins, start, position())
    yield Block([], [], position(), position())


def blocks_in_turn(anchor: FilesAnchor, spans: RoundRobin, limit: int | None) -> Iterator[Block]:
    given = anchor["given"]

    def position() -> Position:
        streams = [cursor.position() for cursor in spans.cursors.values()]
        return at(anchor | FilesAnchor(streams=streams, turn=spans.turn, live=spans.live, given=given))

    while given != limit and (rows := spans.look()):
        start, rows = position(), rows if limit is None else rows[: limit - given]
        origins = spans.look_at_origins(len(rows))
        spans.advance(len(rows))
        given += len(rows)
        yield Block(rows, origins, start, position())
    yield Block([], [], position(), position())
