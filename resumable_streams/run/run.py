"""The one owner of a stream's loaded state, its epoch and its running iterator.

A pass starts at the loaded state, if there is one, and else at the start of the epoch. The loaded state stays until a
pass from it reaches its end or a later epoch begins, so looking at a row or two never uses it up.
"""

from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, Protocol

from torch.utils.data import get_worker_info

from ..changes.restore import Wanted, restore
from ..core.plan import Plan
from ..errors import ResumableError, logger
from ..sources.base import corpora_in
from ..state.defaults import Beginning
from ..state.snapshot import Snapshot
from ..state.window_files import WindowFiles
from .shared import Epoch, LoadedIn, SharedStatus


class Layout(NamedTuple):
    """Which part of the job reads."""

    world_size: int
    workers: int
    own_lanes: Callable[[int], range]
    """The lanes of this process, given how many there are."""
    remedy: str
    """What to do about a state that lacks them."""

    @property
    def readers(self) -> int:
        return self.world_size * max(1, self.workers)


class Reading(Protocol):
    """A pass that is under way, or has stopped."""

    def snapshot(self) -> Snapshot: ...

    def pause(self) -> None:
        """Another pass takes over. This one must call `Run.read_by` again before its next row."""


class Stopped(NamedTuple):
    at: Snapshot

    def snapshot(self) -> Snapshot:
        return self.at

    def pause(self) -> None:
        """There is nothing to pause."""


