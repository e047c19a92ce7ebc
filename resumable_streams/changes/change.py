"""Starting the lanes of a new plan on what the lanes of a saved one have not read."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ..core.description import Description
from ..core.plan import Plan, digest
from ..ledger.assignments import Absent, Carryover
from ..ledger.counters import total
from ..ledger.slices import Slice
from ..randomness import key_of
from ..sources.files.node import Files
from ..state.counts import counts_in
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from .assign import AssignmentBuilder, MatchedSource
from .counting_on import carried, outermost_mix, scheduled
from .laps import laps_of, times_of
from .matching import Claim, Match, Matching
from .recovery import Recovery
from .remainder import Reading, RemainderFinder
from .saved_plan import SavedPlan
from .sources import SavedSource
from .tree import leaves_of
from .unread import Passes, absent_entry, for_files, leaving, passes_of


class Change:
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
        remainder = RemainderFinder(saved.plan.root, [self._reading(number) for number in old], self.recovery)
        self.partly_used += remainder.partly_used
        passes = {each: passes_of(each, self._saved_leaves, remainder, list(old)) for each in self._matching.saved}
        passes = {source: found for source, found in passes.items() if found}
        changes = 1 + max(saved.lanes[number].carryover.changes for number in old)
        builder = AssignmentBuilder(self._plan, new, key_of(saved.epoch, changes), saved.plan.lanes)
        sources = [matched for match in self._matching.matches for matched in self._matched_sources(match, passes, new)]
        # The source that is furthest behind decides the lap. One that returns joins the others on theirs.
        for matched in sorted(
            sources, key=lambda each: (each.returns, laps_of(each.leaf.levels, each.rests[0].number))
        ):
            builder.add(matched)
        absent = self._absent(passes, new)
        counts = counts_in(self._description, [saved.lanes[number] for number in old])
        rows = sum(saved.lanes[number].rows for number in old)
        before = [saved.lanes[number] for number in old]
        counters = [carried(lane, self._description, self._plan.description, self._matching) for lane in before]
        count = self._scheduled([lane._replace(counters=each) for lane, each in zip(before, counters)])
        if len(old) != len(new):
            counters = [total(counters, 1 / len(new))] * len(new)
        return {
            number: LaneSnapshot(
                saved.lanes[number].rows if len(old) == len(new) else len(range(index, rows, len(new))),
                carryover=Carryover(
                    changes=changes,
                    assignments=builder.passes[index],
                    laps=builder.table.laps,
                    takes={name: len(range(index, owed, len(new))) for name, owed in builder.takes.items()},
                    indices=builder.indices,
                    scheduled=count,
                    absent=absent[index],
                    bad_rows=0 if index else round(counts.bad_rows),
                    bad_files=0 if index else round(counts.bad_files),
                ),
                counters=counters[index],
            )
            for index, number in enumerate(new)
        }

    def _scheduled(self, lanes: Sequence[LaneSnapshot]) -> float:
        mix = outermost_mix(self._plan.description)
        return scheduled(self._description, lanes, self._saved.plan.lanes, mix["by"]) if mix and lanes else 0.0

    def _reading(self, number: int) -> Reading:
        lane, (_, position, lazy_ledger, *_) = self._saved.lane(number), self._saved.lanes[number]
        ledger = lazy_ledger.whole() if lazy_ledger else self.recovery.ledger(self._saved.plan.root, lane, position)
        return Reading(lane, position, ledger)

    def _matched_sources(
        self, match: Match, passes: Mapping[SavedSource, list[Passes]], lanes: Sequence[int]
    ) -> Iterator[MatchedSource]:
        """Each leaf of a present source that has a past, with what is unread of it."""
        saved, branches = match.saved, match.source.branches
        for index, leaf in enumerate(each for each in self._leaves if each.branches[: len(branches)] == branches):
            added: list[Slice] = []
            if saved in passes and saved and not isinstance(match.node, Files):
                found = passes[saved][index]
                if isinstance(leaf.node, Files):  # the rest after a `skip`, whose files are as they were
                    claim = Claim(saved, list(range(len(leaf.node.files.shards))))
                    found = for_files(leaf.node, [(claim, found)], added)
            elif isinstance(leaf.node, Files) and (claims := [each for each in match.claims if each.saved in passes]):
                added = self._added(leaf.node, claims, lanes)
                found = for_files(leaf.node, [(each, passes[each.saved][0]) for each in claims], added)
            else:
                continue
            rests = found.rests
            if found.inner_times != times_of(leaf.levels)[1:]:
                rests = [replace(each, number=rests[0].number + ahead) for ahead, each in enumerate(rests)]
            yield MatchedSource(leaf, rests, added, returns=not saved or bool(saved.absent))

    def _added(self, node: Files, claims: list[Claim], lanes: Sequence[int]) -> list[Slice]:
        known = {file for claim in claims for file in claim.places}
        files = [file for file in node.corpus.whole_files if file not in known]
        if len(lanes) == self._plan.lanes:
            return list(map(node.whole_file, files))
        return node.corpus.part_of(files, lanes[0], self._plan.lanes)

    def _absent(self, passes: Mapping[SavedSource, list[Passes]], lanes: Sequence[int]) -> list[list[Absent]]:
        entries: list[list[Absent]] = [[] for _ in lanes]
        copies: Counter[str] = Counter()
        for source, found in passes.items():
            if left := leaving(source, found, self._matching, knows_all_lanes=len(lanes) == self._plan.lanes):
                name = digest(left.description)
                for index, own in enumerate(entries):
                    own.append(absent_entry(left, source.name, copies[name], index, len(lanes)))
                copies[name] += 1
                if left.files:
                    self.absent_files[left.files.digest] = left.files.packed
        return entries
