"""`stream.documents`: the source rows behind the rows between two snapshots.

An origin does not name its source, so the lanes run once more under a plan that notes where each source row is from.
"""

import copy
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...core.block import Block, Row
from ...core.lane import Lane
from ...core.node import Node
from ...core.position import Position
from ...errors import StateMismatchError
from ...ledger.origins import SourceRow, source_rows
from ...run.run import Run
from ...sources.files.node import Files
from ...sources.indexed import Indexed
from ...stages.convert import Convert
from ...state.snapshot import Snapshot
from .addresses import Address
from .checkpoints import DocumentsArguments, stepping_from
from .origins import own_copy, rows_of
from .sources import FileSource, Source, sources_below


class Document(NamedTuple):
    """A row of a source that a step was trained on."""

    origin: dict[str, str | int]
    """As in `origin_column`."""
    row: Row
    """As `fetch` gives it."""
    source: str | None
    """Its source's name in the innermost `rs.mix`, if there is one."""
    used_in: tuple[int, ...]
    """The step's rows that were made from it, counted from 0 along the global order."""


class _Seen(NamedTuple):
    source: Source
    row: Row
    """A copy, if the row could not be found again by its origin."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Watch(Convert):
    """Notes a source's rows. As a `Convert`, it changes neither positions nor the random numbers above it."""

    source: Source
    seen: dict[SourceRow, _Seen]

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        if isinstance(self.source, FileSource):
            self.source.note_restarts(position)
        for block in self.parent.open(lane, position):
            rows = copy.deepcopy(block.rows) if _must_keep_rows(self.source) else [None] * len(block.rows)
            self.seen.update((origin, _Seen(self.source, row)) for origin, row in zip(block.origins, rows))
            yield block


def _must_keep_rows(source: Source) -> bool:
    return isinstance(source, FileSource) and not source.is_addressable


def _watched(node: Node, sources: Iterator[Source], seen: dict[SourceRow, _Seen]) -> Node:
    if isinstance(node, (Files, Indexed)):
        return _Watch(parents=(node,), transform=list, source=next(sources), seen=seen)
    return replace(node, parents=tuple(_watched(parent, sources, seen) for parent in node.parents))


class _Use(NamedTuple):
    seen: _Seen
    origin: dict[str, str | int]
    address: Address
    rows: list[int]


def documents_of(run: Run, checkpoint: object, step: int, arguments: DocumentsArguments) -> list[Document]:
    try:
        return _documents_between(*stepping_from(run, checkpoint, arguments).around(step))
    except StateMismatchError as error:
        if "allow=" not in str(error):
            raise
        raise type(error)(
            f"{error} But stream.documents needs the stream and the files that the run had. Pass it allow= only if the "
            "run itself resumed from this checkpoint with that change, or you get other documents."
        ) from error


def _documents_between(before: Snapshot, after: Snapshot) -> list[Document]:
    uses = sorted(_uses(before, after), key=lambda use: use.rows[0])
    fetched: dict[Source, dict[Address, Row]] = {}
    documents = []
    for (source, row), origin, address, used_in in uses:
        if isinstance(source, FileSource) and _must_keep_rows(source):
            row = source.decoded(row, address)
        else:
            if source not in fetched:
                fetched[source] = rows_of([source], (use.address for use in uses if use.seen.source is source))
            row = own_copy(fetched[source][address])
        documents.append(Document(origin, row, source.names[-1] if source.names else None, tuple(used_in)))
    return documents


def _uses(before: Snapshot, after: Snapshot) -> Iterator[_Use]:
    """The lanes run one after another, so that only one shuffle window is held."""
    seen: dict[SourceRow, _Seen] = {}
    root = _watched(before.plan.root, sources_below(before.plan.root), seen)
    counts = {number: after.lanes[number].rows - lane.rows for number, lane in before.lanes.items()}
    turns = ((index, number < before.turn, number) for number, count in counts.items() for index in range(count))
    places = {(number, index): place for place, (index, _, number) in enumerate(sorted(turns))}
    for number in filter(counts.get, counts):
        with closing(before.lane(number)) as lane:
            origins = root.cursor(lane, before.lanes[number].position).take(counts[number]).origins
        used_in: dict[SourceRow, list[int]] = {}
        for index, origin in enumerate(origins):
            for row in dict.fromkeys(source_rows(origin)):
                used_in.setdefault(row, []).append(places[number, index])
        yield from (_use(row, seen[row], rows) for row, rows in used_in.items())
        seen.clear()


def _use(row: SourceRow, seen: _Seen, used_in: list[int]) -> _Use:
    place, offset = row[0], row[0].offsets()[row[1]]
    numbers = place.reader.origin(offset) if place.reader else {"offset": offset}
    return _Use(seen, {"file": place.file, **numbers}, Address(place.file, **numbers), used_in)
