"""The part of a stream that iterates, saves and loads."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import closing
from functools import partial
from multiprocessing.context import get_spawning_popen
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.utils.data import IterableDataset, get_worker_info

from ..core.block import Row
from ..core.plan import Plan
from ..core.process_group import in_process_group
from ..errors import ResumableError, StateMismatchError, warn
from ..reports.estimate import Estimate, estimate
from ..reports.preview.forecast import preview
from ..reports.preview.preview import Preview
from ..reports.progress import Progress, progress_of
from ..run.agreement import Agreement
from ..run.iterator import StreamIterator
from ..run.run import Layout, Run
from ..state.counts import counts_in
from .hosts import ENDLESS_EVALUATION, Host, accelerates_loader, host_of, is_sharding, refusing

_OTHER_LAYOUT = (
    "To change the number of ranks or workers, load a list of every rank's state: into rs.ResumableLoader, or into "
    'the stream with allow={"lanes"}.'
)


class _LastStep(NamedTuple):
    """Tells Accelerate how many rows of a pass's last step are real, so that `gather_for_metrics` drops the repeats."""

    rows: torch.Tensor
    """0 if all are. It is in shared memory, since a worker finds it out."""
    full: int


class StatefulStream(IterableDataset[Row]):
    def __init__(self, run: Run, place: tuple[int, int] | None) -> None:
        self.run, self.place = run, place
        """For loaders and integrations: the owner of the state, and the (rank, world_size) that the user gave."""
        self._inherited_place = (0, 1)
        self._inherited_host: Host | None = None
        self._last_step: _LastStep | None = None
        self._agreement = Agreement(run.plan, run.lanes, place)

    def __iter__(self) -> Iterator[Row]:
        """Starts at the loaded state, or else at the start of the epoch. The iterator has a `close()`."""
        self._agreement.refuse_difference()
        worker, host = get_worker_info(), self._inherited_host or host_of(self, self.place)
        if host.reads_to_the_end and self.run.plan.root.known_size.is_endless:
            return refusing(ENDLESS_EVALUATION)
        if host.refusal:
            return refusing(host.refusal)
        if host.divides:
            return self._all_rows(is_reader=not (worker and worker.id))
        if host.loader.ends_at_once and (loaded := self.run.loaded) and self.run.epoch.get() > loaded.epoch:
            raise ResumableError(
                f"This state was taken on the short last batch of epoch {loaded.epoch}. torchdata's loader then ends "
                f"its first pass at once, so epoch {self.run.epoch.get()} would have no rows. Start the loop over "
                f"epochs at {loaded.epoch}, or use rs.ResumableLoader."
            )
        layout = self._layout()
        rows = StreamIterator(self.run, layout, host.loader)
        if self._rank_and_size()[0] == 0 and not (worker and worker.id) and not host.evaluates:
            warn_of_idle(self.run.plan_for(layout), layout)
            if layout.world_size > 1:
                warn(
                    "Ranks read their own lanes and may end on different steps. That is fine for evaluation. For "
                    "training, rs.ResumableLoader ends them together."
                )
        return rows

    def _all_rows(self, is_reader: bool) -> Iterator[Row]:
        """For Accelerate, which divides them itself. It loses rows at a short batch, so one worker gives them all."""
        layout = Layout(1, 1, lambda lanes: range(lanes if is_reader else 0), _OTHER_LAYOUT)
        count = 0
        with closing(StreamIterator(self.run, layout)) as rows:
            for row in rows:
                count += 1
                yield row
        if is_reader and self._last_step:
            self._last_step.rows.fill_(count % self._last_step.full)

    def _rank_and_size(self) -> tuple[int, int]:
        return self.place or ((dist.get_rank(), dist.get_world_size()) if in_process_group() else self._inherited_place)

    def _layout(self) -> Layout:
        worker, (rank, world_size) = get_worker_info(), self._rank_and_size()
        number, workers = (worker.id, worker.num_workers) if worker else (0, 1)
        return Layout(world_size, workers, partial(_own_lanes, rank, world_size, number, workers), _OTHER_LAYOUT)

    def state_dict(self) -> dict[str, Any]:
        """Plain JSON, for the place after the last row that was handed out.

        >>> stream = rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}])
        >>> next(iter(stream))
        {'n': 1}
        >>> stream.state_dict()["rows"]
        1
        """
        return dict(self.run.snapshot(self._layout()).state())

    def load_state_dict(
        self, state: object, allow: Collection[str] = (), manifest: Mapping[str, str] | None = None
    ) -> None:
        """Go on from `state` at the next iteration. A refusal leaves the stream as it was.

        >>> rows = [{"n": 1}, {"n": 2}, {"n": 3}]
        >>> stream, resumed = rs.resumable(rows), rs.resumable(rows)
        >>> next(iter(stream))
        {'n': 1}
        >>> resumed.load_state_dict(stream.state_dict())
        >>> list(resumed)
        [{'n': 2}, {'n': 3}]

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
        """The present epoch. It is the next one once a loader has reached the end, also in a state that was loaded.

        >>> stream = rs.resumable(range(4))
        >>> batches = list(rs.ResumableLoader(stream))
        >>> stream.epoch
        1
        """
        return self.run.epoch.upcoming()

    def set_epoch(self, epoch: int) -> None:
        """Choose the next pass's order. A loaded state goes on unless `epoch` is later than its own.

        >>> stream = rs.resumable([{"n": n} for n in range(100)]).shuffle(seed=0)
        >>> first = list(stream)
        >>> stream.set_epoch(1)
        >>> list(stream) == first
        False
        """
        loader = accelerates_loader()
        if loader is not None and is_sharding(loader):  # it calls this as each pass begins
            shard = loader.dataset
            rows = self._last_step.rows if self._last_step else torch.tensor(0, device="cpu").share_memory_()
            self._last_step = _LastStep(rows, shard.batch_size * (1 if shard.split_batches else shard.num_processes))
            loader.remainder = rows
        if loader is None or not self.run.has_loader:  # an evaluation must not move the training to another epoch
            self.run.epoch.request(epoch)

    def manifest(self) -> dict[str, str]:
        """The file lists, as JSON. A state holds only a short one, so keep this beside it for allow={"files"}.

        >>> from datasets import load_dataset
        >>> dataset = load_dataset("json", data_files="data.jsonl", split="train", streaming=True)
        >>> stream = rs.resumable(dataset)
        >>> state, manifest = stream.state_dict(), stream.manifest()
        >>> rs.resumable(dataset).load_state_dict(state, allow={"files"}, manifest=manifest)
        """
        return self.run.manifest()

    def progress(self) -> Progress:
        """What this process's lanes have handed out.

        >>> stream = rs.resumable([{"n": 1}, {"n": 2}, {"n": 3}])
        >>> next(iter(stream))
        {'n': 1}
        >>> round(stream.progress().share, 2)
        0.33
        """
        snapshot = self.run.snapshot(self._layout())
        plan = snapshot.plan
        counts = counts_in(plan.root, snapshot.lanes.values())
        is_over = snapshot.finished and len(snapshot.lanes) == plan.lanes
        return progress_of(plan, snapshot.rows, [counts], is_over=is_over)

    def explain(self) -> str:
        """How each source and stage resumes, and what that costs.

        >>> print(rs.resumable([{"n": 1}, {"n": 2}]).explain())
        1 lane
        map-style source of 2 items: the state is a count, and no passed item is loaded
        """
        return self.run.plan_for(self._layout()).explain()

    def estimate(self) -> Estimate:
        """About how many rows and tokens one epoch has, from footers and a sample of at most 50 MB.

        >>> rs.resumable([{"n": 1}, {"n": 2}]).repeat(3).estimate().rows
        6
        """
        plan = self.run.plan_for(self._layout())
        return estimate(plan.root.on_scratch(), plan.lanes)

    def preview(self, *, tokens: float | None = None, rows: float | None = None) -> Preview:
        """What a run of that many tokens or rows would get, from a sample. By default, one epoch.

        >>> sources = {"short": [{"input_ids": [1] * 10}], "long": [{"input_ids": [2] * 100}]}
        >>> rs.mix(sources, {"short": 1, "long": 1}, by="tokens").preview(tokens=1000).sources["short"].epochs
        50.0
        """
        plan = self.run.plan_for(self._layout())
        return preview(plan.root, plan.lanes, tokens, rows)

    def __getstate__(self) -> dict[str, object]:
        # A spawned worker has no process group to ask, and does not see who started it.
        self._agreement.compare()
        host = host_of(self, self.place) if get_spawning_popen() else None
        return {**vars(self), "_inherited_place": self._rank_and_size(), "_inherited_host": host}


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
