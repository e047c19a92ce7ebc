"""Step 4 of a change: dealing the remainder of each source to the lanes of the new plan."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.plan import Plan
from ..ledger.assignments import Assignment
from ..ledger.joining import joined
from ..ledger.route import Route
from ..ledger.slices import Slice
from ..ledger.turns import Hand
from ..ledger.unmet import Unmet
from ..randomness import key_of
from ..sources.base import Divisible
from ..sources.files.corpus import Corpus
from .dealing import Dealer
from .laps import LapTable, laps_of, times_of
from .leaves import Leaf, leaves_below, leaves_of
from .matching import Claim, Match, Matching
from .remainder import Remainder
from .sources import SavedSource
from .turns import Dealt, deal_turns, new_hands

_MANY_CELLS = 32  # of a lane; beside them its other slices need not be cut to be even

Remainders = Mapping[SavedSource, list[list[Remainder]]]
"""For each leaf of a saved source, the passes that were under way."""


class MatchedSource(NamedTuple):
    """A leaf of the new plan that has a past."""

    leaf: Leaf
    remainders: list[Remainder]
    added: list[Slice]
    """The new files among their slices."""
    returns: bool
    """Whether the saved plan lacked it."""


class Assigner:
    """Collects, for each new lane, the slices that it will read after a change."""

    def __init__(self, plan: Plan, lanes: Sequence[int], key: int, saved_lanes: int) -> None:
        self._plan, self.lanes, self._key, self._saved_lanes = plan, lanes, key, saved_lanes
        self._leaves = leaves_of(plan.root)
        self.assignments: list[dict[str, Assignment]] = [{} for _ in lanes]
        self.table = LapTable()
        self.takes: dict[str, int] = {}
        self.indices: dict[str, int] = {}
        self.joined: list[str] = []

    def assign(self, matching: Matching, remainders: Remainders) -> None:
        sources = [each for match in matching.matches for each in self._matched_sources(match, remainders)]
        # The source that is furthest behind decides the lap. One that returns joins the others on theirs.
        sources.sort(key=lambda each: (each.returns, laps_of(each.leaf.levels, each.remainders[0].number)))
        for leaf, unread, added, _ in sources:
            placed = self.table.place(leaf.levels, [each.number for each in unread])
            finished = len(placed) - len(unread)
            for laps in placed[:finished]:
                self._add_pass(leaf, laps, Remainder(), [])
            for laps, remainder in zip(placed[finished:], unread):
                self._add_pass(leaf, laps, remainder, added)
        with_a_past = {each.leaf.branches for each in sources}
        new = (leaf for leaf in self._leaves if leaf.branches not in with_a_past)
        self.joined = [Route(leaf.branches, self.table.first_laps(leaf.levels)).name for leaf in new]

    def _matched_sources(self, match: Match, remainders: Remainders) -> Iterator[MatchedSource]:
        saved, branches = match.saved, match.source.branches
        claims = [each for each in match.claims if each.saved in remainders]
        for index, leaf in enumerate(leaves_below(branches, self._leaves)):
            corpus, added = leaf.node.corpus, []
            if corpus and claims:
                added = self._added(leaf.node, corpus, claims)
                unread = _in_present_files(corpus, [(each, remainders[each.saved][0]) for each in claims], added)
            elif saved and saved in remainders:
                unread = remainders[saved][index]
                if corpus:  # the rest after a `skip`, whose files are as they were
                    claim = Claim(saved, corpus, list(range(len(corpus.files.shards))))
                    unread = _in_present_files(corpus, [(claim, unread)], [])
            else:
                continue
            if unread[0].inner_times != times_of(leaf.levels)[1:]:
                unread = [replace(each, number=unread[0].number + ahead) for ahead, each in enumerate(unread)]
            yield MatchedSource(leaf, unread, added, returns=not saved or bool(saved.absent))

    def _added(self, source: Divisible, corpus: Corpus, claims: list[Claim]) -> list[Slice]:
        known = {file for claim in claims for file in claim.places}
        files = [file for file in corpus.whole_files if file not in known]
        whole = [corpus.whole_files[file] for file in files]
        if len(self.lanes) == self._plan.lanes or new_hands(source, whole, self._plan.lanes, 0):
            return whole
        return corpus.part_of(files, self.lanes[0], self._plan.lanes)

    def _add_pass(self, leaf: Leaf, laps: tuple[int, ...], remainder: Remainder, added: list[Slice]) -> None:
        source, corpus, count = leaf.node, leaf.node.corpus, 1 if leaf.is_read_by_all else len(self.lanes)
        order = key_of(self._key, self._plan.seed, source.salt, *laps) if source.is_shuffled else None
        slices, turns = self._with_turns(leaf, remainder, added, order)
        slices = source.arranged(slices, order)
        if order is None:  # without a shuffle, new files come after the others
            new = {each.file for each in added}
            slices.sort(key=lambda each: each.file in new)
        # In a mix a lane ends, or loses the mixture, when its part of one source runs out early.
        has_other_lanes = self._plan.lanes != self._saved_lanes
        may_share = has_other_lanes or bool(leaf.levels) or len(slices) < count or not corpus
        dealer, cells = Dealer(source.can_cut, may_share), sum(hand.length for hand in turns[0])
        if cells >= _MANY_CELLS:
            hands = Dealer(_never).deal(slices, count)
        elif corpus and count > self._saved_lanes:
            hands = dealer.deal_to_more(slices, count)
        else:
            hands = dealer.deal(slices, count)
        size = sum(each.size for each in slices) + sum(hand.size for own in turns for hand in own)
        total, added_size = source.total * len(self.lanes) // self._plan.lanes, sum(each.size for each in added)
        for index, own in enumerate(self.assignments):
            hand = hands[index % count]
            if cells:
                spans = Dealer(_never).deal(hand, min(source.span_count, cells + len(hand)))
            else:
                spans = _spans_of(hand, source, round(source.span_count * added_size / max(1, size)))
            assignment = Assignment.of(spans, order, corpus.is_whole if corpus else _never)
            own[Route(leaf.branches, laps).name] = assignment.but(
                hands=tuple(turns[index % count]),
                number=0 if times_of(leaf.levels) else remainder.number,
                read=len(range(index, total - size, len(self.lanes))),
                unmet=remainder.unmet.text(),
                left=round(min(1.0, size / total), 6) if total else 1.0,
            )
        self._go_on_counting(leaf, laps, remainder)

    def _with_turns(self, leaf: Leaf, remainder: Remainder, added: list[Slice], key: int | None) -> Dealt:
        source, corpus, count = leaf.node, leaf.node.corpus, 1 if leaf.is_read_by_all else len(self.lanes)
        slices = joined(remainder.slices, lambda file: corpus.files.shards[file].size if corpus else 0)
        if not (source.slice_bytes or remainder.hands):
            return Dealt(slices, [[] for _ in range(count)])
        if len(self.lanes) == self._plan.lanes:
            return deal_turns(source, slices, remainder.hands, added, count, key or 0)
        # One lane goes on with its own turns. All lanes must come to the same order of the added files by themselves.
        if not (fresh := new_hands(source, added, self._plan.lanes, key_of(self._plan.seed, source.salt))):
            return Dealt(slices, [list(remainder.hands)])
        new = {each.file for each in added}
        return Dealt([each for each in slices if each.file not in new], [[*remainder.hands, fresh[self.lanes[0]]]])

    def _go_on_counting(self, leaf: Leaf, laps: tuple[int, ...], remainder: Remainder) -> None:
        takes, indices = iter(remainder.numbering.takes), iter(remainder.numbering.indices)
        for link, branches, depth in reversed(leaf.counters):
            route = Route(branches, laps[:depth])
            if link.most_rows is not None:
                count, owed = next(takes, (0, 0))
                more = (link.most_rows - count) * len(self.lanes) // self._plan.lanes
                self.takes.setdefault(route.name, max(0, owed + more))
            else:
                self.indices.setdefault(route.into(0).name, next(indices, 0))


def _never(slice_: Slice) -> bool:
    return False


def _spans_of(hand: list[Slice], source: Divisible, for_added_files: int) -> list[list[Slice]]:
    """Files that were added start at once in their share of the spans, unless many begun ones are waiting."""
    count, begun = source.span_count, sum(each.is_begun for each in hand)
    fresh = max(0, min(for_added_files, 2 * count - begun, count - 1))
    return [span for span in Dealer(source.can_cut, slack=1 / 4).deal(hand, count, fresh) if span] or [[]]


def _in_present_files(
    corpus: Corpus, claims: list[tuple[Claim, list[Remainder]]], added: list[Slice]
) -> list[Remainder]:
    """A file that has come from another source goes on here, pass by pass. `added` is read on every pass."""
    first, result = claims[0][1], []
    for ahead in range(max(len(remainders) for _, remainders in claims)):
        slices, hands, unmet = list(added), list[Hand](), {each.file for each in added if not ahead}
        for claim, remainders in claims:
            if ahead < len(remainders):
                slices += _renumbered(corpus, claim, remainders[ahead])
                hands += _renumbered_hands(corpus, claim, remainders[ahead].hands)
                unmet |= remainders[ahead].unmet.renumbered(range(len(claim.places)), claim.places.__getitem__)
            else:
                slices += [corpus.whole_files[file] for file in sorted(corpus.whole_files.keys() & claim.places)]
        beyond = max(0, ahead + 1 - len(first))
        remainder = first[ahead - beyond]
        files = Unmet(is_all=True) if unmet >= corpus.whole_files.keys() else Unmet(frozenset(unmet))
        result.append(replace(remainder, slices=slices, hands=hands, number=remainder.number + beyond, unmet=files))
    return result


def _renumbered_hands(corpus: Corpus, claim: Claim, hands: Sequence[Hand]) -> Sequence[Hand]:
    if not hands or claim.places == list(range(len(claim.places))):
        return hands
    return claim.saved.listed_corpus.renumbered(hands, claim.places.__getitem__, corpus)


def _renumbered(corpus: Corpus, claim: Claim, remainder: Remainder) -> Iterator[Slice]:
    # Reading rules 1 number the rows as the later ones do, unless some were skipped.
    saved = claim.saved.corpus
    has_moved_on = saved and saved.reader.rules == 1 and corpus.reader.rules > 1
    keeps_rules = saved and has_moved_on and (corpus.reader.skip_bad or saved.config.skips)
    for slice_ in remainder.slices:
        file = claim.places[slice_.file]
        if file is None or not (whole := corpus.whole_files.get(file)):
            continue
        if slice_.lo < whole.hi or not whole.hi:
            slice_ = slice_.but(file=file, lo=max(slice_.lo, whole.lo), hi=min(slice_.hi, whole.hi))
            yield slice_.but(rules=1) if keeps_rules and (slice_.has_used_rows or slice_.share) else slice_
