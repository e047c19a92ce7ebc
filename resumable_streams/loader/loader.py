"""The loader's public face."""

import weakref
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from itertools import islice
from time import perf_counter
from typing import Any, Literal

from ..core.arguments import whole_number
from ..core.process_group import in_process_group
from ..core.progress import Counts
from ..core.ramp import BatchSize, Ramp
from ..errors import ResumableError, logger, warn
from ..ledger.origins import RowOrigin
from ..reports.progress import Progress, progress_of
from ..run.lane_reader import LaneReader
from ..run.run import Layout, Stopped
from ..stages.mix.schedule import Weights
from ..stages.mix.steered import has_schedule
from ..stages.pack.base import with_labels
from ..state import checkpoint
from ..state.counts import counts_in
from ..state.location import Location, StorageOptions
from ..state.merging import merge_states
from ..state.schema import without_windows
from ..state.skipping import skip_rows
from ..state.snapshot import Snapshot
from ..state.window_files import WindowFiles
from ..stream import ResumableStream, resumable, warn_of_idle
from .collate import Collator, collate
from .model_inputs import CollateFn, ModelInputs
from .origins import OriginColumn
from .peers import NoPeers, Peers, Tag, members_of
from .profile import Profile, Timings
from .running import NO_BATCH, Reached, Running, batch_seed
from .saving import try_to_save
from .steps import LaneFailed, LastRows
from .supply import Workers
from .weights import Calls, agreed_weights

_MOST_GATHERED = 64 << 20  # bytes of windows
_MERGE = "For another layout, load the whole job's state: that of save(), gather_state() or rs.merge_states."


