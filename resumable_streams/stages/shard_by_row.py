"""For stages that number the rows of the whole dataset, such as a map with indices.

With 8 lanes, each lane reads everything below this stage and keeps every 8th row, so reading costs 8 times as much.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import cast

from ..core.block import Block, countable, resume
from ..core.config import Config
from ..core.inputs import Input, Link
from ..core.lane import Lane
from ..core.node import Node, Stage, cannot_split, is_random, nodes_in
from ..core.position import START, CountingAnchor, Mark, Position, at
from ..core.sample import Sample
from ..core.shuffling import Shuffling
from ..core.size import Size
from ..errors import ResumableError, warn
from ..ledger.assignments import NOTHING, Assignment
from ..ledger.origins import Numbered, Origin, Place, SourceRow, uncounted
from ..ledger.slices import Share, Slice, SliceId, Unread
from ..ledger.writer import LedgerWriter
from ..randomness import key_of
from ..sources.base import LEAK, Divisible, Pinned, Rest
from .zip import Zip

NOMINAL_SIZE = 1 << 30


class _Strided(CountingAnchor):
    stride: int


class ShardByRowAnchor(_Strided, total=False):
    piece: int
    """After a change: the number of the open slice."""


class ShardByRowConfig(Config, frozen=True, tag="stride"):
    fixed_order: bool = False
    """Whether the rows below come in one order in all epochs. Format 2 gave a row another index in each."""

    @property
    def label(self) -> str:
        return "share by row"

    def as_written(self, above: Sequence[Config]) -> None:
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class ShardByRow(Stage):
    depends_on_values = False

    config: ShardByRowConfig = field(default_factory=ShardByRowConfig)
    reason: str = ""
    shuffles: tuple[Shuffling, ...] = ()
    """Those above it. They reorder nothing below it."""
    was_free: bool = False
    """Whether they did in format 2, where the stage was no `FixedRows`."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        return resume(self._blocks(lane, position), position, lane)

    @cached_property
    def links(self) -> Sequence[Link]:
        return [Link(is_branch=True, is_read_by_all=True)]

    def inputs(self, anchor: ShardByRowAnchor) -> list[Input]:
        return [Input(anchor["parent"], readers=anchor["stride"])]

    def lane_for(self, index: int, lane: Lane) -> Lane:
        return self.lane_below(lane, self.slices(lane)[0])

    def marks(self, anchor: ShardByRowAnchor) -> Mapping[int, Mark]:
        return {0: Mark(anchor.get("piece", 0), anchor["row"])}

    def slices(self, lane: Lane) -> list[Slice]:
        """The rows that the lane keeps."""
        lo, hi = (NOMINAL_SIZE * edge // lane.count for edge in (lane.share, lane.share + 1))
        share = Share(lo, hi, NOMINAL_SIZE, lane.count) if lane.count > 1 else None
        return [Slice(hi=NOMINAL_SIZE, share=share, keys=(lane.lap, lane.cycle, lane.branch, int(lane.even)))]

    def lane_below(self, lane: Lane, slice_: Slice) -> Lane:
        # The rows that the stages below pass over include those of the other lanes, which these may not have handed on.
        is_own = lane.count == 1 or lane.ledger_writer.for_all_lanes
        ledger_writer = lane.ledger_writer if is_own else LedgerWriter()
        return replace(lane, index=0, count=1, route=lane.route.into(0), ledger_writer=ledger_writer)

    def _unread(self, lane: Lane, position: Position) -> Iterator[tuple[SliceId, Slice]]:
        anchor = cast(ShardByRowAnchor | None, position["at"])
        first = anchor.get("piece", 0) if anchor else 0
        for number, slice_ in enumerate(self.slices(lane)[first:], first):
            if anchor and number == first:
                slice_ = slice_.but(place=anchor["parent"], row=anchor["row"])
            yield SliceId(lane.route, 0, number), slice_

    def _blocks(self, lane: Lane, position: Position) -> Iterator[Block]:
        for slice_id, slice_ in self._unread(lane, position):
            row, unread, number = slice_.row, Unread(slice_), slice_id.number
            fixed = {"stride": lane.count, "piece": number} if number else {"stride": lane.count}
            blocks = self.parent.open(self.lane_below(lane, slice_), slice_.place or START)
            for rows, origins, start, end, _ in countable(blocks):
                place, own = Place(slice_id, row), unread.among(row, len(rows))
                before = {**fixed, "row": row, "parent": start}
                row += len(rows)
                after = {**fixed, "row": row, "parent": end}
                numbered = [self._numbered(lane, (place, index), origins[index]) for index in own]
                yield Block([rows[index] for index in own], numbered, at(before), at(after))

    def _numbered(self, lane: Lane, row: SourceRow, origin: Origin) -> Numbered:
        # A source row with outputs in several lanes is not done when one lane's have gone.
        return Numbered(row, origin, lane.count == 1 or type(uncounted(origin)) is tuple)

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0]

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        return of_parents[0]

    def shuffled(self, shuffling: Shuffling) -> Node:
        return replace(self, shuffles=(*self.shuffles, shuffling))

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        raise cannot_split(f"a {self.reason}")

    @property
    def _stays_in_order(self) -> bool:
        return bool(self.shuffles) and not is_random(self.parent)

    def resolve(self, lanes: int) -> Node:
        if self.facts is None:
            if self.config.fixed_order and any(each.config.seed_or_unset is None for each in nodes_in(self)):
                raise ResumableError(
                    f"A {self.reason} comes after a shuffle or mix without a seed, so each run would give a row "
                    "another index, and a hold-out by index would leak. Pass seed=."
                )
            if lanes > 1:
                warn(f"{self._cost(lanes)}.")
            if self._stays_in_order:
                warn(
                    f"{self.reason} depends on the order of the shards, so the shuffle after it leaves them in that "
                    "order and mixes rows only within its buffer. Shuffle before it, with a seed. For a hold-out, "
                    "use stream.split."
                )
        return replace(self, parents=(self.parent.resolve(1),), facts={})

    @classmethod
    def stand_in(cls, config: ShardByRowConfig, parents: tuple[Node, ...]) -> Node:
        # Format 2 does not say which of the two it had. It follows from the stage whose rows are numbered.
        numbered = parents[0].config
        is_free = numbered.kind in ("map", "batch_by_column") and numbered.name != "map(add_column_fn)"
        return (ShardByRow if is_free and not config.fixed_order else FixedRows)(config=config, parents=parents)

    def explain(self, lanes: int) -> str | None:
        notes = [self._cost(lanes)] if lanes > 1 else []
        if self._stays_in_order:
            notes.append(
                f"{self.reason} keeps the rows in order, so the shuffle after it mixes POORLY. Shuffle before it"
            )
        return "\n".join(notes)

    def _cost(self, lanes: int) -> str:
        return f"{self.reason} numbers the rows of the whole dataset, so each of the {lanes} lanes reads ALL below it"


