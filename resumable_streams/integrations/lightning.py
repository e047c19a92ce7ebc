"""A loader under Lightning. Users pass it to `fit`, or use `resumable_streams.lightning.ResumableDataModule`."""

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypedDict

from ..errors import ResumableError, StateMismatchError, logger
from ..loader.loader import ResumableLoader
from ..state.checkpoint import Folder
from ..state.snapshot import Snapshot
from .resuming import Resuming, leave_a_finished_epoch, refuse_other_ranks, refuse_separate_models

DATA_MODULE = "resumable_streams.lightning.ResumableDataModule(stream, ...)"


class _ForDocuments(TypedDict, total=False):
    has_ramp: bool


class Saved(_ForDocuments):
    """What a checkpoint holds for the loader."""

    data_state: object
    manifest: Mapping[str, str] | None
    global_batch: int | None


def unwrapped(state: object) -> Saved:
    if isinstance(state, Mapping) and "data_state" in state:
        return Saved(data_state=state["data_state"], manifest=state["manifest"], global_batch=state["global_batch"])
    return Saved(data_state=state, manifest=None, global_batch=None)


class LightningFeed:
    """Gives Lightning the whole job's state as of the last optimizer step.

    Lightning fetches a batch ahead, to know which one ends the epoch. It also saves in the middle of an accumulation,
    without the gradients. So the loader's own position is ahead of the training.
    """

    def __init__(self, loader: ResumableLoader, resuming: Resuming, windows: Folder | None = None) -> None:
        self._loader, self._resuming, self._windows = loader, resuming, windows
        self._loop: Any = None
        """The fit loop that reads the loader."""
        self._fetched = 0
        """What the loop's count of ready batches will be once it has taken all that it fetched."""
        self._before: deque[Snapshot] = deque(maxlen=2)
        """The positions before the last batches that it fetched."""
        self._stepped: tuple[int, Snapshot] | None = None
        """The last optimizer step's number, and the position after its batches."""
        self._unstepped_rows = 0
        """Those at the end of an epoch whose gradients wait for a step in the next."""
        self._loads = loader.loads

    @property
    def is_training(self) -> bool:
        return self._loop is not None and self._loop.trainer.state.status == "running"

    def batches(self, loop: Any, batches: Iterator[Any]) -> Iterator[Any]:
        loader = self._loader
        self._begin(loop)
        while True:
            self._trained_up_to()  # notes a step, if there was one
            before = loader.snapshot()
            try:
                batch = next(batches)
            except StopIteration:
                return
            if hasattr(loop._data_fetcher, "batches"):  # a step that takes `dataloader_iter` fetches nothing ahead
                self._before.append(before)
                self._fetched += 1
            yield batch

    def _begin(self, loop: Any) -> None:
        loader, trainer = self._loader, loop.trainer
        refuse_separate_models(loader, trainer.world_size, 'Pass devices= and strategy="ddp" to the trainer.')
        ranks = trainer.distributed_sampler_kwargs or {}
        refuse_other_ranks(loader, ranks.get("num_replicas", trainer.world_size), trainer.world_size)
        if loop.is_resuming:
            self._resume(loop)
        # A CombinedLoader starts a shorter loader again while Lightning still holds that one's last batch.
        if not (loop is self._loop and self._waiting() and loader.snapshot().finished):
            self.put_back()
            self._fetched = loop.epoch_loop.batch_progress.total.ready
        if loop is not self._loop:
            self._stepped = None
        self._loop, loader.trained_up_to = loop, self._trained_up_to
        leave_a_finished_epoch(loader)

    def _waiting(self) -> int:
        """How many batches Lightning has fetched and not yet begun."""
        if self._loads != self._loader.loads:
            self._loads, self._stepped = self._loader.loads, None
            self._before.clear()
        return min(len(self._before), max(0, self._fetched - self._loop.epoch_loop.batch_progress.total.ready))

    def put_back(self) -> None:
        """Lightning drops the batch that it fetched ahead when it leaves a pass, as at `limit_train_batches`."""
        if self._loop is not None and (waiting := self._waiting()):
            self._loader.rewind(self._before[-waiting])
        self._before.clear()
        self._loader.trained_up_to = None

    def _trained_up_to(self) -> Snapshot:
        waiting, step = self._waiting(), self._loop.trainer.global_step
        taken = self._before[-waiting] if waiting else self._loader.snapshot()
        counts = self._loop.epoch_loop.batch_progress.current
        if self._stepped is None or self._stepped[0] != step:
            self._stepped, self._unstepped_rows = (step, taken), 0
        elif taken.finished and counts.processed == counts.ready:  # Lightning cannot go back into an epoch that is over
            self._unstepped_rows += taken.rows - self._stepped[1].rows
            self._stepped = (step, taken)
        return self._stepped[1]

    def state(self, loop: Any) -> Saved:
        loader = self._loader
        state = loader.gather_state(windows=self._windows)
        snapshot = loader.trained_up_to() if loader.trained_up_to else loader.snapshot()
        if self._unstepped_rows:
            logger.warning("This checkpoint lacks the gradients of the epoch's last %d rows.", self._unstepped_rows)
        return Saved(
            data_state=state,
            manifest=loader.dataset.manifest(),
            global_batch=loader.rows_in_step_after(snapshot) * loop.trainer.accumulate_grad_batches,
            has_ramp=loader.has_ramp,
        )

    def load(self, loop: Any, state: object) -> None:
        loader, trainer, saved = self._loader, loop.trainer, unwrapped(state)
        try:
            ResumableLoader.load_state_dict(
                loader, saved["data_state"], self._resuming.allow, saved["manifest"], windows=self._windows
            )
        except StateMismatchError as error:
            raise self._resuming.with_remedy(error) from None
        if saved["global_batch"] is None:
            return
        is_adjustable = (
            trainer.lightning_module.automatic_optimization and not trainer.strategy.handles_gradient_accumulation
        )
        trainer.accumulate_grad_batches = self._resuming.accumulation(
            saved["global_batch"], loader, trainer.accumulate_grad_batches, is_adjustable=is_adjustable
        )
        _begin_a_step(loop, loader.snapshot().finished)

    def _resume(self, loop: Any) -> None:
        """Lightning loads no loader's state from a checkpoint at the end of what it calls an epoch."""
        loaders = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
        if len(states := loop._combined_loader_states_to_load) == len(loaders):
            self.load(loop, states[loaders.index(self._loader)])
            if self._loader is loaders[-1]:
                loop._combined_loader_states_to_load = []
        elif not self._loader.loads and loop.trainer.global_step:
            self._resuming.without_state(str(loop.trainer.ckpt_path))

    def refuse_late_load(self) -> None:
        if self.is_training and getattr(self._loop._data_fetcher, "batches", None):
            raise ResumableError(
                "Lightning has already fetched a batch from before this state. Load it before trainer.fit, or in "
                "setup()."
            )


def _begin_a_step(loop: Any, data_has_ended: bool) -> None:
    """The state is at the start of an optimizer step. Lightning steps by its count of batches, which must agree.

    After a checkpoint at the end of an epoch, Lightning would carry that count into the next one.
    """
    progress, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.total
    counts, has_ended = progress.current, progress.is_last_batch or data_has_ended
    if not has_ended:
        counts.increment_by(-(counts.processed % loop.trainer.accumulate_grad_batches))
    elif epochs.processed == epochs.started:  # saved in `on_train_epoch_end` or later
        progress.reset_on_run()
    elif counts.completed < counts.processed:  # saved in `on_train_batch_end`
        counts.increment_by(-counts.processed)


def every_row(loader: ResumableLoader, batches: Callable[[], Iterator[Any]], *, goes_on: bool) -> Iterator[Any]:
    """For Lightning's other loops. The sanity check and `limit_val_batches` leave a pass early, so each starts anew."""
    loader.even_batches = False
    if not goes_on:
        loader.rewind()
    yield from batches()