class Run:
    def __init__(self, plan: Plan, lanes: int | None, epoch: Epoch) -> None:
        self.plan, self.lanes, self.epoch = plan.with_seed(), lanes, epoch
        self.loads = 0
        """Counts the loads, so that an iterator can tell that it must move."""
        self._status = SharedStatus(Beginning.most_bytes(plan))
        self._resolved: dict[tuple[int, bytes], Plan] = {}
        self._restored: Plan | None = None
        self._steered: Plan | None = None
        self._loaded: Snapshot | None = None
        self._is_workers_own, self._passes = False, 0
        self._reading: Reading | None = None
        self._moved_on: tuple[int, int] | None = None
        """A loader's own epoch, with `Epoch.choices` when it took that. Other loaders of the stream stay in theirs."""
        self._stream_run: Run | None = None
        self._stream_loads = 0
        self.has_loader = False

    def for_loader(self) -> "Run":
        """A loader keeps a position of its own. It shares the epoch, and takes up what is loaded into the stream."""
        run = Run(self.plan, self.lanes, self.epoch)
        run._stream_run, self.has_loader = self, True
        return run

    def with_seed(self, seed: int, lanes: int | None) -> "Run":
        """A copy, loaded state included, that uses `seed` for stages without one, and `lanes` if they are given."""
        plan = replace(self.plan, seed=seed, seed_is_shared=True)
        run = Run(plan, lanes or self.lanes, Epoch(self.epoch.get(), self.epoch.of_dataset))
        if self.loaded:
            wanted = Wanted(run.lanes, own_lanes=lambda lanes: ())  # the first load has looked for their windows
            run.load(restore(run.plan, wanted, self.loaded.state(), (), self.loaded.plan.absent_files))
            run.epoch.request(self.epoch.get())
        return run

    def plan_for(self, layout: Layout) -> Plan:
        """The plan of the last state that was loaded, or else one for a first start on `layout`."""
        if self._steered:
            return self._steered
        if self._stream_run:
            return self._stream_run.plan_for(layout)
        if self._restored:
            return self._restored
        key = lanes, beginning = self.lanes or layout.readers, self._status.beginning
        if key not in self._resolved:  # an earlier set of torchdata's workers may have loaded a state
            plan = Beginning.decoded(beginning).given_to(self.plan) if beginning else self.plan
            self._resolved[key] = plan.resolve(lanes, layout.world_size)
        return self._resolved[key]

    @property
    def present_plan(self) -> Plan:
        """That of the last state that was loaded, or else the plan as it was built. Asking reads nothing."""
        return self._stream_run.present_plan if self._stream_run else self._restored or self.plan

    def steer(self, plan: Plan) -> None:
        """A loader's later epochs have this plan's weights too."""
        self._steered = plan

    def restore(
        self,
        state: object,
        allow: Collection[str],
        manifest: Mapping[str, str] | None,
        layout: Layout,
        windows: WindowFiles | None = None,
    ) -> Snapshot:
        """Check a state against the plan. This changes nothing, so a refusal leaves the run as it was."""
        return restore(self.plan, Wanted(self.lanes, layout.readers, layout.own_lanes), state, allow, manifest, windows)

    def manifest(self) -> dict[str, str]:
        """The lists of all files, those of sources that have left included."""
        lists = {corpus.files.digest: corpus.files.packed for corpus in corpora_in(self.plan.root)}
        return {**(self._restored.absent_files if self._restored else {}), **lists}

    def load(self, snapshot: Snapshot) -> None:
        self._hold(snapshot)
        self.epoch.go_to_saved(snapshot.epoch)
        if snapshot.finished and not self._is_workers_own:
            self.epoch.note_end(snapshot.epoch)
        if self._stream_run:
            self._stream_run._restored = snapshot.plan
            self._stream_run._drop_loaded()
            self._stream_loads = self._stream_run.loads

    def _hold(self, snapshot: Snapshot) -> None:
        self._restored, self._loaded, self.loads = snapshot.plan, snapshot, self.loads + 1
        self._is_workers_own, self._passes, self._steered = get_worker_info() is not None, 0, None
        self._status.loaded_epoch = snapshot.epoch
        self._status.beginning = Beginning.of(snapshot.plan).encoded()
        if self._is_workers_own:
            self._status.loaded_in = LoadedIn.NOWHERE
        else:
            self._status.loaded_in, self._status.loads = LoadedIn.PARENT, self.loads
        self.read_by(None)

    def _drop_loaded(self) -> None:
        self._loaded, self._status.loaded_in = None, LoadedIn.NOWHERE
        if self._stream_run and self._stream_run.loads == self._stream_loads:
            self._stream_run._drop_loaded()

    @property
    def loaded(self) -> Snapshot | None:
        return self._loaded if self._is_workers_own or self._status.loaded_in == LoadedIn.PARENT else None

    @property
    def is_loaded_in_worker(self) -> bool:
        return self._is_workers_own and self._loaded is not None

    def _loaded_for_this_epoch(self) -> Snapshot | None:
        stream = self._stream_run
        if self.is_outdated and stream and stream.loaded:
            self._stream_loads = stream.loads
            self._hold(stream.loaded)
        loaded, epoch = self.loaded, self.present_epoch
        if loaded and epoch < loaded.epoch:  # a loop over epochs that starts from 0 again
            self.epoch.request(loaded.epoch)
        elif loaded and epoch > loaded.epoch:
            if not loaded.finished and self._reading is None:
                logger.warning("set_epoch(%d) leaves the rest of epoch %d in the loaded state.", epoch, loaded.epoch)
            self._drop_loaded()
        return self.loaded

    @property
    def present_epoch(self) -> int:
        if self._moved_on and self._moved_on[0] == self.epoch.choices:
            return self._moved_on[1]
        return self.epoch.get()

    def leave_epoch(self, ended: int) -> None:
        """A loader goes on to the next one, unless `set_epoch` has chosen one since the end."""
        if self.epoch.upcoming() > ended:
            self._moved_on = (self.epoch.choices, ended + 1)

    def fresh(self, layout: Layout) -> Snapshot:
        """The start of the present epoch."""
        plan = self.plan_for(layout)
        return Snapshot.start(plan, layout.world_size, self.present_epoch, layout.own_lanes(plan.lanes))

    def start(self, layout: Layout) -> Snapshot:
        """Where a new pass begins."""
        if loaded := self._loaded_for_this_epoch():
            own = loaded.only(layout.own_lanes(loaded.plan.lanes), layout.remedy)
            return replace(own, world_size=layout.world_size)
        return self.fresh(layout)

    def new_iterator(self) -> None:
        self._passes += 1
        if self._is_workers_own and self._passes > 1:  # torchdata gives a worker's state to its first iterator only
            self._loaded = None

    def has_given_rows(self) -> None:
        if self.is_loaded_in_worker:
            self._status.loaded_in = LoadedIn.WORKERS

    def begin(self, *, follows_unfinished_pass: bool = False) -> None:
        """A pass is about to give its first row."""
        if get_worker_info():  # not at iter(), where an error would kill a persistent worker
            self._check_in_worker(follows_unfinished_pass)
        self.epoch.begin()

    def _check_in_worker(self, follows_unfinished_pass: bool) -> None:
        status = self._status
        if status.loaded_in == LoadedIn.PARENT and status.loads != self.loads:
            raise ResumableError(
                "A state was loaded into this stream after the loader had started its persistent workers, which cannot "
                "see it. Make a new loader, or call loader.load_state_dict."
            )
        if status.loaded_in in (LoadedIn.WORKERS, LoadedIn.READ_BY_WORKERS) and not self.is_loaded_in_worker:
            is_unfinished = status.loaded_in == LoadedIn.WORKERS or follows_unfinished_pass
            if is_unfinished and self.epoch.get() <= status.loaded_epoch:
                raise ResumableError(
                    "The loader's workers have used up the loaded state in an iterator that may have been left before "
                    "its end, so this one would start the epoch again. Load the state after looking at a batch, not "
                    "before. For a new epoch, call set_epoch."
                )
            status.loaded_in = LoadedIn.NOWHERE

    @property
    def is_outdated(self) -> bool:
        """Whether the stream has loaded a state that this loader has not taken up yet."""
        stream = self._stream_run
        return bool(stream and stream.loads != self._stream_loads and stream.loaded)

    def position(self, layout: Layout) -> Snapshot:
        """Where a pass that goes on comes to next: after the rows read so far, unless the epoch has moved on."""
        self._loaded_for_this_epoch()
        if self._reading and (snapshot := self._reading.snapshot()).epoch == self.present_epoch:
            return snapshot
        self.read_by(None)
        return self.start(layout)

    def snapshot(self, layout: Layout) -> Snapshot:
        """What `state_dict` saves: the position of the pass that gave the last row."""
        if self._status.read_in_workers and get_worker_info() is None:
            raise ResumableError(
                "This stream is read in a loader's workers, which hold its position. Call loader.state_dict()."
            )
        return self._reading.snapshot() if self._reading else self.start(layout)

    @property
    def reading(self) -> Reading | None:
        return self._reading

    def read_by(self, reading: Reading | None) -> None:
        previous, self._reading = self._reading, reading
        self._status.read_in_workers = get_worker_info() is not None
        if previous is not None and previous is not reading:
            previous.pause()
        if self._stream_run and reading:
            self._stream_run.read_by(reading)

    def report(self, *, ended: bool, was_no_peek: bool = False) -> None:
        """A pass in this process has begun or ended. The loaded state is used up once it has ended in all workers."""
        status, is_in_worker = self._status, get_worker_info() is not None
        if ended and is_in_worker and self.loaded and was_no_peek:
            status.loaded_epoch = -1
        if status.report(ended):
            was_loaded = status.loaded_in in (LoadedIn.PARENT, LoadedIn.WORKERS)
            self._drop_loaded()
            if is_in_worker and was_loaded:
                status.loaded_in = LoadedIn.READ_BY_WORKERS

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker has no process group to ask for the job's seed.
        return {**vars(self), "_reading": None, "plan": self.plan.with_seed()}
