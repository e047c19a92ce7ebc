"""A map-style dataset as a source. Lanes take its indices in turn, so the global order is the same on any number."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, ClassVar, TypedDict, cast

import numpy as np

from ..core.block import Block
from ..core.description import ContentSample, Settings
from ..core.lane import Lane
from ..core.node import Node, within
from ..core.position import Position, at
from ..ledger.assignments import Assignment
from ..ledger.joining import cut
from ..ledger.origins import Origin, OriginsInPlace, Place
from ..ledger.slices import Slice, SliceId, Step, Unread
from ..randomness import Indices, permute
from .base import Divisible
from .items import ItemLoader

_AT_ONCE = 4096  # indices permuted
_LONGEST_BLOCK = 1 << 16  # of a stage that `advance` can stop inside


class _Read(TypedDict):
    read: int
    """How many items the lane has given."""


class IndexedAnchor(_Read, total=False):
    """After a change, it also has the number of the open slice and that of its next row."""

    piece: int
    row: int


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexed(Divisible):
    kind: ClassVar[str] = "indexed"

    dataset: Any
    items: int
    plain: bool = False
    """Whether it is a table that runs no code of the user's and gives the same rows in batches as singly."""
    content_sample: ContentSample = field(default_factory=ContentSample)
    rows: tuple[int, int | None] = (0, None)
    shuffle: bool = False
    seed: int | None = None

    @property
    def length(self) -> int:
        start, stop = within((0, self.items), *self.rows)
        return (stop or 0) - start

    def estimate_length(self) -> float:
        return self.length

    @property
    def total(self) -> int:
        return self.length

    @property
    def is_shuffled(self) -> bool:
        return self.shuffle

    def can_cut(self, slice_: Slice) -> bool:
        return True

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        if order is None:
            return slices
        return [part for each in slices for part in _permuted(each, order)]

    def own_assignment(self, lane: Lane) -> Assignment:
        size = len(range(lane.share, self.length, lane.count))
        # A share keeps its items through a cycle, in a new order on each lap.
        in_share = self.key(lane, lane.share) if self.shuffle and lane.lap != lane.cycle else None
        overall = self.key(lane.at_cycle_start()) if self.shuffle else None
        order = (Step(lane.share, lane.count, in_share, size), Step(self.rows[0], 1, overall, self.length))
        return Assignment(spans=[[Slice(hi=size, order=order)]])

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = self._after(lane, _anchor_of(position), position.get("skip", 0), lane.ledger_writer.rebuilt)
        loader = self.loader(lane)
        for place, rows in self._unread_rows(lane, anchor):
            while rows:
                part, offsets = rows[: loader.count], place.offsets()
                is_run = isinstance(part, range)
                items = loader.load(offsets[part[0] : part[-1] + 1] if is_run else [offsets[row] for row in part])
                part, rows, before = part[: len(items)], rows[len(items) :], anchor
                anchor = _moved(lane, anchor, len(part), place.slice_id.number, place.first + part[-1] + 1)
                yield Block(items, OriginsInPlace(place, part), at(before), at(anchor))

    def unread(self, lane: Lane, position: Position) -> Iterator[tuple[SliceId, Slice]]:
        for number, slice_ in _unread_items(self.spans(lane)[0], _anchor_of(position)):
            yield SliceId(lane.route, 0, number), slice_.but(row=slice_.start)

    def _unread_rows(self, lane: Lane, anchor: IndexedAnchor) -> Iterator[tuple[Place, Sequence[int]]]:
        """The rows after `anchor`, in parts. Their offsets are their indices."""
        for number, slice_ in _unread_items(self.spans(lane)[0], anchor):
            slice_id, unread = SliceId(lane.route, 0, number), Unread(slice_)
            for first in range(slice_.start, slice_.hi, _AT_ONCE):
                rows = np.arange(first, min(slice_.hi, first + _AT_ONCE))
                place = Place(slice_id, first, row_bytes=1, offsets=partial(_indices, slice_, rows))
                yield place, unread.among(first, len(rows))

    def _after(
        self, lane: Lane, anchor: IndexedAnchor, count: int, tell: Callable[[Sequence[Origin]], None]
    ) -> IndexedAnchor:
        """The anchor up to `count` rows on. `tell` gets the origins of the rows that a block above may still hold."""
        if not lane.assignment and count > _LONGEST_BLOCK:
            read = max(anchor["read"], min(anchor["read"] + count, self.spans(lane)[0][0].hi) - _LONGEST_BLOCK)
            anchor, count = IndexedAnchor(read=read), count - (read - anchor["read"])
        parts = self._unread_rows(lane, anchor)
        while count and (part := next(parts, None)):
            place, rows = part[0], part[1][:count]
            if rows:
                tell(OriginsInPlace(place, rows))
                anchor = _moved(lane, anchor, len(rows), place.slice_id.number, place.first + rows[-1] + 1)
                count -= len(rows)
        return anchor

    def loader(self, lane: Lane) -> ItemLoader:
        def key_of(index: int) -> int:
            return self.key(lane, index) ^ lane.branch

        draws = not lane.rules.loads_items_together
        return ItemLoader(self.dataset, key_of, lane.rules.numpy_as_usual, plain=self.plain, draws=draws)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        anchor = self._after(lane, _anchor_of(position), position.get("skip", 0), lane.ledger_writer.rebuilt)
        after = self._after(lane, anchor, count, lane.ledger_writer.passed)
        return at(after), after["read"] - anchor["read"]

    def shuffled(self, seed: int | None, streams: int) -> Node:
        return replace(self, shuffle=True, seed=seed)

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, rows=within(self.rows, start, stop))

    def arguments(self) -> Settings:
        return {"items": self.items, "rows": list(self.rows), **({"seed": self.seed} if self.shuffle else {})}

    def metadata(self) -> Settings:
        return {"glimpse": self.content_sample} if self.content_sample else {}

    def explain(self, lanes: int) -> str | None:
        return f"map-style source of {self.length:,} items: the state is a count, and no passed item is loaded"


