"""Turning a saved state back into a snapshot of the present plan."""

import gc
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from ..core.config import Difference, some
from ..core.node import Node, nodes_in
from ..core.plan import Plan
from ..core.position import for_edited_functions
from ..errors import StateMismatchError, logger, warn
from ..sources.base import corpora_in, open_files, sources_in
from ..sources.files.span_reader import SpanAnchor
from ..stages.mix.steered import steerable_names, steered
from ..stages.version2 import can_take_present_order
from ..state.defaults import report_kept_defaults, with_order, with_present_rules, with_saved_defaults
from ..state.lane_snapshot import LaneSnapshot
from ..state.merging import as_one, missing_lanes
from ..state.schema import State, window_names
from ..state.snapshot import Snapshot
from ..state.steering import with_weights
from ..state.upgrade import has_windows_in_its_body, saved_snapshot
from ..state.window_files import WindowFiles
from ..state.windows import Attacher, hinted_window
from .change import Change
from .check import CHANGES, differences_in, in_features, refuse_unless_allowed
from .counters import scheduled
from .hold_outs import refuse_edited_filters, refuse_renumbering
from .laps import times_of
from .leaves import leaves_of
from .match import absent_sources, match_sources
from .plain_windows import with_sealed_windows
from .saved_plan import RunnablePlan, with_saved_facts, with_sources_facts
from .sources import outermost_mix
from .twins import refuse_doubtful_twins
from .verification import still_fits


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
        return _Restoring(plan, wanted, as_one(saved), allow, manifest or {}, windows).snapshot()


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


def _refuse_hidden_sources(root: Node, saved: Node) -> None:
    """They would count as removed, so an `allow=` would start their rows again."""
    before = {corpus.config.summary["digest"] for corpus in corpora_in(saved)}
    if before <= {corpus.files.digest for corpus in corpora_in(root)}:
        return
    for corpus in corpora_in(root):
        if (why := corpus.reader.hides_sources) and corpus.files.digest not in before:
            raise StateMismatchError(f"This state is good, but its files cannot be found: {why}.")


def _is_read_by_all(node: Node) -> bool:
    return any(link.is_read_by_all for link in node.links)