class ResumableLoader:
    """Batches in one global order, which depends on the stream's lanes and not on ranks, workers or batch size.

    Iteration, `save`, `skip`, `set_weights` and `gather_state` are collective. Everything else is local.

    >>> list(rs.ResumableLoader([{"n": 1}, {"n": 2}, {"n": 3}], batch_size=2))
    [{'n': tensor([1, 2])}, {'n': tensor([3])}]

    Args:
        batch_size: Rows for each rank in a step. Or a ramp for epoch 0, from the job's count of rows to the size from
            there on: `{0: 2, 100_000: 4}`.
        group: With tensor or pipeline parallelism, the data-parallel process group or a list of its ranks. Under
            Accelerate and Lightning it is by default the framework's.
        timeout: Seconds to wait for another rank or a worker.
        drop_last: Whether to leave out the rows that are too few for a last full step.
        even_batches: Whether all ranks get equally many batches. If the last step has fewer rows than there are ranks,
            the other ranks then repeat those rows. With False they get no batch, which suits an evaluation.
        collate_in: "workers" runs a slow `collate_fn` ahead of the training step, in `num_workers` more processes.
        origins_in_batch: For a stream with `origin_column`. By default a mapping gets that key, and any other batch
            becomes `(batch, origins)`. With False the batch is left as it is; read `loader.origins`.
    """

    def __init__(
        self,
        stream: Any,
        batch_size: BatchSize = 1,
        num_workers: int = 0,
        collate_fn: CollateFn | None = None,
        group: Any = None,
        timeout: float = 1800.0,
        *,
        pin_memory: bool = False,
        prefetch_factor: int | None = None,
        drop_last: bool = False,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        collate_in: Literal["main", "workers"] = "main",
        even_batches: bool = True,
        origins_in_batch: bool = True,
    ) -> None:
        if num_workers < 0 or timeout <= 0:
            raise ValueError(f"Need num_workers >= 0 and timeout > 0; got {num_workers} and {timeout}.")
        num_workers = whole_number("num_workers", num_workers)
        self._ramp, self.num_workers = Ramp.of(batch_size), num_workers
        self.dataset = stream if isinstance(stream, ResumableStream) else resumable(stream)
        self.collate_fn, self.drop_last, self.even_batches = collate_fn, drop_last, even_batches
        self.trained_up_to: Callable[[], Snapshot] | None = None
        """For integrations: the position to save, where a framework holds batches that it has not trained on yet."""
        self._workers = Workers(
            num_workers, prefetch_factor or 2, worker_init_fn, multiprocessing_context, timeout, collate_in
        )
        self._pin_memory, self._group = pin_memory, group
        column = self.dataset.run.plan.origin_column
        self._origin_column = OriginColumn(column, origins_in_batch) if column else None
        self._last_origins: list[RowOrigin] = []
        self._joined: tuple[int, int, NoPeers] | None = None
        self._run = self.dataset.run.for_loader()
        self._running: Running | None = None
        self._has_started, self._timings = False, Timings()
        self._others_counts: tuple[int, list[Counts]] = (0, [])
        """An epoch, and the other ranks' counts in it when this loader last stopped or loaded."""
        self._release: Callable[[], object] | None = None
        self._calls = Calls()

    @property
    def _place(self) -> tuple[int, int, NoPeers]:
        """Rank, world size and peers. Found on first use, as the process group may start after the loader is made."""
        if self._joined is None:
            given = self.dataset.place
            peers = Peers(self._group, self._workers.timeout) if in_process_group() else None
            ambient = peers and (peers.rank, peers.size)
            if self._group is not None and given not in (None, ambient):
                raise ResumableError(
                    f"The stream has (rank, world_size) = {given} and the group gives {ambient}. Drop one."
                )
            rank, world_size = given or ambient or (0, 1)
            together = world_size > 1 and (rank, world_size) == ambient
            self._joined = (rank, world_size, peers if peers and together else NoPeers())
        return self._joined

    def use_group(self, ranks: Sequence[int]) -> None:
        """For integrations: the framework's data-parallel ranks, of which this process is one."""
        is_chosen = self._group is not None or self._joined is not None
        if is_chosen and (own := members_of(self._group)) != list(ranks):
            raise ResumableError(
                f"The model is split over several ranks, which need the same rows. The data-parallel group of this "
                f"rank is {list(ranks)}, and the loader divides the data among {own}. Leave group= out, or pass that "
                "one if the loader is used before the framework has it."
            )
        self._group = list(ranks)

    @property
    def rank(self) -> int:
        """For integrations: among those that share the data."""
        return self._place[0]

    @property
    def world_size(self) -> int:
        """The number of ranks that share the data."""
        return self._place[1]

    @property
    def batch_size(self) -> int:
        """That of the next batch. Set it on all ranks between the same two steps; a state does not keep it."""
        if self._ramp.is_fixed or not (self._run.reading or self._run.loaded or self._run.is_outdated):
            return self._ramp.in_epoch(self.dataset.epoch).size_at(0)  # a snapshot would fix the layout too early
        snapshot = self.snapshot()
        if snapshot.finished:
            return self._ramp.in_epoch(self.dataset.epoch).size_at(0)
        return self._ramp.in_epoch(snapshot.epoch).size_at(snapshot.rows)

    @batch_size.setter
    def batch_size(self, value: BatchSize) -> None:
        self._ramp = Ramp.of(value)

    def rows_in_step_after(self, snapshot: Snapshot) -> int:
        """For integrations: on all ranks. In a ramp, a position that is saved may have another size than the next."""
        return self._ramp.in_epoch(snapshot.epoch).size_at(snapshot.rows) * self.world_size

    @property
    def has_ramp(self) -> bool:
        """For integrations: whether the batch size changes by itself in this epoch."""
        return not self._ramp.in_epoch(self._run.present_epoch).is_fixed

    @property
    def origins(self) -> list[RowOrigin]:
        """The origin of each row of the batch that this rank yielded last. Empty before the first."""
        if self._origin_column is None:
            raise ResumableError('This stream keeps no origins. Make it with rs.resumable(ds, origin_column="origin").')
        return (self._running and self._running.reached.origins) or self._last_origins

    @property
    def last_rows(self) -> LastRows:
        """For integrations: what becomes of rows that are too few for a full step."""
        if self.drop_last:
            return "drop"
        if self._place[2].size == 1 or not self.even_batches:
            return "uneven"
        return "even" if self._run.present_plan.began >= 3 else "drop"  # an earlier run keeps its steps

    def _own_lanes(self, lanes: int) -> range:
        rank, world_size, peers = self._place
        if peers.size < world_size and lanes % world_size:
            raise ResumableError(
                f"Without a process group no rows can move, so world_size={world_size} must divide the {lanes} lanes. "
                "Start torch.distributed, or pass group=."
            )
        return range(rank, lanes, world_size)

    @property
    def _layout(self) -> Layout:
        return Layout(self._place[1], self.num_workers, self._own_lanes, _MERGE)

    def snapshot(self) -> Snapshot:
        """For integrations: where the next batch comes from."""
        snapshot = self._run.position(self._layout)
        if self._run.reading is not self._running:  # a state was loaded, or another epoch asked for
            self._stop()
        return replace(snapshot, batches=snapshot.batches or 0)

    @property
    def loads(self) -> int:
        """For integrations: how many states have been loaded, here or into the stream."""
        return self._run.loads + self._run.is_outdated

    def rewind(self, snapshot: Snapshot | None = None) -> None:
        """For integrations: go back to an earlier `snapshot()`, or else to the start of the epoch."""
        snapshot = snapshot and self._with_later_calls(snapshot)
        self._stop()
        self._run.read_by(Stopped(snapshot or self._run.fresh(self._layout)))

    def _with_later_calls(self, snapshot: Snapshot) -> Snapshot:
        return self._calls.noted_in(snapshot, self._run.plan_for(self._layout).calls)

    def _to_save(self) -> Snapshot:
        return self._with_later_calls(self.trained_up_to()) if self.trained_up_to else self.snapshot()

    def _next_pass(self) -> Snapshot:
        """Like `snapshot`, but after the end of a pass it is the start of the next epoch."""
        snapshot = self.snapshot()
        if not snapshot.finished:
            return snapshot
        self._run.leave_epoch(snapshot.epoch)
        return replace(self._run.fresh(self._layout), batches=0)

    def _tag(self, operation: str, snapshot: Snapshot) -> Tag:
        return Tag.of(operation, snapshot, self._ramp)

    @contextmanager
    def _together(self) -> Iterator[NoPeers]:
        """Any error here closes the side group, so that the other ranks fail at once and learn why."""
        rank, _, peers = self._place
        try:
            peers.connect()
            yield peers
        except (StopIteration, LaneFailed):
            raise
        except BaseException as error:
            self._stop()
            peers.close(f"Rank {rank} failed with {type(error).__name__}: {error}", failed=True)
            raise

    def __iter__(self) -> Iterator[Any]:
        """Goes on where the last iteration stopped. After the end, it starts the next epoch."""
        return _Batches(self._next)

    def _next(self, first: bool) -> tuple[object, Running, Reached]:
        asked_at = perf_counter()
        try:
            with self._together() as peers:
                if first or self._running is None or self._run.is_outdated:
                    snapshot = self.snapshot()
                    # A loaded state that had finished may still have rows, on fewer ranks or with added files.
                    self._running = self._running or self._start(
                        snapshot if self._run.loaded else self._next_pass(), peers
                    )
                if self._running.ramp != self._ramp and not self._running.resize(self._ramp):
                    self._stop()
                    self._running = self._start(self.snapshot(), peers)
                batch, reached = self._running.next_batch()
                is_start = reached.batches == 1 and not self._running.has_gone_back
                self._timings.add_batch(asked_at, perf_counter(), is_start)
                return batch, self._running, reached
        except StopIteration:
            had_finished = self._running is not None and self._running.snapshot().finished
            self._end_pass(is_new_end=not had_finished)
            if first and had_finished:
                return self._next(False)
            raise
        except LaneFailed as failure:
            self._stop()
            error = failure.error
        raise error

    def _start(self, snapshot: Snapshot, peers: NoPeers) -> Running:
        rank = self._place[0]
        if rank == 0 and self.even_batches:
            warn_of_idle(snapshot.plan, self._layout)
        if snapshot.epoch and not self._ramp.is_fixed and not (self._has_started or self.loads):
            warn(
                f"A ramp of the batch size belongs to epoch 0, and this run begins with epoch {snapshot.epoch}, so all "
                "its batches have the last size. Count the epochs from 0."
            )
        self._has_started = True
        snapshot, inputs = self._for_collation(snapshot)
        collator = Collator(inputs, self._origin_column, self._workers, self._pin_memory, self._timings)
        skips_bad = self.dataset.row_type.skips_bad is True
        running = Running(
            snapshot, rank, self._ramp, self.last_rows, peers, self._workers, collator, self._timings, skips_bad
        )
        self._release = weakref.finalize(self, running.close)
        self._run.begin()
        self._run.read_by(running)
        return running

    def _for_collation(self, snapshot: Snapshot) -> tuple[Snapshot, ModelInputs]:
        plan = snapshot.plan
        inputs = ModelInputs.of(self.collate_fn, plan.root)
        if inputs.makes_labels:
            snapshot = replace(snapshot, plan=replace(plan, root=with_labels(plan.root)))
        return snapshot, inputs

    def _stop(self) -> None:
        """End the workers. The position stays with the run."""
        running, self._running = self._running, None
        if running:
            self._last_origins = running.reached.origins or self._last_origins
            if self._run.reading is running:
                self._run.read_by(Stopped(running.snapshot()))
            if heard := running.others_counts():
                self._others_counts = (running.snapshot().epoch, heard)
            if self._release:
                self._release()
            self._release = None

    def finish_epoch(self) -> None:
        """For integrations: leave the rest of this pass, so that the next iteration starts a new one."""
        self._end_pass(is_new_end=True)

    def _end_pass(self, *, is_new_end: bool) -> None:
        """The end of a loaded state was noted at the load, and a `set_epoch` since then must win."""
        self._stop()
        reading = self._run.reading
        snapshot = reading.snapshot() if reading else self.snapshot()
        self._run.read_by(Stopped(replace(snapshot, finished=True)))
        if is_new_end:
            self._run.epoch.note_end(snapshot.epoch)
        self._run.report(ended=True)

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order, as the stream's `set_epoch` does.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> loader.set_epoch(1)
        >>> loader.state_dict()["epoch"]
        1
        """
        self.dataset.set_epoch(epoch)

    def set_weights(self, weights: Mapping[str, float] | None) -> None:
        """Give the outermost mix these weights from here on, in place of its own. None goes back to those.

        Call it on all ranks, between the same two steps. A state keeps them, and a refusal changes nothing.

        >>> loader = rs.ResumableLoader(rs.mix({"a": ["a"], "b": ["b"]}, {"a": 1, "b": 0}), 4, collate_fn="".join)
        >>> batches = iter(loader)
        >>> next(batches)
        'aaaa'
        >>> loader.set_weights({"a": 0, "b": 1})
        >>> next(batches), next(batches)
        ('aabb', 'bbbb')
        """
        with self._together() as peers:
            snapshot = self.snapshot()
            agreed = agreed_weights(snapshot, weights, peers, self._tag("set_weights", snapshot))
            if not isinstance(agreed, Exception) and agreed != (snapshot.plan.weights or {}):
                self._steer(snapshot, agreed)
        if isinstance(agreed, Exception):  # outside the block above, which would disconnect the ranks
            raise agreed

    def _steer(self, snapshot: Snapshot, weights: Weights) -> None:
        if weights and not snapshot.plan.weights and has_schedule(snapshot.plan.root) and not self.rank:
            logger.warning("These weights hold in place of the mix's Schedule, until set_weights(None).")
        snapshot = self._calls.make(snapshot, weights)
        self._run.steer(snapshot.plan)
        if self._running:
            self._running.go_back(snapshot)
        else:
            self._run.read_by(Stopped(snapshot))

    @property
    def weights(self) -> dict[str, float] | None:
        """What `set_weights` was given last, also before a resume. None while the mix has its own."""
        return dict(self.snapshot().plan.weights or {}) or None

    def state_dict(self) -> dict[str, Any]:
        """This rank's lanes, after the last batch that was yielded. It loads on the same rank of the same world.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> next(iter(loader))
        [0, 1]
        >>> loader.state_dict()["rows"]
        2
        """
        return dict(self._to_save().state())

    def load_state_dict(
        self,
        state: object,
        allow: Collection[str] = (),
        manifest: Mapping[str, str] | None = None,
        *,
        windows: checkpoint.Folder | None = None,
    ) -> None:
        """Takes this rank's state, the whole job's, a list of every rank's, or those of a StatefulDataLoader.

        Args:
            windows: The folder that `gather_state` was given.
        """
        files = None if windows is None else checkpoint.windows_of(windows)
        snapshot = self._run.restore(state, allow, manifest, self._layout, files)
        own = snapshot.only(self._own_lanes(snapshot.plan.lanes), _MERGE)
        self._stop()
        self._run.load(snapshot)
        others = [lane for number, lane in snapshot.lanes.items() if number not in own.lanes]
        self._others_counts = (snapshot.epoch, [counts_in(snapshot.plan.root, others)])

    def gather_state(self, *, windows: checkpoint.Folder | None = None) -> dict[str, Any]:
        """The whole job's state, on every rank. It loads on any layout.

        >>> loader = rs.ResumableLoader(rs.resumable(range(6), lanes=2))
        >>> list(loader.gather_state()["lanes"])
        ['0', '1']

        Args:
            windows: A folder in which each rank keeps the windows of its open gzip and zstd files. Without it they are
                in the state up to 64 MB for the job, and a resume decodes the other files from their start.
        """
        if self._place[2].size < self._place[1]:
            raise ResumableError("gather_state() needs a process group. Pass every rank's state to rs.merge_states.")
        with self._together() as peers:
            snapshot = self._to_save()
            own = snapshot.state()
            if windows is not None:
                WindowFiles(windows).write(own.get("windows", {}))
            size = sum(map(len, own.get("windows", {}).values()))
            if windows is not None or (peers.size > 1 and size * peers.size > _MOST_GATHERED):
                own = without_windows(own)
            return dict(merge_states(peers.gather(self._tag("gather_state", snapshot), own)))

    def save(
        self,
        folder: checkpoint.Folder,
        *,
        extra: dict[str, Any] | None = None,
        write: bool | None = None,
        storage_options: StorageOptions | None = None,
    ) -> None:
        """Write the whole job's state to `folder`, a path or a URL, atomically. All ranks return once it is there.

        Each rank writes the windows of its own open gzip and zstd files beside it.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> loader.save("checkpoint", extra={"step": 0})

        Args:
            extra: JSON to keep with the state; `load` returns it.
            write: Whether this rank writes the state. By default rank 0; for local disks, set it on one a node.
            storage_options: For fsspec, if `folder` is a URL.
        """
        folder = Location.of(folder, storage_options)
        with self._together() as peers:
            snapshot, (rank, world_size, _) = self._to_save(), self._place
            error = try_to_save(
                folder,
                snapshot,
                peers,
                self._tag("save", snapshot),
                rank=rank,
                world_size=world_size,
                manifest=self.dataset.manifest,
                extra=extra or {},
                write=write,
            )
        if error is not None:  # outside the block above, which would disconnect the ranks
            raise error

    def load(
        self, folder: checkpoint.Folder, allow: Collection[str] = (), *, storage_options: StorageOptions | None = None
    ) -> dict[str, Any]:
        """Go on from what `save` wrote, on any layout. Returns its `extra`.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> next(iter(loader))
        [0, 1]
        >>> loader.save("checkpoint", extra={"step": 1})
        >>> resumed = rs.ResumableLoader(range(6), batch_size=4, collate_fn=list)
        >>> resumed.load("checkpoint"), list(resumed)
        ({'step': 1}, [[2, 3, 4, 5]])
        """
        folder = Location.of(folder, storage_options)
        state, manifest, extra = checkpoint.read(folder)
        self.load_state_dict(state, allow, manifest, windows=folder)
        return extra

    def skip(self, batches: int) -> int:
        """Pass `batches` micro-steps without collating or running trailing plain maps. Returns how many there were.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> loader.skip(2), list(loader)
        (2, [[4, 5]])
        """
        batches = whole_number("batches", batches)
        if batches < 0:
            raise ValueError(f"A loader cannot go back ({batches} batches). Load an earlier state.")
        with self._together() as peers:
            start = self._next_pass()
            ramp, place = self._ramp.in_epoch(start.epoch), (start.rows, start.world_size)
            self._stop()
            wanted = ramp.rows_in(batches, *place) * peers.size
            gather = partial(peers.gather, self._tag("skip", start)) if peers.size > 1 else None
            snapshot, rows = skip_rows(start, wanted, gather)
            snapshot = replace(snapshot, rows=start.rows + rows * start.world_size // peers.size)
        passed = ramp.steps_in(rows // peers.size, *place)
        passed += self.last_rows != "drop" and rows > ramp.rows_in(passed, *place) * peers.size
        self._run.read_by(Stopped(replace(snapshot, batches=(snapshot.batches or 0) + passed)))
        return passed

    def peek(self) -> Any:
        """A batch of this rank's next rows, which stay unread. It is the next batch unless rows move between ranks.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> loader.peek(), next(iter(loader))
        ([0, 1], [0, 1])
        """
        snapshot = self._next_pass()
        if self._running and self._running.ramp == self._ramp and (upcoming := self._running.upcoming_batch()):
            return upcoming()
        snapshot, inputs = self._for_collation(snapshot)
        with closing(LaneReader(snapshot.on_scratch())) as reader:
            rows = list(islice(reader, self._ramp.in_epoch(snapshot.epoch).size_at(snapshot.rows)))
        seed = batch_seed(snapshot, snapshot.rows, self._place[0])
        return collate(inputs, self._origin_column, rows, seed) if rows else None

    def progress(self) -> Progress:
        """The whole job's. The other ranks' counts are those of the last agreement, at most some 20 steps ago.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> loader.skip(1), loader.progress().rows
        (1, 2)
        """
        snapshot = self.snapshot()
        plan, (epoch, others) = snapshot.plan, self._others_counts
        if self._running and (heard := self._running.others_counts()):
            others = heard
        elif epoch != snapshot.epoch or not snapshot.rows:
            others = []
        counts = [counts_in(plan.root, snapshot.lanes.values()), *others]
        return progress_of(plan, snapshot.rows, counts, is_over=snapshot.finished)

    def profile(self, *, show: bool | None = None, reset: bool = False) -> Profile:
        """This rank's time by source and stage, and how long its training loop has waited for batches.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> batches = list(loader)
        >>> loader.profile(show=False).steps  # the wait for the first batch is counted apart
        2

        Args:
            show: Whether to print it. By default only rank 0 does.
            reset: Count from zero afterwards, so that the next call shows only what has happened since.
        """
        if self._running:
            self._running.collect_times()
        profile = self._timings.profile(self._place[0], self.num_workers)
        if reset:
            self._timings.reset()
        if show or (show is None and profile.rank == 0):
            print(profile, flush=True)
        return profile

    def close(self) -> None:
        """Stop the workers and leave the other ranks. The position is kept.

        >>> loader = rs.ResumableLoader(range(6), batch_size=2, collate_fn=list)
        >>> next(iter(loader))
        [0, 1]
        >>> loader.close()
        >>> list(loader)
        [[2, 3], [4, 5]]
        """
        self._leave("closed its loader while others went on. All ranks must leave the loop at the same step.")

    def _leave(self, why: str) -> None:
        self._stop()
        if self._joined:
            self._joined[2].close(f"Rank {self._joined[0]} {why}", failed=False)

    def __enter__(self) -> "ResumableLoader":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self._leave(f"left its loop with {type(error).__name__}: {error}")


class _Batches(Iterator[Any]):
    def __init__(self, next_batch: Callable[[bool], tuple[object, Running, Reached]]) -> None:
        self._next_batch, self._first, self._ended = next_batch, True, False

    def __next__(self) -> Any:
        if self._ended:
            raise StopIteration
        first, self._first = self._first, False
        try:
            batch, running, reached = self._next_batch(first)
        except StopIteration:
            self._ended = True
            raise
        # The last step, so that no interrupt can come between counting the batch and handing it out.
        running.reached = reached
        return next(self) if batch is NO_BATCH else batch