@dataclass(frozen=True, kw_only=True, eq=False)
class FixedRows(ShardByRow, Divisible, Pinned):
    """For a stage that chooses or pairs rows by their numbers, so that each row must keep its number through a change.

    All that is below counts as one source, like a file that cannot be split, and must stay as it is.
    """

    takes_added_files = True

    @property
    def why_pinned(self) -> str:
        if isinstance(self.parent, Zip):
            return f"{self.parent.config.name}, whose rows would no longer line up. No allow= permits that."
        return f"a {self.reason}, whose rows would get other indices. {LEAK}"

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        if self.config.fixed_order and (lane.epoch or lane.lap) and is_random(self.parent) and not self.shuffles:
            warn(f"A {self.reason} keeps each row's index, so all passes have one order. Shuffle again after it.")
        return resume(self._blocks(lane, position), position, lane)

    def unread(self, lane: Lane, position: Position, begun: Mapping[int, int]) -> Rest:
        return Rest(list(self._unread(lane, position)), [])

    def own_assignment(self, lane: Lane) -> Assignment:
        return Assignment(spans=[list(super().slices(lane))])

    def slices(self, lane: Lane) -> list[Slice]:
        return self.spans(lane)[0]

    def lane_below(self, lane: Lane, slice_: Slice) -> Lane:
        lap, cycle, branch, even = (key or 0 for key in slice_.keys)
        below = replace(super().lane_below(lane, slice_), ledger_writer=LedgerWriter(), carryover=NOTHING)
        if self.config.fixed_order:  # only the random numbers of maps follow the epoch
            fixed = replace(below, lap=0, cycle=0, branch=0, even=False, has_fixed_order=True)
            return replace(fixed, epoch=key_of(lane.epoch, lap, branch))
        return replace(below, lap=lap, cycle=cycle, branch=branch, even=bool(even))

    def _numbered(self, lane: Lane, row: SourceRow, origin: Origin) -> Numbered:
        return Numbered(row, origin, counts_inner=False)
