"""The position of a loader that Lightning trains on."""

import math
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import chain, repeat
from typing import Any, TypedDict, cast

from resumable_streams_lightning import Fit, Loaded, begin_a_step

from ...errors import ResumableError, StateMismatchError, logger
from ...loader.loader import ResumableLoader
from ...state.checkpoint import Folder
from ...state.snapshot import Snapshot
from ..resuming import Resuming, leave_a_finished_epoch, refuse_separate_models
from .loops import fetches_by_itself, follow_strategy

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
        self._fit: Fit | None = None
        self._start: Snapshot | None = None
        """Where the loader stood when it joined that fit."""
        self._is_wrapped = self._fetches_ahead = False
        self._scheduler: Any = None
        """A GradientAccumulationScheduler, from a resume until its first batch."""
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
    def _trainer(self) -> Any:
        assert self._fit is not None
        return self._fit.trainer

    @property
    def _progress(self) -> Any:
        """Lightning's counts of batches."""
        return self._trainer.fit_loop.epoch_loop.batch_progress

    @property
    def _accumulation(self) -> int:
        if self._scheduler:
            return int(self._scheduler.get_accumulate_grad_batches(self._trainer.current_epoch))
        return int(self._trainer.accumulate_grad_batches)

    @property
    def is_training(self) -> bool:
        return self._fit is not None and self._trainer.state.status == "running" and self._trainer.state.fn == "fit"

    def join(self, fit: Fit, *, is_wrapped: bool) -> None:
        """Become one of the fit's feeds, and take the state that its checkpoint has for this one."""
        loader, trainer, number = self._loader, fit.trainer, len(fit.feeds)
        fit.feeds.append(self)
        self._is_wrapped = is_wrapped
        if fit is self._fit:
            return
        follow_strategy(trainer, loader)
        refuse_separate_models(loader, trainer.world_size, 'Pass devices= and strategy="ddp" to the trainer.')
        self.put_back()
        self._fit, self._stepped = fit, None
        self._fetches_ahead = not fetches_by_itself(trainer, "training_step")
        if fit.loaded and not fit.replaced and number < len(fit.loaded.states):
            self._load(unwrapped(fit.loaded.states[number]), fit.loaded)
        elif fit.loaded and not fit.replaced and fit.loaded.global_step and not loader.loads:
            self._resuming.without_state(str(trainer.ckpt_path))
        elif number < len(fit.replaced):
            self._take_over(cast(LightningFeed, fit.replaced[number]))
        self._start = loader.snapshot()

    def _take_over(self, earlier: "LightningFeed") -> None:
        """`train_dataloader` has made a new loader for this epoch. For the same stream, it goes on where that was."""
        earlier.put_back()
        if not (self._loader.loads or self._loader.dataset.run.epoch.get()):  # else the user has chosen its place
            with suppress(StateMismatchError):
                ResumableLoader.load_state_dict(self._loader, earlier._loader.state_dict())

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        loader = self._loader
        # A CombinedLoader starts a shorter loader again while Lightning still holds that one's last batch.
        if not (self._waiting() and loader.snapshot().finished):
            self.put_back()
            self._fetched = self._progress.total.ready
        loader.trained_up_to = self._trained_up_to
        leave_a_finished_epoch(loader)
        for is_first in chain([True], repeat(False)):
            self._trained_up_to()  # notes a step, if there was one
            before = loader.snapshot()
            try:
                batch = next(batches)
            except StopIteration:
                # With a length, Lightning leaves a pass before the loader has seen its end. The next would be empty.
                if is_first and before.rows and not self._progress.current.ready:
                    yield from self.batches(ResumableLoader.__iter__(loader))
                return
            if self._fetches_ahead:
                self._before.append(before)
                self._fetched += 1
            yield batch

    def begin_batch(self) -> None:
        if self._scheduler:
            self._trainer.accumulate_grad_batches, self._scheduler = self._accumulation, None
        if self._is_wrapped and self._fetches_ahead:
            ahead = self._fetched - self._progress.total.ready
            usual = int(self._trainer.num_training_batches == math.inf)  # given a length, Lightning fetches none ahead
            if ahead > usual or (ahead < usual and not self._loader.snapshot().finished):
                raise unknown_position()

    def undo(self) -> None:
        self.put_back()
        self._loader.rewind(self._start)

    def _waiting(self) -> int:
        """How many batches Lightning has fetched and not yet begun."""
        if self._loads != self._loader.loads:
            self._loads, self._stepped = self._loader.loads, None
            self._before.clear()
        return min(len(self._before), max(0, self._fetched - self._progress.total.ready))

    def put_back(self) -> None:
        """Lightning drops the batch that it fetched ahead when it leaves a pass, as at `limit_train_batches`."""
        if self._fit is not None and (waiting := self._waiting()):
            self._loader.rewind(self._before[-waiting])
        self._before.clear()
        self._loader.trained_up_to = None

    def _trained_up_to(self) -> Snapshot:
        waiting, step = self._waiting(), self._trainer.global_step
        taken = self._before[-waiting] if waiting else self._loader.snapshot()
        counts = self._progress.current
        if self._stepped is None or self._stepped[0] != step:
            self._stepped, self._unstepped_rows = (step, taken), 0
        elif taken.finished and counts.processed == counts.ready:  # Lightning cannot go back into an epoch that is over
            self._unstepped_rows += taken.rows - self._stepped[1].rows
            self._stepped = (step, taken)
        return self._stepped[1]

    def state(self) -> Saved:
        loader = self._loader
        state = loader.gather_state(windows=self._windows)
        snapshot = loader.trained_up_to() if loader.trained_up_to else loader.snapshot()
        if self._unstepped_rows:
            logger.warning("This checkpoint lacks the gradients of the epoch's last %d rows.", self._unstepped_rows)
        return Saved(
            data_state=state,
            manifest=loader.dataset.manifest(),
            global_batch=loader.rows_in_step_after(snapshot) * self._accumulation,
            has_ramp=loader.has_ramp,
        )

    def _load(self, saved: Saved, loaded: Loaded) -> None:
        loader, trainer = self._loader, self._trainer
        try:
            ResumableLoader.load_state_dict(
                loader, saved["data_state"], self._resuming.allow, saved["manifest"], windows=self._windows
            )
        except StateMismatchError as error:
            raise self._resuming.with_remedy(error) from None
        if saved["global_batch"] is None:
            return
        scheduler = next((each for each in trainer.callbacks if hasattr(each, "get_accumulate_grad_batches")), None)
        if scheduler:
            accumulation = self._follow_schedule(scheduler, saved["global_batch"], loaded.epoch)
        else:
            is_adjustable = (
                trainer.lightning_module.automatic_optimization and not trainer.strategy.handles_gradient_accumulation
            )
            accumulation = trainer.accumulate_grad_batches = self._resuming.accumulation(
                saved["global_batch"], loader, trainer.accumulate_grad_batches, is_adjustable=is_adjustable
            )
        begin_a_step(trainer.fit_loop, accumulation, loader.snapshot().finished)

    def _follow_schedule(self, scheduler: Any, global_batch: int, epoch: int) -> int:
        """A GradientAccumulationScheduler refuses a trainer whose accumulation is set, and sets it only when an epoch
        starts. A resume in the middle of one would go on without any."""
        loader, steps_in = self._loader, scheduler.get_accumulate_grad_batches
        if steps_in(epoch - 1) * loader.batch_size * loader.world_size != global_batch:  # saved between two epochs
            self._resuming.accumulation(global_batch, loader, steps_in(epoch), is_adjustable=False)
        self._scheduler = scheduler
        return int(steps_in(epoch))

    def refuse_late_load(self) -> None:
        if self.is_training and self._waiting():
            raise ResumableError(
                "Lightning has already fetched a batch from before this state. Load it before trainer.fit, or in "
                "setup()."
            )


def unknown_position() -> ResumableError:
    return ResumableError(
        "The code between the loader and Lightning drops, splits, chains or holds back batches, so no checkpoint could "
        "tell which rows were trained on. Hand on each batch as it comes, and do the rest in the stream or collate_fn."
    )
