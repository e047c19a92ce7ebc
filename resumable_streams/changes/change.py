"""Starting the lanes of a new plan on what the lanes of a saved one have not read: steps 3 and 4 of a change."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from ..core.plan import Plan, digest
from ..ledger.assignments import Absent, Carryover
from ..ledger.counters import total
from ..randomness import key_of
from ..state.counts import counts_in
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from .absent import departure, remainders_in
from .assign import Assigner, Remainders
from .counters import carried, scheduled
from .laps import pass_number, times_of
from .leaves import leaves_below, leaves_of
from .matching import Matching
from .partial_laps import has_begun, raised_parts, too_late
from .recovery import Recovery
from .remainder import Remainder, RemainderFinder, SavedLane
from .saved_plan import RunnablePlan
from .sources import SavedSource, outermost_mix


class Change:
    def __init__(self, saved: Snapshot, runnable: RunnablePlan, plan: Plan, matching: Matching) -> None:
        self._saved, self._root, self._plan, self._matching = saved, runnable.root, plan, matching
        self._saved_leaves = leaves_of(runnable.root)
        self.leaves = [*self._saved_leaves, *leaves_of(plan.root)]
        self.recovery = Recovery(runnable.can_run)
        self._same_functions = runnable.same_functions
        self.partly_used = 0
        """How many rows have had some of their outputs handed on, and will be read again."""
        self.continued = 0
        """How many documents go on where they were."""
        self.absent_files: dict[str, str] = {}

    def lanes(self, old: Sequence[int], new: Sequence[int]) -> dict[int, LaneSnapshot]:
        """Deal what the lanes `old` have not read to the lanes `new`. That is all lanes, or one lane to itself."""
        saved, before = self._saved, [self._saved.lanes[number] for number in old]
        remainders, changes = self._remainders(old), 1 + max(lane.carryover.changes for lane in before)
        assigner = Assigner(self._plan, new, key_of(saved.epoch, changes), saved.plan.lanes)
        assigner.assign(self._matching, remainders)
        absent, counts = self._absent(remainders, new), counts_in(saved.plan.root, before)

        counters = carried(before, saved.plan.root, self._plan.root, self._matching)
        count = 0.0
        if mix := outermost_mix(self._plan.root):
            renamed = [lane._replace(counters=each) for lane, each in zip(before, counters)]
            count = scheduled(saved.plan, renamed, mix.by)
        if len(old) == len(new):
            rows = [saved.lanes[number].rows for number in new]
        else:
            in_all = sum(lane.rows for lane in before)
            rows = [len(range(index, in_all, len(new))) for index in range(len(new))]
            counters = [total(counters, 1 / len(new))] * len(new)

        lanes = {}
        for index, number in enumerate(new):
            carryover = Carryover(
                changes=changes,
                assignments=assigner.assignments[index],
                laps=assigner.table.laps,
                takes={name: len(range(index, owed, len(new))) for name, owed in assigner.takes.items()},
                indices=assigner.indices,
                scheduled=count,
                absent=absent[index],
                joined=assigner.joined,
                bad_rows=0 if index else round(counts.below("bad_rows")),
                bad_files=0 if index else round(counts.below("bad_files")),
            )
            lanes[number] = LaneSnapshot(rows[index], carryover=carryover, counters=counters[index])
        return lanes

    def _remainders(self, lanes: Sequence[int]) -> Remainders:
        finder = RemainderFinder(
            self._root, list(map(self._saved_lane, lanes)), self.recovery, same_functions=self._same_functions
        )
        self._refuse_late_raises(finder, lanes)
        self.partly_used += finder.partly_used
        self.continued += finder.continued
        found = {source: self._of_source(source, finder, lanes) for source in self._matching.saved}
        return {source: remainders for source, remainders in found.items() if remainders}

    def _refuse_late_raises(self, finder: RemainderFinder, numbers: Sequence[int]) -> None:
        if not any(level.limit and level.limit % 1 for leaf in self._saved_leaves for level in leaf.levels):
            return
        saved, leaves = self._saved, leaves_of(self._plan.root)
        lanes = [(saved.lanes[number], counts_in(saved.plan.root, [saved.lanes[number]])) for number in numbers]
        for match in self._matching.matches:
            if not match.saved or match.saved.absent:
                continue
            before = leaves_below(match.saved.branches, self._saved_leaves)
            for old, new in zip(before, leaves_below(match.source.branches, leaves)):
                for depth, limit in raised_parts(old, new):
                    if has_begun(old, depth, int(limit), finder.remainders[old.branches], lanes):
                        raise too_late(match.source.title, limit)

    def _saved_lane(self, number: int) -> SavedLane:
        lane, (_, position, lazy_ledger, *_) = self._saved.lane(number), self._saved.lanes[number]
        ledger = lazy_ledger.whole() if lazy_ledger else self.recovery.ledger(self._root, lane, position)
        return SavedLane(lane, position, ledger)

    def _of_source(self, source: SavedSource, finder: RemainderFinder, lanes: Sequence[int]) -> list[list[Remainder]]:
        if source.absent:
            return remainders_in([source.absent[lane] for lane in lanes if lane in source.absent])
        found = []
        for leaf in leaves_below(source.branches, self._saved_leaves):
            remainders, times = finder.remainders[leaf.branches], times_of(leaf.levels)
            if times:
                remainders = [replace(each, number=pass_number(leaf.levels, each.laps)) for each in remainders]
            found.append([replace(each, inner_times=times[1:]) for each in remainders])
        return found

    def _absent(self, remainders: Remainders, lanes: Sequence[int]) -> list[list[Absent]]:
        entries: list[list[Absent]] = [[] for _ in lanes]
        copies: Counter[str] = Counter()
        for source, found in remainders.items():
            if left := departure(source, found, self._matching, knows_all_lanes=len(lanes) == self._plan.lanes):
                name = digest(left.source)
                for index, own in enumerate(entries):
                    own.append(left.entry(source.name, copies[name], index, len(lanes)))
                copies[name] += 1
                if left.files:
                    self.absent_files[left.files.digest] = left.files.packed
        return entries
