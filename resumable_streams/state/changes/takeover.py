"""Starting the lanes of a new plan on what the lanes of a saved one have not read."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import msgspec

from ...core.description import Description
from ...core.inheritance import Absent, Inheritance, Pass, in_order, packed
from ...core.node import Node
from ...core.plan import Plan, digest
from ...core.portion import Portion, Step
from ...core.randomness import key_of
from ...core.route import Route
from ...sources.files import Files
from ...sources.indexed import Indexed
from ...stages.take_in_order import TakeInOrder
from ..lane_snapshot import LaneSnapshot
from ..progress import counts_in
from ..snapshot import Snapshot
from .dealing import Dealer
from .laps import LapTable, times_of
from .matching import Claim, Match, Matching
from .portions import cut, joined
from .recovery import Recovery
from .remainder import Reading, Remainder, Rest
from .saved_plan import SavedPlan
from .sources import SavedSource, counts_rows
from .tree import Leaf, leaves_of
from .unread import Passes, absent_entry, for_files, is_untouched, leaving, passes_of


class Takeover:
    """`saved` has the nodes of `saved_plan`, and the description that the state has."""

    def __init__(
        self, saved: Snapshot, description: Description, saved_plan: SavedPlan, plan: Plan, matching: Matching
    ) -> None:
        self._saved, self._description, self._plan, self._matching = saved, description, plan, matching
        self._saved_leaves, self._leaves = leaves_of(saved_plan.root), leaves_of(plan.root)
        self.recovery = Recovery(saved_plan.can_run)
        self.partly_used = 0
        """How many rows have had some of their outputs handed on, and will be read again."""
        self.leaves = [*self._saved_leaves, *self._leaves]
        self.has_laps = any(times_of(leaf.levels) for leaf in self.leaves)
        self.absent_files: dict[str, str] = {}

    def lanes(self, old: Sequence[int], new: Sequence[int]) -> dict[int, LaneSnapshot]:
        """Deal what the lanes `old` have not read to the lanes `new`. That is all lanes, or one lane to itself."""
        saved = self._saved
        remainder = Remainder(saved.plan.root, [self._reading(number) for number in old], self.recovery)
        self.partly_used += remainder.partly_used
        passes = {each: passes_of(each, self._saved_leaves, remainder, list(old)) for each in self._matching.saved}
        passes = {source: found for source, found in passes.items() if found}
        changes = 1 + max(saved.lanes[number].inherited.changes for number in old)
        deal = _Deal(self._plan, new, key_of(saved.epoch, changes), lanes_changed=saved.plan.lanes != self._plan.lanes)
        # A source that returns joins the others on their lap.
        for match in sorted(self._matching.matches, key=lambda each: not each.saved or bool(each.saved.absent)):
            branches = match.source.branches
            for index, leaf in enumerate(each for each in self._leaves if each.branches[: len(branches)] == branches):
                self._inherit(
                    deal, match, leaf, {source: found[min(index, len(found) - 1)] for source, found in passes.items()}
                )
        absent = self._absent(passes, new)
        counts = counts_in(self._description, [saved.lanes[number] for number in old])
        rows = sum(saved.lanes[number].rows for number in old)
        return {
            number: LaneSnapshot(
                saved.lanes[number].rows if len(old) == len(new) else len(range(index, rows, len(new))),
                inherited=Inheritance(
                    changes=changes,
                    passes=deal.passes[index],
                    laps=deal.table.laps,
                    takes={name: len(range(index, count, len(new))) for name, count in deal.takes.items()},
                    indices=deal.indices,
                    absent=absent[index],
                    bad_rows=0 if index else counts.bad_rows,
                    bad_files=0 if index else counts.bad_files,
                ),
            )
            for index, number in enumerate(new)
        }

    def _reading(self, number: int) -> Reading:
        lane, (_, position, trail, _) = self._saved.lane(number), self._saved.lanes[number]
        ledger = trail.whole() if trail else self.recovery.ledger(self._saved.plan.root, lane, position)
        return Reading(lane, position, ledger)

    def _inherit(self, deal: "_Deal", match: Match, leaf: Leaf, passes: Mapping[SavedSource, Passes]) -> None:
        node, added = leaf.node, []
        if isinstance(node, Files):
            if match.saved and counts_rows(match.saved.description):  # the rest after a skip, which is as it was
                match = replace(match, claims=[Claim(match.saved, list(range(len(node.files.shards))))])
            if not (sources := [claim.saved for claim in match.claims if claim.saved in passes]):
                return
            known = {file for claim in match.claims if claim.saved in passes for file in claim.places}
            files = [file for file in node.selection if file not in known]
            is_all = len(deal.lanes) == self._plan.lanes
            added = (
                list(map(node.whole_file, files))
                if is_all
                else node.portions_for(deal.lanes[0], self._plan.lanes, files)
            )
            first, rests = passes[sources[0]], for_files(match, node, passes, added)
        elif match.saved and match.saved in passes:
            first, rests = passes[match.saved], passes[match.saved].rests
        else:
            return
        numbers = [rest.number for rest in rests]
        if first.inner_times != times_of(leaf.levels)[1:]:
            numbers = [numbers[0] + ahead for ahead in range(len(rests))]
        for laps, rest in zip(deal.table.place(leaf.levels, numbers), rests):
            deal.add(leaf, laps, rest, added)

    def _absent(self, passes: Mapping[SavedSource, list[Passes]], lanes: Sequence[int]) -> list[list[Absent]]:
        entries: list[list[Absent]] = [[] for _ in lanes]
        copies: Counter[str] = Counter()
        for source, found in passes.items():
            if left := leaving(source, found, self._matching, knows_all_lanes=len(lanes) == self._plan.lanes):
                name = digest(left.description)
                for index, own in enumerate(entries):
                    own.append(absent_entry(left, copies[name], index, len(lanes)))
                copies[name] += 1
                if left.files:
                    self.absent_files[left.files.digest] = left.files.packed
        return entries


class _Deal:
    """The inheritances of some lanes, as they are put together."""

    def __init__(self, plan: Plan, lanes: Sequence[int], key: int, *, lanes_changed: bool) -> None:
        self._plan, self.lanes, self._key, self._lanes_changed = plan, lanes, key, lanes_changed
        self.passes: list[dict[str, Pass]] = [{} for _ in lanes]
        self.table = LapTable()
        self.takes: dict[str, int] = {}
        self.indices: dict[str, int] = {}

    def add(self, leaf: Leaf, laps: tuple[int, ...], rest: Rest, added: list[Portion]) -> None:
        node, count = leaf.node, 1 if leaf.is_read_by_all else len(self.lanes)
        source = _source(node, key_of(self._key, self._plan.seed, node.salt, *laps))
        portions, added_bytes = source.ordered(rest.portions), sum(each.size for each in added)
        if source.order is None:  # without a shuffle, new files come after the others
            new = {each.file for each in added}
            portions.sort(key=lambda each: each.file in new)
        size = sum(each.size for each in portions)
        # In a mix a lane ends, or loses the mixture, when its part of one source runs out early.
        may_share = self._lanes_changed or bool(leaf.levels) or len(portions) < count or not isinstance(node, Files)
        hands = Dealer(source.splits, may_share).deal(portions, count)
        total = source.total * len(self.lanes) // self._plan.lanes
        for index, own in enumerate(self.passes):
            hand = hands[index % count]
            begun = sum(each.is_begun for each in hand)
            # Files that were added start at once in their share of the spans, unless many begun ones are waiting.
            fresh = min(round(source.spans * added_bytes / max(1, size)), 2 * source.spans - begun, source.spans - 1)
            spans = [span for span in Dealer(source.splits).deal(hand, source.spans, max(0, fresh)) if span]
            read = len(range(index, total - size, len(self.lanes))) if source.total else 0
            own[Route(leaf.branches, laps).name] = msgspec.structs.replace(
                packed(spans or [[]], source.order, source.is_whole),
                number=0 if times_of(leaf.levels) else rest.number,
                read=read,
                left=round(min(1.0, size / total), 6) if total else 1.0,
            )
        self._go_on_counting(leaf, laps, rest)

    def _go_on_counting(self, leaf: Leaf, laps: tuple[int, ...], rest: Rest) -> None:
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

    def splits(self, portion: Portion) -> bool:
        if not isinstance(self.node, Files):
            return isinstance(self.node, Indexed)
        is_compressed = bool(portion.place and portion.place.get("codec"))  # although its name does not say so
        return self.node.splits(self.node.files.shards[portion.file]) and not is_compressed

    def is_whole(self, portion: Portion) -> bool:
        if not isinstance(self.node, Files) or not is_untouched(portion):
            return False
        piece = self.node.selection[portion.file]
        return (portion.lo, portion.hi) == (piece.lo, piece.hi)

    def ordered(self, portions: list[Portion]) -> list[Portion]:
        node = self.node
        portions = joined(portions, lambda file: node.files.shards[file].size if isinstance(node, Files) else 0)
        if isinstance(node, Indexed) and self.order is not None:
            return [part for each in portions for part in _permuted(each, self.order)]
        places = {file: place for place, file in enumerate(in_order({each.file for each in portions}, self.order))}
        return sorted(portions, key=lambda each: places[each.file])


def _source(node: Node, key: int) -> _Source:
    if isinstance(node, Files):
        total = sum(piece.hi - piece.lo for piece in node.selection.values())
        return _Source(node, key if node.shuffle else None, total, node.streams)
    if isinstance(node, Indexed):
        return _Source(node, key if node.shuffle else None, node.length)
    return _Source(node, None, 0)


def _permuted(portion: Portion, key: int) -> list[Portion]:
    """Map-style data that was not shuffled before. A pass that was keeps its order, or its state would grow."""
    if portion.share or any(step.key is not None for step in portion.order):
        return [portion]
    *head, rest = (cut(portion, 0) or [portion, None]) if portion.done else [portion]
    if rest is None:
        return [portion]
    size = rest.hi - rest.lo
    return [*filter(None, head), Portion(hi=size, order=(Step(rest.lo, 1, key, size), *rest.order))]
