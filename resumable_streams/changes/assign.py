"""Assigning the unread slices of each source to the lanes of the new plan."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from ..core.node import Node
from ..core.plan import Plan
from ..ledger.assignments import Assignment, in_order, packed
from ..ledger.route import Route
from ..ledger.slices import Slice, Step
from ..randomness import key_of
from ..sources.files.node import Files
from ..sources.indexed import Indexed
from ..stages.take_in_order import TakeInOrder
from .dealing import Dealer
from .joining import cut, joined
from .laps import LapTable, times_of
from .remainder import Remainder
from .tree import Leaf
from .unread import is_untouched


class MatchedSource(NamedTuple):
    """A source of the new plan, with the passes over it that were under way."""

    leaf: Leaf
    rests: list[Remainder]
    added: list[Slice]
    """The new files among their slices."""
    returns: bool


class AssignmentBuilder:
    """Collects, for each new lane, the slices that it will read after a change."""

    def __init__(self, plan: Plan, lanes: Sequence[int], key: int, saved_lanes: int) -> None:
        self._plan, self.lanes, self._key, self._saved_lanes = plan, lanes, key, saved_lanes
        self.passes: list[dict[str, Assignment]] = [{} for _ in lanes]
        self.table = LapTable()
        self.takes: dict[str, int] = {}
        self.indices: dict[str, int] = {}

    def add(self, matched: MatchedSource) -> None:
        placed = self.table.place(matched.leaf.levels, [rest.number for rest in matched.rests])
        finished = len(placed) - len(matched.rests)
        for laps in placed[:finished]:
            self._add_pass(matched.leaf, laps, Remainder(laps), [])
        for laps, rest in zip(placed[finished:], matched.rests):
            self._add_pass(matched.leaf, laps, rest, matched.added)

    def _add_pass(self, leaf: Leaf, laps: tuple[int, ...], rest: Remainder, added: list[Slice]) -> None:
        node, count = leaf.node, 1 if leaf.is_read_by_all else len(self.lanes)
        source = _source(node, key_of(self._key, self._plan.seed, node.salt, *laps))
        slices, added_bytes = source.ordered(rest.slices), sum(each.size for each in added)
        if source.order is None:  # without a shuffle, new files come after the others
            new = {each.file for each in added}
            slices.sort(key=lambda each: each.file in new)
        size = sum(each.size for each in slices)
        # In a mix a lane ends, or loses the mixture, when its part of one source runs out early.
        has_other_lanes = self._plan.lanes != self._saved_lanes
        may_share = has_other_lanes or bool(leaf.levels) or len(slices) < count or not isinstance(node, Files)
        dealer = Dealer(source.splits, may_share)
        is_growing = count > self._saved_lanes and isinstance(node, Files)
        hands = dealer.deal_to_more(slices, count) if is_growing else dealer.deal(slices, count)
        total = source.total * len(self.lanes) // self._plan.lanes
        for index, own in enumerate(self.passes):
            hand = hands[index % count]
            begun = sum(each.is_begun for each in hand)
            # Files that were added start at once in their share of the spans, unless many begun ones are waiting.
            fresh = min(round(source.spans * added_bytes / max(1, size)), 2 * source.spans - begun, source.spans - 1)
            spans = [
                span for span in Dealer(source.splits, slack=1 / 4).deal(hand, source.spans, max(0, fresh)) if span
            ]
            read = len(range(index, total - size, len(self.lanes))) if source.total else 0
            own[Route(leaf.branches, laps).name] = msgspec.structs.replace(
                packed(spans or [[]], source.order, source.is_whole),
                number=0 if times_of(leaf.levels) else rest.number,
                read=read,
                left=round(min(1.0, size / total), 6) if total else 1.0,
            )
        self._go_on_counting(leaf, laps, rest)

    def _go_on_counting(self, leaf: Leaf, laps: tuple[int, ...], rest: Remainder) -> None:
        takes, indices = iter(rest.counts.takes), iter(rest.counts.indices)
        for node, branches, depth in reversed(leaf.counters):
            route = Route(branches, laps[:depth])
            if isinstance(node, TakeInOrder):
                count, owed = next(takes, (0, 0))
                self.takes.setdefault(
                    route.name, max(0, owed + (node.count - count) * len(self.lanes) // self._plan.lanes)
                )
            else:
                self.indices.setdefault(route.into(0).name, next(indices, 0))


class _Source(NamedTuple):
    """How one kind of source is dealt."""

    node: Node
    order: int | None
    """The key of its shuffle."""
    total: int
    spans: int = 1

    def splits(self, slice_: Slice) -> bool:
        if not isinstance(self.node, Files):
            return isinstance(self.node, Indexed)
        is_compressed = bool(slice_.place and slice_.place.get("codec"))  # although its name does not say so
        return self.node.splits(self.node.files.shards[slice_.file]) and not is_compressed

    def is_whole(self, slice_: Slice) -> bool:
        if not isinstance(self.node, Files) or not is_untouched(slice_):
            return False
        piece = self.node.selection[slice_.file]
        return (slice_.lo, slice_.hi) == (piece.lo, piece.hi)

    def ordered(self, slices: list[Slice]) -> list[Slice]:
        node = self.node
        slices = joined(slices, lambda file: node.files.shards[file].size if isinstance(node, Files) else 0)
        if isinstance(node, Indexed) and self.order is not None:
            return [part for each in slices for part in _permuted(each, self.order)]
        places = {file: place for place, file in enumerate(in_order({each.file for each in slices}, self.order))}
        return sorted(slices, key=lambda each: places[each.file])


def _source(node: Node, key: int) -> _Source:
    if isinstance(node, Files):
        total = sum(piece.hi - piece.lo for piece in node.selection.values())
        return _Source(node, key if node.shuffle else None, total, node.streams)
    if isinstance(node, Indexed):
        return _Source(node, key if node.shuffle else None, node.length)
    return _Source(node, None, 0)


def _permuted(slice_: Slice, key: int) -> list[Slice]:
    """Map-style data that was not shuffled before. A pass that was keeps its order, or its state would grow."""
    if slice_.share or any(step.key is not None for step in slice_.order):
        return [slice_]
    parts = cut(slice_, 0) if slice_.done else (slice_,)
    if parts is None:
        return [slice_]
    *head, rest = parts
    size = rest.hi - rest.lo
    return [*head, Slice(hi=size, order=(Step(rest.lo, 1, key, size), *rest.order))]
