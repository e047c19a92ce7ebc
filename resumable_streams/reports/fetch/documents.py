"""`stream.documents`: the source rows behind the rows between two snapshots.

An origin does not name its source, so the lanes run once more under a plan that notes where each source row is from.
"""

import copy
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from numbers import Real
from typing import NamedTuple

from ...core.arguments import whole_number
from ...core.block import Block, Row
from ...core.config import Config
from ...core.lane import Lane
from ...core.node import Node, Transparent
from ...core.position import Position
from ...errors import ResumableError, StateMismatchError
from ...ledger.origins import Address, ShownOrigin, SourceRow, source_rows
from ...randomness import noting_draws
from ...run.run import Run
from ...sources.base import Source
from ...stages.mix.schedule import Weights
from ...stages.mix.steered import checked_weights
from ...state.snapshot import Snapshot
from .checkpoints import DocumentsArguments, WeightsByStep, stepping_from
from .origins import NamedSource, named_sources, own_copy, rows_of
from .steps import Stepping


class Document(NamedTuple):
    """A row of a source that a step was trained on."""

    origin: ShownOrigin
    """As in `origin_column`."""
    row: Row
    """As `fetch` gives it."""
    source: str | None
    """Its source's name in the innermost `rs.mix`, if there is one."""
    used_in: tuple[int, ...]
    """The rows of the step, or steps, that were made from it, counted from 0 along the global order."""


class _Seen(NamedTuple):
    source: NamedSource
    row: Row
    """A copy, if the row could not be found again by its address."""


@dataclass(frozen=True, kw_only=True, eq=False)
class _Watch(Transparent):
    """Notes a source's rows."""

    source: NamedSource
    seen: dict[SourceRow, _Seen]

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        fetcher = self.source.fetcher
        fetcher.note_position(position)
        for block in self.parent.open(lane, position):
            rows = [None] * len(block.rows) if fetcher.is_addressable else copy.deepcopy(block.rows)
            self.seen.update((origin, _Seen(self.source, row)) for origin, row in zip(block.origins, rows))
            yield block


def _watched(node: Node, sources: Iterator[NamedSource], seen: dict[SourceRow, _Seen]) -> Node:
    if isinstance(node, Source):
        return _Watch(config=Config(), parents=(node,), source=next(sources), seen=seen)
    return replace(node, parents=tuple(_watched(parent, sources, seen) for parent in node.parents))


class _Use(NamedTuple):
    seen: _Seen
    address: Address
    rows: list[int]


def documents_of(run: Run, checkpoint: object, step: int | range, arguments: DocumentsArguments) -> list[Document]:
    steps = _steps_of(step)
    try:
        with noting_draws() as draws:
            stepping = stepping_from(run, checkpoint, arguments)
            stepping = replace(stepping, start=stepping.start.on_scratch())
            documents = _documents_in(stepping.stretches(steps, _calls_of(stepping, arguments.weights)))
    except StateMismatchError as error:
        if "allow=" not in str(error):
            raise
        raise type(error)(
            f"{error} But stream.documents needs the stream and the files that the run had. Pass it allow= only if the "
            "run itself resumed from this checkpoint with that change, or you get other documents."
        ) from error
    if draws.seen and checkpoint is None and arguments.seed is None and _depends_on_draws(run.plan.root):
        raise ResumableError(
            "A function of this stream draws random numbers, which decide a step's documents. Pass the run's seed=: "
            "under Trainer its data_seed, or else its seed, and in a loop of your own 0."
        )
    return documents


def _steps_of(step: int | range) -> range:
    if isinstance(step, Real):
        return range(number := whole_number("step", step), number + 1)
    if not isinstance(step, range) or not step or step.step != 1:
        raise ValueError(f"step must be a number, or a range of steps that follow each other, and is {step!r:.60}.")
    return step


def _calls_of(stepping: Stepping, given: WeightsByStep | None) -> dict[int, Weights]:
    plan = stepping.start.plan
    if given is None and plan.weights is not None:
        raise ValueError(
            "This run calls set_weights, and a checkpoint cannot tell the calls after it. Pass weights={step: weights} "
            "with each of them, under the last step before it, or weights={} if there was none."
        )
    # JSON turns the steps into text.
    calls = [(int(step) if str(step).isdecimal() else step, each) for step, each in (given or {}).items()]
    return {whole_number("A step in weights", step): checked_weights(plan.root, each) for step, each in calls}


def _depends_on_draws(root: Node) -> bool:
    return not (root.has_fixed_rows and all(source.fetcher.is_addressable for source in named_sources(root)))


def _documents_in(stretches: Iterable[tuple[Snapshot, Snapshot]]) -> list[Document]:
    uses: list[_Use] = []
    first, sources = 0, list[NamedSource]()
    earlier: dict[tuple[NamedSource, Address], _Use] = {}
    for before, after in stretches:
        sources = sources or list(named_sources(before.plan.root))
        own = sorted(_uses(before, after, sources, first), key=lambda use: use.rows[0])
        for use in own:
            if begun := use.seen.source.fetcher.is_addressable and earlier.get((use.seen.source, use.address)):
                begun.rows.extend(use.rows)
            else:
                uses.append(use)
        earlier = {(use.seen.source, use.address): use for use in uses}
        first += after.rows - before.rows
    fetched: dict[NamedSource, dict[Address, Row]] = {}
    documents = []
    for (source, row), address, used_in in uses:
        if not source.fetcher.is_addressable:
            row = source.fetcher.decoded(row, address)
        else:
            if source not in fetched:
                fetched[source] = rows_of([source], (use.address for use in uses if use.seen.source is source))
            row = own_copy(fetched[source][address])
        name = source.names[-1] if source.names else None
        documents.append(Document(address.shown(), row, name, tuple(used_in)))
    return documents


def _uses(before: Snapshot, after: Snapshot, sources: list[NamedSource], first: int) -> Iterator[_Use]:
    """The lanes run one after another, so that only one shuffle window is held. The rows count from `first`."""
    seen: dict[SourceRow, _Seen] = {}
    root = _watched(before.plan.root, iter(sources), seen)
    counts = {number: after.lanes[number].rows - lane.rows for number, lane in before.lanes.items()}
    turns = ((index, number < before.turn, number) for number, count in counts.items() for index in range(count))
    places = {(number, index): place for place, (index, _, number) in enumerate(sorted(turns), first)}
    for number in filter(counts.get, counts):
        with closing(before.lane(number)) as lane:
            origins = root.cursor(lane, before.lanes[number].position).take(counts[number]).origins
        used_in: dict[SourceRow, list[int]] = {}
        for index, origin in enumerate(origins):
            for row in dict.fromkeys(source_rows(origin)):
                used_in.setdefault(row, []).append(places[number, index])
        yield from (_Use(seen[row], Address.of(row), rows) for row, rows in used_in.items())
        seen.clear()
