"""The stream that users hold: a torch IterableDataset with a state."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from .core.lane_reader import LaneReader
from .core.node import Node
from .core.plan import Plan, in_process_group
from .core.snapshot import Snapshot, restore
from .errors import ResumableError, StateMismatchError, logger, warn
from .hf.known_columns import features_summary
from .hf.sources import Reading
from .hf.translate import translate
from .stages import select
from .stages.map import Filter, Map, block_size
from .stages.pack import Pack
from .stages.repeat import Repeat
from .stages.shuffle import DEFAULT_STREAMS, seed_of, shuffle
from .state.progress import Progress, counts_in, progress_of
from .state.schema import State
from .storage.settings import Limits, Retry

# Slots of the tensor that a stream shares with its workers. Each worker has one more, for the last load that it used.
_EPOCH, _IN_WORKERS, _FIRST_WORKER = range(3)
_MOST_WORKERS = 1024
_OTHER_LAYOUT = "To change the number of ranks or workers, load every rank's state into rs.ResumableLoader."


def resumable(
    dataset: Any,
    *,
    lanes: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    on_bad_row: Literal["error", "skip"] = "error",
    origin_column: str | None = None,
    retry: Retry = Retry(),  # noqa: B008
    limits: Limits = Limits(),  # noqa: B008
) -> "ResumableStream":
    """Wrap a `datasets` stream, or any map-style dataset, so that it resumes exactly and at once.

    Args:
        lanes: How many fixed parts the data is dealt into. The order depends on this and not on ranks or workers.
            By default ranks times workers at the first start, and on a resume what the state says.
        rank, world_size: The data-parallel ones. By default `split_dataset_by_node`'s, else torch.distributed's.
        on_bad_row: With "skip", a bad record or the rest of a damaged file is logged, counted and passed.
        origin_column: A column to add, with each row's file and offset.
    """
    if on_bad_row not in ("error", "skip"):
        raise ValueError(f'on_bad_row must be "error" or "skip", and is {on_bad_row!r}.')
    if lanes is not None and lanes < 1:
        raise ValueError(f"lanes must be at least 1, and is {lanes}.")
    if (rank is None) != (world_size is None) or not 0 <= (rank or 0) < (1 if world_size is None else world_size):
        raise ValueError(
            f"Give rank and world_size together, with 0 <= rank < world_size; got {rank} and {world_size}."
        )
    if isinstance(dataset, ResumableStream):
        raise TypeError("This stream is wrapped already.")
    found = translate(dataset, Reading(on_bad_row == "skip", retry, limits))
    if rank is None:
        rank, world_size = found.rank, found.world_size
    place = None if rank is None or world_size is None else (rank, world_size)
    return ResumableStream(Plan(found.root, found.features, origin_column), lanes, place, found.epoch)


class ResumableStream(IterableDataset[Any]):
    """Made by `resumable`. A stream that loads a state does what the saved one would have done next."""

    def __init__(self, plan: Plan, lanes: int | None, place: tuple[int, int] | None, epoch: int) -> None:
        self._plan, self._lanes, self._place = plan.with_seed(), lanes, place
        self._inherited_place = (0, 1)
        self._settled: dict[int, Plan] = {}
        self._restored: Plan | None = None
        self._loaded: Snapshot | None = None
        self._loads, self._loaded_in = 0, 0
        self._epoch_is_new = False
        self._reader: LaneReader | None = None
        self._shared = torch.zeros(_FIRST_WORKER + _MOST_WORKERS, dtype=torch.int64).share_memory_()
        self._shared[_EPOCH] = epoch

    def __iter__(self) -> Iterator[Any]:
        worker, (rank, world_size) = get_worker_info(), self._rank_and_size()
        loaded, self._loaded = self._unused_load(), None
        self._shared[_IN_WORKERS], self._epoch_is_new = worker is not None, False
        if worker:
            self._shared[_FIRST_WORKER + worker.id] = self._loads
        start, fresh = self._starting_points(loaded)
        self._shared[_EPOCH] = start.epoch
        if rank == 0 and not (worker and worker.id):
            start.plan.warn_of_idle(world_size * (worker.num_workers if worker else 1))
            if world_size > 1:
                warn(
                    "Ranks read their own lanes and may end on different steps. rs.ResumableLoader ends them together."
                )
        self._reader = LaneReader(start, fresh)
        return self._reader

    def _starting_points(self, loaded: Snapshot | None) -> tuple[Snapshot, Snapshot | None]:
        worker, (_, world_size) = get_worker_info(), self._rank_and_size()
        plan = self._plan_for(world_size, worker.num_workers if worker else 1)
        if plan.lanes < world_size:
            raise ResumableError(
                f"{plan.lanes} lanes cannot feed {world_size} ranks here. Use rs.ResumableLoader, or more lanes."
            )
        fresh = Snapshot.start(plan, world_size, max(self.epoch, loaded.epoch if loaded else 0), self._own_lanes(plan))
        if not continues(loaded, self.epoch) or loaded is None:
            return fresh, None
        # A worker's own state ends before the others', and its loader starts the next pass.
        workers_own = worker is not None and self._loaded_in == os.getpid()
        return loaded.only(fresh.lanes, _OTHER_LAYOUT), fresh if loaded.finished and not workers_own else None

    def _own_lanes(self, plan: Plan) -> range:
        worker, (rank, world_size) = get_worker_info(), self._rank_and_size()
        of_rank = range(rank, plan.lanes, world_size)
        return of_rank[worker.id :: worker.num_workers] if worker else of_rank

    def _unused_load(self) -> Snapshot | None:
        """A state loaded in the parent is copied to each generation of workers, and only the first may use it."""
        worker = get_worker_info()
        if worker and self._loaded_in == os.getpid():
            return self._loaded
        return None if self._shared[_FIRST_WORKER + (worker.id if worker else 0)] == self._loads else self._loaded

    def _rank_and_size(self) -> tuple[int, int]:
        return self._place or (
            (dist.get_rank(), dist.get_world_size()) if in_process_group() else self._inherited_place
        )

    def _plan_for(self, world_size: int, workers: int) -> Plan:
        lanes = self._lanes or world_size * max(1, workers)
        if not self._restored and lanes not in self._settled:
            self._settled[lanes] = self._plan.resolved(lanes, world_size)
        return self._restored or self._settled[lanes]

    def _snapshot(self) -> Snapshot:
        if self._shared[_IN_WORKERS] and get_worker_info() is None:
            raise ResumableError(
                "This stream is read in a loader's workers, which hold its position. Call loader.state_dict()."
            )
        return self._reader.snapshot() if self._reader else self._starting_points(self._unused_load())[0]

    def state_dict(self) -> State:
        return self._snapshot().state()

    def load_state_dict(
        self, state: Any, allow: Collection[str] = (), manifest: Mapping[str, str] | None = None
    ) -> None:
        """Go on from `state` at the next iteration. A refusal leaves the stream as it was.

        Args:
            allow: Changes made on purpose: "files", "weights".
            manifest: What `manifest()` gave when the state was saved. It tells which of many files have changed.
        """
        snapshot = self._restore(state, allow, manifest)
        world_size = self._rank_and_size()[1]
        if snapshot.world_size != world_size:
            raise StateMismatchError(
                f"This state was saved on {snapshot.world_size} ranks, not {world_size}. {_OTHER_LAYOUT}"
            )
        snapshot.only(self._own_lanes(snapshot.plan), _OTHER_LAYOUT)
        self._go_on_from(snapshot, pending=True)

    def _restore(self, state: Any, allow: Collection[str], manifest: Mapping[str, str] | None) -> Snapshot:
        return restore(self._plan, self._lanes, state, allow, manifest)

    def _go_on_from(self, snapshot: Snapshot, *, pending: bool) -> None:
        """Keep the snapshot's lanes and epoch. Unless `pending`, a ResumableLoader holds the snapshot itself."""
        self._restored, self._loaded, self._reader = snapshot.plan, snapshot if pending else None, None
        self._loaded_in = os.getpid()
        if get_worker_info() is None:
            self._loads += 1
            self._shared[_IN_WORKERS] = 0
            self._shared[_EPOCH] = max(snapshot.epoch, self.epoch if self._epoch_is_new else 0)

    @property
    def epoch(self) -> int:
        return int(self._shared[_EPOCH])

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A loaded state goes on unless `epoch` is later than its own."""
        self._shared[_EPOCH], self._epoch_is_new = epoch, True

    def manifest(self) -> dict[str, str]:
        """The file lists, as JSON. A state holds only a short one, so keep this beside it for allow={"files"}."""
        return self._plan.manifest()

    def progress(self) -> Progress:
        """Rows handed out and bytes read by this process's lanes."""
        snapshot = self._snapshot()
        return progress_of(
            snapshot.plan.description, snapshot.rows, counts_in(lane.position for lane in snapshot.lanes.values())
        )

    def explain(self) -> str:
        """How each source and stage resumes, and what that costs."""
        return self._plan_for(self._rank_and_size()[1], 1).explain()

    def map(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        drop_last_batch: bool = False,
        remove_columns: str | Sequence[str] | None = None,
        features: Any = None,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "ResumableStream":
        stage = Map(
            **self._calling(function or dict, with_indices, input_columns, batched, batch_size, fn_kwargs),
            drop_last_batch=drop_last_batch,
            remove_columns=_names(remove_columns) or (),
        )
        return self._then(stage.dealt(), features_summary(features))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "ResumableStream":
        stage = Filter(**self._calling(function or bool, with_indices, input_columns, batched, batch_size, fn_kwargs))
        return self._then(stage.dealt(), self._plan.features)

    def _calling(
        self, function: Any, with_indices: bool, columns: Any, batched: bool, size: int | None, kwargs: Any
    ) -> dict[str, Any]:
        return {
            "parents": (self._plan.root,),
            "function": function,
            "size": block_size(batched, size, function),
            "batched": batched,
            "with_indices": with_indices,
            "input_columns": _names(columns),
            "fn_kwargs": kwargs or {},
        }

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        buffer_size: int = 1000,
        max_buffer_input_shards: int = DEFAULT_STREAMS,
    ) -> "ResumableStream":
        """`buffer_size` and `max_buffer_input_shards` hold per lane. Map-style data is shuffled in full."""
        chosen = seed_of(generator or np.random.default_rng(seed))
        return self._then(shuffle(self._plan.root, chosen, buffer_size, max_buffer_input_shards), self._plan.features)

    def take(self, n: int) -> "ResumableStream":
        return self._then(select.take(self._plan.root, n), self._plan.features)

    def repeat(self, num_times: int | None) -> "ResumableStream":
        return self._then(Repeat(parents=(self._plan.root,), times=num_times), self._plan.features)

    def pack(
        self,
        length: int,
        column: str = "input_ids",
        *,
        eos_token_id: int | None = None,
        labels: bool = False,
        position_ids: bool = False,
    ) -> "ResumableStream":
        """Rows of exactly `length` tokens, as int64 arrays. Other columns, and a lane's last partial row, are dropped.

        Args:
            eos_token_id: A token to put after each document.
            labels: Add "labels": the tokens, with -100 where a document starts.
            position_ids: Add "position_ids", which restart at each document.
        """
        if length < 1:
            raise ValueError(f"length must be at least 1, and is {length}.")
        options: dict[str, Any] = {"eos_token_id": eos_token_id, "labels": labels, "position_ids": position_ids}
        return self._then(Pack(parents=(self._plan.root,), size=length, column=column, **options), None)

    def _then(self, root: Node, features: str | None) -> "ResumableStream":
        if self._loaded:
            raise ResumableError("This stream holds a loaded state, which a new stage would lose. Load it last.")
        return ResumableStream(replace(self._plan, root=root, features=features), self._lanes, self._place, self.epoch)

    def __getstate__(self) -> dict[str, Any]:
        # A spawned worker has no process group to ask for its rank or for the job's seed.
        return {
            **vars(self),
            "_reader": None,
            "_plan": self._plan.with_seed(),
            "_inherited_place": self._rank_and_size(),
        }

    def __setstate__(self, fields: dict[str, Any]) -> None:
        vars(self).update(fields)
        self._shared.share_memory_()


def continues(loaded: Snapshot | None, epoch: int) -> bool:
    """Whether a pass that was asked for `epoch` goes on from `loaded`."""
    if loaded and epoch > loaded.epoch and not loaded.finished:
        logger.warning(
            "set_epoch(%d) leaves behind what was left of epoch %d in the loaded state.", epoch, loaded.epoch
        )
    return loaded is not None and epoch <= loaded.epoch


def _names(columns: str | Sequence[str] | None) -> Sequence[str] | None:
    return [columns] if isinstance(columns, str) else columns
