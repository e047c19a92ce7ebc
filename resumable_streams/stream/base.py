"""The stream that users hold: a torch IterableDataset with a state."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from .core.block import Row
from .core.node import Node
from .core.plan import Plan
from .core.process_group import in_process_group
from .errors import ResumableError, StateMismatchError, warn
from .hf.known_columns import features_summary
from .hf.sources import Reading
from .hf.translate import translate
from .stages.map import Filter, Map, block_size
from .stages.pack import Pack
from .stages.repeat import Repeat
from .stages.shuffle import DEFAULT_STREAMS, seed_of, shuffle
from .stages.take_in_order import take
from .state.agreement import Agreement
from .state.iterator import StreamIterator
from .state.progress import Progress, counts_in, progress_of
from .state.run import Layout, Run
from .state.shared import Epoch
from .storage.settings import Limits, Retry

_OTHER_LAYOUT = (
    "To change the number of ranks or workers, load a list of every rank's state: into rs.ResumableLoader, or into "
    'the stream with allow={"lanes"}.'
)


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
        lanes: How many fixed parts the data is divided into. The order depends on this and not on ranks or workers.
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
    epoch = Epoch(0 if found.epoch is None else int(found.epoch), found.epoch)
    return ResumableStream(Run(Plan(found.root, found.features, origin_column), lanes, epoch), place)


class ResumableStream(IterableDataset[Row]):
    """Made by `resumable`. A stream that loads a state does what the saved one would have done next."""

    def __init__(self, run: Run, place: tuple[int, int] | None) -> None:
        self.run, self.place = run, place
        """For loaders and integrations: the owner of the state, and the (rank, world_size) that the user gave."""
        self._inherited_place = (0, 1)
        self._agreement = Agreement(run.plan, run.lanes, place)

    def __iter__(self) -> Iterator[Row]:
        """Starts at the loaded state, or else at the start of the epoch. The iterator has a `close()`."""
        self._agreement.refuse_difference()
        worker, layout = get_worker_info(), self._layout()
        rows = StreamIterator(self.run, layout)
        if self._rank_and_size()[0] == 0 and not (worker and worker.id):
            warn_of_idle(self.run.plan_for(layout), layout)
            if layout.world_size > 1:
                warn(
                    "Ranks read their own lanes and may end on different steps. rs.ResumableLoader ends them together."
                )
        return rows

    def _rank_and_size(self) -> tuple[int, int]:
        return self.place or ((dist.get_rank(), dist.get_world_size()) if in_process_group() else self._inherited_place)

    def _layout(self) -> Layout:
        worker, (rank, world_size) = get_worker_info(), self._rank_and_size()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return Layout(world_size, workers, partial(_own_lanes, rank, world_size, number, workers), _OTHER_LAYOUT)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, for the place after the last row that was handed out."""
        return dict(self.run.snapshot(self._layout()).state())

    def load_state_dict(
        self, state: object, allow: Collection[str] = (), manifest: Mapping[str, str] | None = None
    ) -> None:
        """Go on from `state` at the next iteration. A refusal leaves the stream as it was.

        Args:
            allow: Changes made on purpose: any of "pipeline", "lanes", "files" and "weights". See docs/changes.md.
            manifest: What `manifest()` gave when the state was saved. It tells which of many files have changed.
        """
        layout = self._layout()
        snapshot = self.run.restore(state, allow, manifest, layout)
        if snapshot.world_size != layout.world_size and "lanes" not in allow:
            raise StateMismatchError(
                f"This state was saved on {snapshot.world_size} ranks, not {layout.world_size}. {_OTHER_LAYOUT}"
            )
        snapshot.only(layout.own_lanes(snapshot.plan.lanes), _OTHER_LAYOUT)
        self.run.load(snapshot)

    @property
    def epoch(self) -> int:
        return self.run.epoch.get()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A loaded state goes on unless `epoch` is later than its own."""
        self.run.epoch.request(epoch)

    def manifest(self) -> dict[str, str]:
        """The file lists, as JSON. A state holds only a short one, so keep this beside it for allow={"files"}."""
        return self.run.manifest()

    def progress(self) -> Progress:
        """Rows handed out and bytes read by this process's lanes."""
        snapshot = self.run.snapshot(self._layout())
        plan = snapshot.plan.description
        return progress_of(plan, snapshot.rows, [counts_in(plan, snapshot.lanes.values())])

    def explain(self) -> str:
        """How each source and stage resumes, and what that costs."""
        return self.run.plan_for(self._layout()).explain()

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
            parents=(self.run.plan.root,),
            function=function or dict,
            size=block_size(batched, batch_size, function),
            batched=batched,
            with_indices=with_indices,
            input_columns=_names(input_columns),
            fn_kwargs=fn_kwargs or {},
            drop_last_batch=drop_last_batch,
            remove_columns=_names(remove_columns) or (),
        )
        return self._then(stage.over_all_lanes(), features_summary(features))

    def filter(
        self,
        function: Callable[..., Any] | None = None,
        with_indices: bool = False,
        input_columns: str | Sequence[str] | None = None,
        batched: bool = False,
        batch_size: int | None = 1000,
        fn_kwargs: Mapping[str, Any] | None = None,
    ) -> "ResumableStream":
        stage = Filter(
            parents=(self.run.plan.root,),
            function=function or bool,
            size=block_size(batched, batch_size, function),
            batched=batched,
            with_indices=with_indices,
            input_columns=_names(input_columns),
            fn_kwargs=fn_kwargs or {},
        )
        return self._then(stage.over_all_lanes(), self.run.plan.features)

    def shuffle(
        self,
        seed: int | None = None,
        generator: np.random.Generator | None = None,
        buffer_size: int = 1000,
        max_buffer_input_shards: int = DEFAULT_STREAMS,
    ) -> "ResumableStream":
        """`buffer_size` and `max_buffer_input_shards` hold per lane. Map-style data is shuffled in full."""
        chosen = seed_of(generator or np.random.default_rng(seed))
        return self._then(
            shuffle(self.run.plan.root, chosen, buffer_size, max_buffer_input_shards), self.run.plan.features
        )

    def take(self, n: int) -> "ResumableStream":
        return self._then(take(self.run.plan.root, n), self.run.plan.features)

    def repeat(self, num_times: int | None) -> "ResumableStream":
        return self._then(Repeat(parents=(self.run.plan.root,), times=num_times), self.run.plan.features)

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
        stage = Pack(
            parents=(self.run.plan.root,),
            size=length,
            column=column,
            eos_token_id=eos_token_id,
            labels=labels,
            position_ids=position_ids,
        )
        return self._then(stage, None)

    def _then(self, root: Node, features: str | None) -> "ResumableStream":
        if self.run.loaded:
            raise ResumableError("This stream holds a loaded state, which a new stage would lose. Load it last.")
        plan = replace(self.run.plan, root=root, features=features)
        return ResumableStream(Run(plan, self.run.lanes, Epoch(self.epoch, self.run.epoch.of_dataset)), self.place)

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker has no process group to ask.
        self._agreement.compare()
        return {**vars(self), "_inherited_place": self._rank_and_size()}


def _own_lanes(rank: int, world_size: int, worker: int, workers: int, lanes: int) -> range:
    if lanes < world_size:
        raise ResumableError(
            f"{lanes} lanes cannot feed {world_size} ranks here. Use rs.ResumableLoader, or pass more lanes= to "
            'rs.resumable, and on a resume also allow={"lanes"}.'
        )
    return range(rank, lanes, world_size)[worker::workers]


def warn_of_idle(plan: Plan, layout: Layout) -> None:
    if plan.lanes < layout.readers:
        warn(
            f"There are {plan.lanes} lanes for {layout.readers} ranks and workers, so some sit idle. Pass "
            f'lanes={layout.readers} to rs.resumable, and on a resume also allow={{"lanes"}}.'
        )


def _names(columns: str | Sequence[str] | None) -> Sequence[str] | None:
    return [columns] if isinstance(columns, str) else columns
