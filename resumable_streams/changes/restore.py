"""Turning a saved state back into a snapshot of the present plan."""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple, cast

from ..core.description import Description, sources_of
from ..core.node import Node, walk
from ..core.plan import Plan
from ..errors import StateMismatchError, logger, warn
from ..formats.base import RULES
from ..sources.files.node import Files
from ..stages.interleave.node import Interleave
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..stages.version1 import as_released
from ..state.defaults import report_kept_defaults, with_present_rules, with_saved_defaults
from ..state.lane_snapshot import LaneSnapshot
from ..state.merging import as_one, missing_lanes
from ..state.positions import Visit, open_files, walk_position
from ..state.schema import window_names
from ..state.snapshot import Snapshot
from ..state.window_files import WindowFiles
from ..state.windows import Attacher, hinted_window
from .change import Change
from .counting_on import outermost_mix, scheduled
from .differences import CHANGES, Difference, differences_in, in_features, refuse_unless_allowed
from .hold_outs import refuse_edited_filters, refuse_renumbering
from .matching import claim_files, mark_rewritten, match_sources
from .saved_plan import SavedPlan, with_saved_facts
from .sources import Path, counts_rows, described, under
from .tree import leaves_of
from .verification import depends_on_functions, still_fits
from .wording import some


class Wanted(NamedTuple):
    """The lanes that the loading side asks for."""

    lanes: int | None
    default_lanes: int = 1
    own_lanes: Callable[[int], Iterable[int]] = range
    """Those of this process, given how many there are."""


def restore(
    plan: Plan,
    wanted: Wanted,
    saved: object,
    allow: Collection[str],
    manifest: Mapping[str, str] | None,
    windows: WindowFiles | None = None,
) -> Snapshot:
    """The snapshot that `saved` stands for in `plan`, or a refusal that names the difference."""
    if isinstance(allow, bool):
        raise ValueError(f'allow names the kinds of change, as in allow={{"pipeline"}}: any of {sorted(CHANGES)}.')
    allow = frozenset([allow] if isinstance(allow, str) else allow or ())
    if unknown := allow.difference(CHANGES):
        raise ValueError(f"allow may hold {sorted(CHANGES)}, and holds {sorted(unknown)}.")
    with _without_garbage_collection():
        return _Restoring(plan, wanted, saved, allow, manifest or {}, windows).snapshot()


@contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """A large job's state makes millions of small objects, and looking for cycles among them would double the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _refuse_hidden_sources(root: Node, saved: Description) -> None:
    """They would count as removed, so an `allow=` would start their rows again."""
    sources = [node for node in walk(root) if isinstance(node, Files)]
    before = {each["files"]["digest"] for each in sources_of(saved) if "files" in each}
    if before <= {node.files.summary["digest"] for node in sources}:
        return
    for node in sources:
        if node.reader.hides_sources and node.files.summary["digest"] not in before:
            raise StateMismatchError(f"This state is good, but its files cannot be found: {node.reader.hides_sources}.")


class _Restoring:
    def __init__(
        self,
        plan: Plan,
        wanted: Wanted,
        saved: object,
        allow: frozenset[str],
        manifest: Mapping[str, str],
        windows: WindowFiles | None,
    ) -> None:
        state = self._state = as_one(saved)
        self._wanted, self._allow, self._manifest = wanted, allow, manifest
        self._count = wanted.lanes or (wanted.default_lanes if "lanes" in allow else state["lane_count"])
        self._lanes = {int(number): LaneSnapshot.of(lane) for number, lane in state["lanes"].items()}
        self._is_whole = len(self._lanes) == state["lane_count"]
        self._built, plan = plan, with_saved_defaults(plan, state)
        plan = as_released(plan) if state.get("rules", 1) == 1 else plan
        self._plan = replace(plan, seed=state["seed"], seed_is_shared=True, lanes=state["lane_count"])
        _refuse_hidden_sources(plan.root, state["plan"])
        self._matching = match_sources(plan.root, state["plan"], self._lanes, manifest)
        self._has_hints, self._window_files = bool(window_names(state)), windows
        self._attacher = Attacher(state.get("windows", {}), windows.read if windows else None)

    def snapshot(self) -> Snapshot:
        snapshot = self._fitted()
        report_kept_defaults(self._built, snapshot.plan)
        if not self._has_hints:
            return snapshot
        lanes = self._with_windows(snapshot.lanes, self._wanted.own_lanes(snapshot.plan.lanes))
        if "windows" in self._state:  # a loader that takes over a stream's state may have other lanes than the stream
            lanes = {number: lane.with_restarts(self._attacher.if_held) for number, lane in lanes.items()}
        if lacking := self._attacher.lacking:
            _warn_of_lacking(self._files_that_need(lacking), self._window_files)
        return replace(snapshot, lanes=lanes)

    def _with_windows(self, lanes: Mapping[int, LaneSnapshot], opened: Iterable[int]) -> dict[int, LaneSnapshot]:
        """`lanes`, with the windows of those that will be opened."""
        numbers = [number for number in opened if number in lanes] if self._has_hints else []
        return {**lanes, **{number: lanes[number].with_restarts(self._attacher.needed) for number in numbers}}

    def _files_that_need(self, windows: list[str]) -> list[str]:
        """The data files' names. A window of a file that is not open, but waits in a remainder, goes by its own."""
        opened = (each for lane in self._lanes.values() for each in open_files(self._state["plan"], lane.position))
        files = {hinted_window(each["place"].get("restart", {})): each["file"] for each in opened}
        return sorted({files.get(window, window) for window in windows})

    def _fitted(self) -> Snapshot:
        differences = self._differences()
        refuse_unless_allowed(differences, self._allow)
        if "pipeline" not in self._allow:
            for each in (each for each in differences if each.only_warns):
                warn(f'{each.text}. If it gives other rows than it did, pass allow={{"pipeline"}}.')
            differences = [each for each in differences if not each.only_warns]
        if not all(each.is_ahead for each in differences):
            return self._taken_over(differences)
        state, plan = self._state, self._plan
        root = with_saved_facts(plan.root, state["plan"], plan.rules, state["epoch"]).resolve(plan.lanes)
        snapshot = self._snapshot(replace(plan, root=root), self._lanes, {})
        if differences or ("pipeline" in self._allow and depends_on_functions(root)):
            return self._verified(snapshot, differences)
        return snapshot

    def _differences(self) -> list[Difference]:
        state, matching = self._state, self._matching
        if "files" in self._allow and self._is_whole:
            mark_rewritten(matching, state["plan"], self._lanes)
        claim_files(matching, self._manifest)
        refuse_renumbering(matching, self._manifest)
        if "pipeline" in self._allow:
            refuse_edited_filters(matching, self._plan.rules, state["epoch"])
        opened = [anchor for lane in self._lanes.values() for anchor in open_files(state["plan"], lane.position)]
        mix, lanes = outermost_mix(state["plan"]), list(self._lanes.values())
        count = scheduled(state["plan"], lanes, state["lane_count"], mix["by"]) if mix and lanes else 0
        found = differences_in(matching, opened, count)
        old, new = state["features"], self._plan.features
        # Other stages or files explain other features, and are the better thing to name.
        is_unexplained = all(each.only_warns or each.is_ahead or each.allowed_by == ("weights",) for each in found)
        if is_unexplained and old and new and old != new:
            found.append(in_features(old, new))
        if self._count != state["lane_count"]:
            hint = "" if "lanes" in self._allow else "Without lanes=, the stream takes the state's. "
            found.append(Difference(f"lanes was {state['lane_count']} and is {self._count} now", ("lanes",), hint=hint))
        return found

    def _snapshot(self, plan: Plan, lanes: Mapping[int, LaneSnapshot], new_lists: Mapping[str, str]) -> Snapshot:
        state, known = self._state, {**self._manifest, **new_lists}
        entries = [entry for lane in lanes.values() for entry in lane.carryover.absent]
        absent = [source for entry in entries for source in sources_of(cast(Description, entry.source))]
        digests = [each["files"]["digest"] for each in absent if "files" in each]
        plan = replace(plan, absent_files={digest: known[digest] for digest in digests if digest in known})
        turn = state["turn"] if plan.lanes == state["lane_count"] else state["rows"] % plan.lanes
        order = (turn, state["rows"], state["batches"], state["finished"])
        return Snapshot(plan, state["world_size"], state["epoch"], lanes, *order)

    def _verified(self, snapshot: Snapshot, ahead: list[Difference]) -> Snapshot:
        """Each process checks its own lanes, and a lane that does not fit starts on its own remainder.

        An edit of a schedule's future is checked too, because a block in hand can reach into that future.
        """
        plan = snapshot.plan
        together = plan.lanes == 1 or any(leaf.is_read_by_all for leaf in leaves_of(plan.root))
        numbers = self._lanes if together else self._wanted.own_lanes(plan.lanes)
        own = [number for number in numbers if number in self._lanes]
        self._lanes = self._with_windows(self._lanes, own)
        snapshot = replace(snapshot, lanes=self._lanes)
        if not (misfits := [number for number in own if not still_fits(snapshot, number, strictly=bool(ahead))]):
            return snapshot
        differences = ahead or [
            Difference("a function gives other rows than it did, or cannot be shown to give the same")
        ]
        if together:
            return self._taken_over(differences)
        change = self._change_to(plan)
        lanes = {**self._lanes, **{number: change.lanes([number], [number])[number] for number in misfits}}
        _report(differences, change)
        return self._snapshot(plan, lanes, change.absent_files)

    def _change_to(self, plan: Plan) -> Change:
        state, old = self._state, self._plan
        same_functions = "pipeline" not in self._allow
        saved = SavedPlan(
            state["plan"], old.root, self._matching, old.rules, state["epoch"], same_functions=same_functions
        )
        snapshot = Snapshot(replace(old, root=saved.root), state["world_size"], state["epoch"], self._lanes)
        return Change(snapshot, state["plan"], saved, plan, self._matching)

    def _taken_over(self, differences: list[Difference]) -> Snapshot:
        state, count = self._state, self._count
        keeps_sizes = all(each.allowed_by in (("lanes",), ("weights",)) for each in differences)
        plan = self._plan
        if "pipeline" in self._allow and any("pipeline" in each.allowed_by for each in differences):
            plan = with_present_rules(plan)
        root = self._with_sources_facts(plan.root, (), keeps_sizes).resolve(count)
        plan = replace(plan, root=root, lanes=count)
        # Where a ledger does not tell which rows are done, the change builds the lane's blocks again.
        shares_rows = any(visit.kind == ShardByRow.kind for visit in self._visits()) if self._has_hints else False
        replayed = [number for number, lane in self._lanes.items() if shares_rows or lane.lazy_ledger is None]
        self._lanes = self._with_windows(self._lanes, replayed)
        change = self._change_to(plan)
        if self._is_whole:
            lanes = change.lanes(list(self._lanes), range(count))
        else:
            lanes = self._lane_by_lane(change, plan)
        for node in walk(root) if count > state["lane_count"] else ():
            if isinstance(node, (ShardByRow, Select)) and (cost := node.explain(count)):
                warn(f"{cost}.")
        _report(differences, change)
        return self._snapshot(plan, lanes, change.absent_files)

    def _visits(self) -> Iterator[Visit]:
        for lane in self._lanes.values():
            yield from walk_position(self._state["plan"], lane.position)

    def _lane_by_lane(self, change: Change, plan: Plan) -> dict[int, LaneSnapshot]:
        """For one rank's state, which tells nothing of the other ranks' lanes."""
        state = self._state
        remedy = "Load the whole job's state: that of save() or gather_state(), or a list of every rank's."
        if plan.lanes != state["lane_count"] or any(leaf.is_read_by_all for leaf in change.leaves):
            missing = missing_lanes(state, range(state["lane_count"]))
            raise StateMismatchError(f"This change needs every lane, and this state lacks {missing}. {remedy}")
        if change.has_laps:
            warn(
                "This is one rank's state. If another rank is on a later lap of a source that repeats, and the "
                "source's files or order have changed, some of its rows come twice on that lap and others not at all. "
                + remedy
            )
        return {number: change.lanes([number], [number])[number] for number in self._lanes}

    def _with_sources_facts(self, node: Node, path: Path, keeps_sizes: bool) -> Node:
        """The present plan, with what the saved run inferred about the same sources, such as column types."""
        node, conversions = described(node)
        match = next((each for each in self._matching.matches if each.source.path == path), None)
        if match is None:
            parents = (self._with_sources_facts(each, (*path, i), keeps_sizes) for i, each in enumerate(node.parents))
            node = replace(node, parents=tuple(parents))
            if keeps_sizes and isinstance(node, Interleave) and node.by_size:
                saved = self._state["plan"]
                for index in path:
                    saved = saved["from"][index]
                node = replace(node, resolved={"rows": saved["weights"]})
        elif match.saved and counts_rows(match.saved.description):
            node = with_saved_facts(node, match.saved.description, self._plan.rules, self._state["epoch"])
        elif isinstance(node, Files) and (saved_source := match.predecessor):
            facts = {name: value for name, value in saved_source.description["facts"].items() if name != "history"}
            node = replace(node, resolved={**facts, "rules": RULES} if "pipeline" in self._allow else facts)
            node = node.with_cuts(counts_rows=False) if "limit" in facts else node
        return under(conversions, node)


def _warn_of_lacking(names: list[str], files: WindowFiles | None) -> None:
    where, remedy = "this state", "Use loader.save, or give gather_state and load_state_dict a folder as windows=."
    if files:
        where, remedy = str(files.folder), "Keep that folder with the state, where every rank can read it."
    warn(
        f"Windows of open gzip or zstd files are missing or damaged in {where}, for {some(names, 3)}. The resume is "
        f"exact, but slow, as it decodes those files from their start. {remedy}"
    )


def _report(differences: list[Difference], change: Change) -> None:
    has_other_files = any(each.allowed_by[:1] == ("files",) for each in differences)
    logger.warning(
        "The run has changed: %s. It goes on with the rows that are unread, and %d partly used rows are read again.%s",
        some([each.text for each in differences], 10),
        change.partly_used,
        " A new source, or a file with a new name, size or content, is read from its first row."
        if has_other_files
        else "",
    )
    if repeats := change.recovery.repeats:
        warn(
            f"Nothing is lost, but up to {repeats:,} rows may repeat: this state does not record which rows of its "
            "blocks in hand were handed on, and the change prevents building them again. If it has format version 1, "
            "you can avoid that: resume it unchanged, save after a few steps, and make the change then."
        )