def _anchor_of(position: Position) -> IndexedAnchor:
    return cast(IndexedAnchor | None, position["at"]) or IndexedAnchor(read=0)


def _moved(lane: Lane, anchor: IndexedAnchor, count: int, slice_: int, row: int) -> IndexedAnchor:
    read = anchor["read"] + count
    return IndexedAnchor(read=read, piece=slice_, row=row) if lane.assignment else IndexedAnchor(read=read)


def next_row(anchor: IndexedAnchor) -> tuple[int, int]:
    """The number of the open slice, and of the next row in it."""
    return anchor.get("piece", 0), anchor.get("row", anchor["read"])


def _unread_items(slices: list[Slice], anchor: IndexedAnchor) -> Iterator[tuple[int, Slice]]:
    """The slices that have rows after `anchor`, with their numbers. The one that is open begins at the anchor."""
    first, row = next_row(anchor)
    for number, slice_ in enumerate(slices[first:], first):
        slice_ = slice_.but(at=max(row, slice_.at)) if number == first else slice_
        if slice_.start < slice_.hi:
            yield number, slice_


def _permuted(slice_: Slice, key: int) -> list[Slice]:
    """For data that was not shuffled before a change. A pass that was keeps its order, or its state would grow."""
    if slice_.share or any(step.key is not None for step in slice_.order):
        return [slice_]
    parts = cut(slice_, 0) if slice_.done else (slice_,)
    if parts is None:
        return [slice_]
    *head, rest = parts
    size = rest.hi - rest.lo
    return [*head, Slice(hi=size, order=(Step(rest.lo, 1, key, size), *rest.order))]


def _indices(slice_: Slice, rows: Indices) -> list[int]:
    for start, stride, key, size in slice_.order:
        rows = start + stride * (rows if key is None else permute(key, rows, size))
    indices: list[int] = rows.tolist()
    return indices