class _Restoring:
    def __init__(
        self,
        plan: Plan,
        wanted: Wanted,
        state: State,
        allow: frozenset[str],
        manifest: Mapping[str, str],
        windows: WindowFiles | None,
    ) -> None:
        self._state, self._wanted, self._allow, self._manifest = state, wanted, allow, manifest
        saved = saved_snapshot(state)
        if "pipeline" in allow and saved.plan.root.functions:
            saved = replace(saved, lanes={n: lane.rewritten(for_edited_functions) for n, lane in saved.lanes.items()})
        self._saved = saved
        self._lane_count = wanted.lanes or (wanted.default_lanes if "lanes" in allow else saved.plan.lanes)
        self._is_whole = len(saved.lanes) == saved.plan.lanes
        self._built, plan = plan, with_saved_defaults(plan, saved.plan)
        before, now = outermost_mix(saved.plan.root), outermost_mix(plan.root)
        self._keeps_weights = bool(before and now and before.schedule == now.schedule)
        if saved.plan.weights is not None and before and steerable_names(plan.root) == before.names:
            plan = steered(plan, saved.plan.weights)
        self._with_present_order = replace(plan, seed=saved.plan.seed, seed_is_shared=True, lanes=saved.plan.lanes)
        self._plan = plan = with_order(self._with_present_order, saved.plan.rules.version)
        _refuse_hidden_sources(plan.root, saved.plan.root)
        self._matching = match_sources(plan.root, saved, manifest, checks_content="files" in allow and self._is_whole)
        self._has_hints, self._window_files = bool(window_names(state)), windows
        self._attacher = Attacher(state.get("windows", {}), windows.read if windows else None)

    def snapshot(self) -> Snapshot:
        snapshot = self._with_weights_in_force(self._fitted())
        report_kept_defaults(self._built, snapshot.plan)
        if not (self._has_hints or has_windows_in_its_body(self._state)):
            return snapshot
        own = list(self._wanted.own_lanes(snapshot.plan.lanes))
        snapshot = with_sealed_windows(self._with_windows(snapshot, own), own)
        if "windows" in self._state:  # a loader that takes over a stream's state may have other lanes than the stream
            lanes = {number: lane.with_restarts(self._attacher.if_held) for number, lane in snapshot.lanes.items()}
            snapshot = replace(snapshot, lanes=lanes)
        if lacking := self._attacher.lacking:
            # A window of a file that is not open, but waits in a remainder, goes by its own name.
            files = {hinted_window(each["place"].get("restart", {})): each["file"] for each in self._open_files()}
            _warn_of_lacking(sorted({files.get(window, window) for window in lacking}), self._window_files)
        return snapshot

    def _with_weights_in_force(self, snapshot: Snapshot) -> Snapshot:
        """Those of `set_weights` hold until the script's own weights or sources are edited."""
        if not (weights := self._saved.plan.weights):
            return snapshot
        if self._keeps_weights and snapshot.plan.weights:
            logger.info("The mix goes on with the weights that were set last: %s.", weights)
            return snapshot
        logger.warning("The mix has been edited, so its own weights hold in place of those that were set: %s.", weights)
        return with_weights(snapshot, {}) if snapshot.plan.weights else snapshot

    def _with_windows(self, snapshot: Snapshot, opened: Iterable[int]) -> Snapshot:
        """`snapshot`, with the windows of the lanes that will be opened."""
        if not self._has_hints:
            return snapshot
        lanes = dict(snapshot.lanes)
        for number in lanes.keys() & opened:
            lanes[number] = lanes[number].with_restarts(self._attacher.needed)
        return replace(snapshot, lanes=lanes)

    def _open_files(self) -> list[SpanAnchor]:
        saved = self._saved
        return [anchor for lane in saved.lanes.values() for anchor in open_files(saved.plan.root, lane.position)]

    def _fitted(self) -> Snapshot:
        differences = self._differences()
        refuse_unless_allowed(differences, self._allow)
        if "pipeline" not in self._allow:
            for each in (each for each in differences if each.only_warns):
                warn(f'{each.text}. If it gives other rows than it did, pass allow={{"pipeline"}}.')
            differences = [each for each in differences if not each.only_warns]
        if not all(each.is_ahead for each in differences):
            return self._changed(differences)
        root = with_saved_facts(self._plan.root, self._saved.plan.root).resolve(self._plan.lanes)
        plan = replace(self._plan, root=root)
        if differences or ("pipeline" in self._allow and not root.has_fixed_rows):
            return self._verified(plan, differences)
        return self._snapshot(plan, self._saved.lanes, {})

    def _differences(self) -> list[Difference]:
        saved = self._saved.plan
        refuse_renumbering(self._matching, self._manifest)
        if "pipeline" in self._allow:
            refuse_edited_filters(self._matching)
        mix = outermost_mix(saved.root)
        count = scheduled(saved, list(self._saved.lanes.values()), mix.by) if mix else 0
        found = differences_in(self._matching, self._open_files(), count)
        old, new = saved.features, self._plan.features
        # Other stages or files explain other features, and are the better thing to name.
        is_unexplained = all(each.only_warns or each.is_ahead or each.allowed_by == ("weights",) for each in found)
        if is_unexplained and old and new and old != new:
            found.append(in_features(old, new))
        has_a_list = self._plan.excluded or any(each.exclusions.was_given for each in sources_in(self._plan.root))
        if saved.excluded and not has_a_list and "pipeline" not in self._allow:
            hint = "To let the excluded rows in again, write exclude([]). "
            found.append(Difference("exclude was removed", hint=hint))
        elif self._plan.excluded != saved.excluded:
            found.append(Difference("other rows are excluded", (), is_ahead=True))
        if self._lane_count != saved.lanes:
            hint = "" if "lanes" in self._allow else "Without lanes=, the stream takes the state's. "
            found.append(Difference(f"lanes was {saved.lanes} and is {self._lane_count} now", ("lanes",), hint=hint))
        return found

    def _snapshot(self, plan: Plan, lanes: Mapping[int, LaneSnapshot], new_lists: Mapping[str, str]) -> Snapshot:
        saved, known = self._saved, {**self._manifest, **new_lists}
        absent = [corpus for source in absent_sources(lanes) for corpus in corpora_in(source.node)]
        digests = [corpus.config.summary["digest"] for corpus in absent]
        plan = replace(plan, absent_files={digest: known[digest] for digest in digests if digest in known})
        turn = saved.turn if plan.lanes == saved.plan.lanes else saved.rows % plan.lanes
        return replace(saved, plan=plan, lanes=lanes, turn=turn)

    def _verified(self, plan: Plan, ahead: list[Difference]) -> Snapshot:
        """Each process checks its own lanes, and a lane that does not fit starts on its own remainder.

        An edit of a schedule's future is checked too, because a block in hand can reach into that future.
        """
        together = plan.lanes == 1 or any(leaf.is_read_by_all for leaf in leaves_of(plan.root))
        numbers = self._saved.lanes if together else self._wanted.own_lanes(plan.lanes)
        own = [number for number in numbers if number in self._saved.lanes]
        self._saved = self._with_windows(self._saved, own)
        snapshot = self._snapshot(plan, self._saved.lanes, {})
        if not (misfits := [number for number in own if not still_fits(snapshot, number, strictly=bool(ahead))]):
            return snapshot
        functions = plan.root.functions or "a function"
        differences = ahead or [
            Difference(f"{functions} gives other rows than it did, or cannot be shown to give the same")
        ]
        if together:
            return self._changed(differences)
        change = self._change_to(plan)
        lanes = {**snapshot.lanes, **{number: change.lanes([number], [number])[number] for number in misfits}}
        _report(differences, change)
        return self._snapshot(plan, lanes, change.absent_files)

    def _change_to(self, plan: Plan) -> Change:
        if any(match.twin for match in self._matching.matches):
            self._saved = self._with_windows(self._saved, self._saved.lanes)
            refuse_doubtful_twins(self._saved, self._plan.root, self._matching)
        same_functions = "pipeline" not in self._allow
        runnable = RunnablePlan(self._saved.plan.root, self._plan.root, self._matching, same_functions=same_functions)
        return Change(self._saved, runnable, plan, self._matching)

    def _changed(self, differences: list[Difference]) -> Snapshot:
        plan, saved, count = self._plan, self._saved.plan, self._lane_count
        present_rules = "pipeline" in self._allow
        if present_rules and any("pipeline" in each.allowed_by for each in differences):
            plan = with_present_rules(self._with_present_order if can_take_present_order(self._built) else plan)
        has_same_stages = all(each.is_ahead or each.allowed_by in (("lanes",), ("weights",)) for each in differences)
        has_same_order = all(each.saved and each.saved.path == each.source.path for each in self._matching.matches)
        same_root = saved.root if has_same_stages and has_same_order else None
        root = with_sources_facts(plan.root, same_root, self._matching, (), present_rules=present_rules)
        plan = replace(plan, root=root.resolve(count), lanes=count)
        # Where a ledger does not tell which rows are done, the change builds the lane's blocks again.
        shares_rows = any(map(_is_read_by_all, nodes_in(saved.root)))
        replayed = [number for number, lane in self._saved.lanes.items() if shares_rows or lane.lazy_ledger is None]
        self._saved = self._with_windows(self._saved, replayed)
        change = self._change_to(plan)
        if self._is_whole:
            lanes = change.lanes(list(self._saved.lanes), range(count))
        else:
            lanes = self._lane_by_lane(change, plan, differences)
        if count > saved.lanes:
            for node in filter(_is_read_by_all, nodes_in(plan.root)):
                warn(f"{node.explain(count)}.")
        _report(differences, change)
        return self._snapshot(plan, lanes, change.absent_files)

    def _lane_by_lane(self, change: Change, plan: Plan, differences: list[Difference]) -> dict[int, LaneSnapshot]:
        """For one rank's state, which tells nothing of the other ranks' lanes."""
        count = self._saved.plan.lanes
        remedy = "Load the whole job's state: that of save() or gather_state(), or a list of every rank's."
        if plan.lanes != count or any(leaf.is_read_by_all for leaf in change.leaves):
            missing = missing_lanes(self._state, range(count))
            raise StateMismatchError(f"This change needs every lane, and this state lacks {missing}. {remedy}")
        changes_only_weights = all(each.is_ahead or "weights" in each.allowed_by[:1] for each in differences)
        if any(times_of(leaf.levels) for leaf in change.leaves) and not changes_only_weights:
            raise StateMismatchError(
                "This change needs every lane, and this is one rank's state. Another rank may be on a later pass over "
                f"a source that repeats, and some rows would then come twice and others not at all. {remedy}"
            )
        return {number: change.lanes([number], [number])[number] for number in self._saved.lanes}


