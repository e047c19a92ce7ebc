"""Assigning the unread slices of each source to the lanes of the new plan."""

from collections.abc import Sequence
from typing import NamedTuple

from ..core.plan import Plan
from ..ledger.assignments import Assignment
from ..ledger.joining import joined
from ..ledger.route import Route
from ..ledger.slices import Slice
from ..randomness import key_of
from ..sources.base import Divisible
from ..stages.take_in_order import TakeInOrder
from .dealing import Dealer
from .laps import LapTable, times_of
from .remainder import Remainder
from .tree import Leaf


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
        source, corpus, count = leaf.node, leaf.node.corpus, 1 if leaf.is_read_by_all else len(self.lanes)
        order = key_of(self._key, self._plan.seed, source.salt, *laps) if source.is_shuffled else None
        slices = joined(rest.slices, lambda file: corpus.files.shards[file].size if corpus else 0)
        slices = source.arranged(slices, order)
        if order is None:  # without a shuffle, new files come after the others
            new = {each.file for each in added}
            slices.sort(key=lambda each: each.file in new)
        # In a mix a lane ends, or loses the mixture, when its part of one source runs out early.
        has_other_lanes = self._plan.lanes != self._saved_lanes
        may_share = has_other_lanes or bool(leaf.levels) or len(slices) < count or not corpus
        dealer = Dealer(source.can_cut, may_share)
        if corpus and count > self._saved_lanes:
            hands = dealer.deal_to_more(slices, count)
        else:
            hands = dealer.deal(slices, count)
        size, added_size = sum(each.size for each in slices), sum(each.size for each in added)
        total = source.total * len(self.lanes) // self._plan.lanes
        for index, own in enumerate(self.passes):
            spans = _spans_of(hands[index % count], source, round(source.span_count * added_size / max(1, size)))
            assignment = Assignment.of(spans, order, corpus.is_whole if corpus else lambda each: False)
            own[Route(leaf.branches, laps).name] = assignment.but(
                number=0 if times_of(leaf.levels) else rest.number,
                read=len(range(index, total - size, len(self.lanes))),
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


def _spans_of(hand: list[Slice], source: Divisible, for_added_files: int) -> list[list[Slice]]:
    """Files that were added start at once in their share of the spans, unless many begun ones are waiting."""
    count, begun = source.span_count, sum(each.is_begun for each in hand)
    fresh = max(0, min(for_added_files, 2 * count - begun, count - 1))
    return [span for span in Dealer(source.can_cut, slack=1 / 4).deal(hand, count, fresh) if span] or [[]]
