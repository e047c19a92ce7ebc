"""A map-style dataset as a source. Lanes take its indices in turn, so the global order is the same on any number."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import dropwhile
from typing import Any, NamedTuple, TypedDict, cast

import numpy as np

from ..core.block import Block, Row
from ..core.config import Fields
from ..core.lane import Lane
from ..core.node import Node
from ..core.position import Mark, Position, at
from ..core.progress import Measures
from ..core.sample import Budget, Sample
from ..core.shuffling import Shuffling
from ..core.size import Size, within
from ..errors import StateMismatchError
from ..ledger.assignments import Assignment
from ..ledger.bits import Mask
from ..ledger.joining import cut
from ..ledger.origins import Address, Origin, OriginsInPlace, Place
from ..ledger.slices import Slice, SliceId, Step, Unread
from ..randomness import Indices, key_of, permute
from .base import Rest, Source, UnreadPass
from .config import ALL_ROWS, SourceConfig
from .fetching import Fetcher
from .items import ItemFetcher, ItemLoader, bytes_in

_SAMPLED_TOGETHER = 64
_AT_ONCE = 4096  # indices permuted
_LONGEST_BLOCK = 1 << 16  # of a stage that `advance` can stop inside


class _Read(TypedDict):
    read: int
    """How many items the lane has given."""


class IndexedAnchor(_Read, total=False):
    """After a change, it also has the number of the open slice and that of its next row."""

    piece: int
    row: int


class Scramble(NamedTuple):
    """Puts `size` rows, from the row `first` on, in a random order that no epoch changes."""

    seed: int | None
    first: int
    size: int


class IndexedConfig(SourceConfig, frozen=True, kw_only=True, tag="indexed"):
    notes = ("glimpse",)

    items: int
    scrambles: tuple[Scramble, ...] = ()
    """For `split`, and `take` after a shuffle. They come before `rows`."""

    def on_any_rank(self) -> Fields:
        order = self.content_sample and self.content_sample.get("order")
        return {**self.saved(), "glimpse": order}  # each rank may have run a random map of its own

    @property
    def label(self) -> str:
        return "load items"

    @property
    def title(self) -> str:
        return f"map-style data of {self.items:,} items"

    @property
    def selection(self) -> str:
        orders = [
            f"{size:,} rows from {first:,} on in the order of seed {seed}" for seed, first, size in self.scrambles
        ]
        return ", of which ".join(filter(None, [*orders, super().selection]))

    @property
    def call(self) -> str:
        return super().call + (", shuffled" if self.is_shuffled else "")

    def refuse_other_records(self, saved: "IndexedConfig", title: str) -> None:
        before, now = saved.content_sample, self.content_sample or {}
        has_other_order = before and "order" in now and before.get("order") != now["order"]
        if saved.items != self.items:
            change = f"had {saved.items:,} items when this state was saved and has {self.items:,} now"
        elif before and has_other_order and ("blind" in now or before["content"] != now["content"]):
            change = "is in another order than when this state was saved"
        else:
            return
        raise StateMismatchError(
            f"The map-style data {change}, so it is not known which items were read, and no allow= permits that. "
            "Restore it, with the old seed of a shuffle, random_split or train_test_split. To shuffle or filter it, "
            "do so after wrapping: rs.resumable(data).filter(...). To add items, make them a source of their own in "
            "rs.mix."
        )


@dataclass(frozen=True, kw_only=True, eq=False)
class Indexed(Source):
    config: IndexedConfig
    dataset: Any
    plain: bool = False
    """Whether it is a table that runs no code of the user's and gives the same rows in batches as singly."""

    def size(self, of_parents: Sequence[Size]) -> Size:
        items = self.config.scrambles[-1].size if self.config.scrambles else self.config.items
        return Size(items, is_exact=True).selected(*self.config.rows)

    @cached_property
    def data_size(self) -> int:
        return int(self.known_size.rows)

    def sample(self, budget: Budget) -> Sample:
        parts: list[tuple[list[Row], float]] = []
        size, count, loader = 0, min(self.total, int(budget.rows) // 16), self.loader(Lane())
        for start in range(0, count, _SAMPLED_TOGETHER):
            numbers = np.arange(start, min(count, start + _SAMPLED_TOGETHER))
            order = (Step(self.config.rows[0], 1, 0, self.total), *self._scrambling(Lane()))
            indices = _indices(Slice(hi=self.total, order=order), numbers)
            rows: list[Row] = []
            while len(rows) < len(indices):
                rows += loader.load(indices[len(rows) :])
            parts.append((rows, len(rows)))
            size += sum(map(bytes_in, rows))
            if size >= budget.fetched:
                break
        return Sample.of(parts, self.total)

    @property
    def total(self) -> int:
        return self.data_size

    def can_cut(self, slice_: Slice) -> bool:
        return True

    def arranged(self, slices: list[Slice], order: int | None) -> list[Slice]:
        if order is None:
            return slices
        return [part for each in slices for part in _permuted(each, order)]

    def own_assignment(self, lane: Lane) -> Assignment:
        size = len(range(lane.share, self.total, lane.count))
        # A share keeps its items through a cycle, in a new order on each lap.
        in_share = self.order_key(lane, lane.share) if self.is_shuffled and lane.lap != lane.cycle else None
        overall = self.order_key(lane.at_cycle_start()) if self.is_shuffled else None
        order = (Step(lane.share, lane.count, in_share, size), Step(self.config.rows[0], 1, overall, self.total))
        return Assignment(spans=[[Slice(hi=size, order=(*order, *self._scrambling(lane)))]])

    def _scrambling(self, lane: Lane) -> list[Step]:
        scrambles = reversed(list(enumerate(self.config.scrambles)))
        return [
            Step(first, 1, key_of(lane.seed if seed is None else seed, n), count)
            for n, (seed, first, count) in scrambles
        ]

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = self._after(lane, _anchor_of(position), position.get("skip", 0), lane.rebuilt)
        loader = self.loader(lane)
        for place, rows in self._unread_rows(lane, anchor):
            self.exclusions.mark(place)
            while rows:
                part, offsets = rows[: loader.count], place.offsets()
                is_run = isinstance(part, range)
                items = loader.load(offsets[part[0] : part[-1] + 1] if is_run else [offsets[row] for row in part])
                part, rows, before = part[: len(items)], rows[len(items) :], anchor
                anchor = _moved(lane, anchor, len(part), place.slice_id.number, place.first + part[-1] + 1)
                yield Block(items, OriginsInPlace(place, part), at(before), at(anchor))

    def unread(self, lane: Lane, position: Position, begun: Mapping[int, int]) -> Rest:
        unread = _unread_items(self.spans(lane)[0], _anchor_of(position))
        return Rest([(SliceId(lane.route, 0, number), each.but(row=each.start)) for number, each in unread], [])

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
        def key_for(index: int) -> int:
            return self.key(lane, index) ^ lane.branch

        draws = not lane.rules.loads_items_together
        return ItemLoader(self.dataset, key_for, lane.rules.numpy_as_usual, plain=self.plain, draws=draws)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        anchor = self._after(lane, _anchor_of(position), position.get("skip", 0), lane.rebuilt)
        after = self._after(lane, anchor, count, lane.ledger_writer.passed)
        return at(after), after["read"] - anchor["read"]

    def marks(self, anchor: IndexedAnchor) -> Mapping[int, Mark]:
        return {0: _mark_of(anchor)}

    def measures(self, position: Position) -> Measures:
        read = _anchor_of(position)["read"]
        return {"read": read, "rows": read, "skipped": position.get("skip", 0)}

    def fetcher(self) -> Fetcher:
        return ItemFetcher(self.dataset, self.config.items)

    def rows_by_use(self, passes: Sequence[UnreadPass], *, seen: bool) -> Iterator[tuple[Address, Row]]:
        since_the_first = list(dropwhile(lambda each: not each.unmet.has(0), passes))
        is_unseen = np.full(self.config.items, bool(since_the_first))
        for each in since_the_first:
            is_unseen &= self._mask_of(each.slices)
        indices = np.flatnonzero(self._mask_of(self.spans(Lane())[0]) & (is_unseen != seen))
        return ItemFetcher(self.dataset, self.config.items).rows("", (Address("", int(each)) for each in indices))

    def _mask_of(self, slices: Sequence[Slice]) -> Mask:
        mask = np.zeros(self.config.items, bool)
        for slice_, unread in zip(slices, map(Unread, slices)):
            for first in range(slice_.start, slice_.hi, _LONGEST_BLOCK):
                rows = np.array(unread.among(first, min(slice_.hi - first, _LONGEST_BLOCK)), np.int64)
                mask[_indices(slice_, first + rows)] = True
        return mask

    def shuffled(self, shuffling: Shuffling) -> Node:
        return replace(self, config=self.config.but(seed=shuffling.seed))

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        config = self.in_fixed_order(seed).config
        return replace(self, config=config.but(rows=(rows, None))), replace(self, config=config.but(rows=(0, rows)))

    def in_fixed_order(self, seed: int | None) -> "Indexed":
        """With its rows in one random order, from which `rows` then selects the same ones in every epoch."""
        scrambles = (*self.config.scrambles, Scramble(seed, self.config.rows[0], self.total))
        return replace(self, config=self.config.but(scrambles=scrambles, rows=ALL_ROWS))

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        return replace(self, config=self.config.but(rows=within(self.config.rows, start, stop)))

    @classmethod
    def stand_in(cls, config: IndexedConfig, parents: tuple[Node, ...]) -> Node:
        return cls(config=config, dataset=range(config.items))

    def overlap(self, saved: Source, manifest: Mapping[str, str]) -> float:
        if not isinstance(saved, Indexed) or saved.config.items != self.config.items:
            return 0.0
        return 1.1 if saved.config.content_sample == self.config.content_sample else 1.0

    def may_be(self, saved: Source, *, is_listed: bool) -> bool:
        return isinstance(saved, Indexed)

    def explain(self, lanes: int) -> str | None:
        return f"map-style source of {self.total:,} items: the state is a count, and no passed item is loaded"


def _anchor_of(position: Position) -> IndexedAnchor:
    return cast(IndexedAnchor | None, position["at"]) or IndexedAnchor(read=0)


def _moved(lane: Lane, anchor: IndexedAnchor, count: int, slice_: int, row: int) -> IndexedAnchor:
    read = anchor["read"] + count
    return IndexedAnchor(read=read, piece=slice_, row=row) if lane.assignment else IndexedAnchor(read=read)


def _mark_of(anchor: IndexedAnchor) -> Mark:
    return Mark(anchor.get("piece", 0), anchor.get("row", anchor["read"]))


def _unread_items(slices: list[Slice], anchor: IndexedAnchor) -> Iterator[tuple[int, Slice]]:
    """The slices that have rows after `anchor`, with their numbers. The one that is open begins at the anchor."""
    first, row = _mark_of(anchor)
    for number, slice_ in enumerate(slices[first:], first):
        slice_ = slice_.but(at=max(row, slice_.at)) if number == first else slice_
        if slice_.start < slice_.hi:
            yield number, slice_


def _permuted(slice_: Slice, key: int) -> list[Slice]:
    """For data that was not shuffled before a change. A pass that was keeps its order, or its state would grow."""
    if slice_.share or any(step.key is not None for step in slice_.order):
        return [slice_]
    parts = cut(slice_, 0) if slice_.has_used_rows else (slice_,)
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