def _warn_of_lacking(names: list[str], files: WindowFiles | None) -> None:
    where, remedy = "this state", "Use loader.save, or give gather_state and load_state_dict a folder as windows=."
    if files:
        where, remedy = str(files.folder), "Keep that folder with the state, where every rank can read it."
    warn(
        f"Windows of open gzip or zstd files are missing or damaged in {where}, for {some(names, 3)}. The resume is "
        f"exact, but slow, as it decodes those files from their start. {remedy}"
    )


def _report(differences: list[Difference], change: Change) -> None:
    notes = ""
    if any(each.allowed_by[:1] == ("files",) for each in differences):
        notes = " A new source, or a file with a new name, size or content, is read from its first row."
    if change.continued and any("pipeline" in each.allowed_by for each in differences):
        notes += f" {change.continued} documents go on at their next token, unless their length has changed."
    logger.warning(
        "The run has changed: %s. It goes on with what is unread, and %d partly used rows are read again.%s",
        some([each.text for each in differences], 10),
        change.partly_used,
        notes,
    )
    if repeats := change.recovery.repeats:
        warn(
            f"Nothing is lost, but up to {repeats:,} rows may repeat: this state does not record which rows of its "
            "blocks in hand were handed on, and the change prevents building them again. If it has format version 1, "
            "you can avoid that: resume it unchanged, save after a few steps, and make the change then."
        )
