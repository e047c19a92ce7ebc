"""A loader under Accelerate. Users call `resumable_streams.accelerate.register`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from ..errors import ResumableError, StateMismatchError, logger
from ..loader.loader import ResumableLoader
from ..stages.pack.base import packings_in
from ..state import checkpoint
from ..state.snapshot import Snapshot
from .packing import CONTEXT_PARALLELISM, WITHOUT_POSITION_IDS, refuse_leak
from .resuming import ULYSSES, Resuming, leave_a_finished_epoch, refuse_separate_models

REGISTER = "resumable_streams.accelerate.register(accelerator, loader, ...)"
WRITE_REGISTER = (
    "write loader = register(accelerator, loader), with the import: from resumable_streams.accelerate import register."
)
_FOLDER = "data_loader"
_MICRO_BATCH = "train_micro_batch_size_per_gpu"
_registered: "WeakKeyDictionary[object, int]" = WeakKeyDictionary()


class _Unresumed(NamedTuple):
    """A `load_state` from a folder that has no data state."""

    loads: int
    """The loader's count of loads then."""
    folder: str


@dataclass
class _Pass:
    """Compares the batches that a pass has given with the calls of `accumulate`, or with those of `backward`."""

    first_step: int
    given: int = 0
    given_before_training: int = 0

    def note_batch(self, step: int) -> None:
        self.given += 1
        self.given_before_training += step == self.first_step

    def holds_batches(self, step: int) -> bool:
        """A wrapper that reads ahead keeps its first lead. A loop that fetches a whole step at once uses it up."""
        trained = step - self.first_step
        return trained > 0 and self.given - trained == self.given_before_training - 1 > 0


class _CountedCalls:
    def __init__(self, function: Callable[..., object]) -> None:
        self._function, self.count = function, 0

    def __call__(self, *arguments: object, **options: object) -> object:
        self.count += 1
        return self._function(*arguments, **options)


class AccelerateFeed:
    """Keeps a loader's state in the folders of `save_state`, and moves its batches to the device.

    It uses hooks. `register_for_checkpointing` would keep rank 0's state alone, and refuse older checkpoints.
    """

    def __init__(self, loader: ResumableLoader, accelerator: Any, resuming: Resuming) -> None:
        self.accelerator, self.resuming, self._loader = accelerator, resuming, loader
        number = _registered.get(accelerator, -1) + 1
        _follow_accelerator(accelerator, loader, trains=not number)
        _registered[accelerator] = number
        self._folder = f"{_FOLDER}_{number}" if number else _FOLDER
        self._accumulates = False
        """Whether this loader's batches go through `accelerator.accumulate`."""
        self._fetched_at: int | None = None
        """`accelerator.step` when the batch in hand was fetched."""
        self._step_start: tuple[int, Snapshot] | None = None
        """Where the optimizer step under way began, with the loader's count of loads then."""
        self._unresumed: _Unresumed | None = None
        self._passes: tuple[_Pass, _Pass] | None = None
        """By `accumulate` and by `backward`."""
        self._backward = accelerator.backward = _CountedCalls(accelerator.backward)  # it has no hook
        self._own_loads, self._must_align = 0, False
        accelerator.register_save_state_pre_hook(self._save)
        accelerator.register_load_state_pre_hook(self._load)

    def batches(self, batches: Iterator[Any]) -> Iterator[Any]:
        from accelerate.utils import send_to_device

        accelerator, loader = self.accelerator, self._loader
        refuse_separate_models(loader, accelerator.num_processes, "Without a GPU, write Accelerator(cpu=True).")
        if (split := accelerator.parallelism_config) and split.cp_size > 1:
            plan = loader.dataset.run.present_plan
            if any(each.position_ids for each in packings_in(plan.root)):
                refuse_leak(CONTEXT_PARALLELISM, WITHOUT_POSITION_IDS, plan.began)
        leave_a_finished_epoch(loader)
        self._passes = None
        while True:
            self._finish_resume()
            if not self._batches_accumulated():
                self._step_start = (loader.loads, loader.snapshot())
            self._fetched_at = None
            try:
                batch = next(batches)
            except StopIteration:
                self._step_start = None
                return
            if accelerator.device_placement and accelerator.device.type != "cpu":
                batch = send_to_device(batch, accelerator.device, non_blocking=accelerator.non_blocking)
            self._fetched_at = accelerator.step
            self._passes = self._passes or (_Pass(accelerator.step), _Pass(self._backward.count))
            for each, step in zip(self._passes, (accelerator.step, self._backward.count)):
                each.note_batch(step)
            yield batch

    def _holds_batches(self) -> bool:
        if not self._passes:
            return False
        by_accumulate, by_backward = self._passes
        if self.accelerator.step != by_accumulate.first_step:
            return by_accumulate.holds_batches(self.accelerator.step)
        # After one call, a loop that joins several batches in each looks the same.
        return self._backward.count > by_backward.first_step + 1 and by_backward.holds_batches(self._backward.count)

    def _batches_accumulated(self) -> int:
        """Those whose gradients wait for the optimizer."""
        accelerator = self.accelerator
        self._accumulates |= self._fetched_at not in (None, accelerator.step)
        return accelerator.step % accelerator.gradient_accumulation_steps if self._accumulates else 0

    def _save(self, models: object, weights: object, folder: str) -> None:
        accelerator, loader = self.accelerator, self._loader
        self._finish_resume()
        if self._holds_batches():
            raise ResumableError(
                "The code between the loader and the training holds back batches, which a resume would lose. Hand on "
                "each batch as it comes: num_workers= and pin_memory= read ahead, and keep the position."
            )
        snapshot = loader.snapshot()
        if waiting := self._batches_accumulated():  # a checkpoint holds no gradients, so these rows must come again
            if self._step_start and self._step_start[0] == loader.loads:
                snapshot = self._step_start[1]
            else:
                logger.warning("%s lacks the gradients of the last %d batches of the epoch.", folder, waiting)
        extra = {
            "global_batch": loader.rows_in_step_after(snapshot) * accelerator.gradient_accumulation_steps,
            "accumulates": self._accumulates,
            "has_ramp": loader.has_ramp,
        }
        on_each_node = accelerator.project_configuration.save_on_each_node
        writes = accelerator.is_local_main_process if on_each_node else accelerator.is_main_process
        loader.trained_up_to = lambda: snapshot
        try:
            loader.save(Path(folder, self._folder), extra=extra, write=writes)
        finally:
            loader.trained_up_to = None

    def _load(self, models: object, name: str) -> None:
        loader, folder = self._loader, Path(name)
        is_loaded_by_hand = loader.loads > self._own_loads
        self._fetched_at = self._step_start = self._unresumed = self._passes = None
        # A state beside Accelerate's own files is from `loader.save`.
        places = [folder / self._folder, *([folder] if self._folder == _FOLDER else [])]
        if found := next((place for place in places if checkpoint.files_in(place)), None):
            try:
                return self._load_from(found)
            except StateMismatchError as error:
                raise self.resuming.with_remedy(error) from None
        if not is_loaded_by_hand:
            self._unresumed = _Unresumed(loader.loads, name)

    def _load_from(self, folder: Path) -> None:
        accelerator, loader = self.accelerator, self._loader
        extra = loader.load(folder, self.resuming.allow)
        self._own_loads += 1
        self._accumulates = self._must_align = extra.get("accumulates", False)
        snapshot = loader.snapshot()
        is_training = self._accumulates or self._folder == _FOLDER or (snapshot.rows and not snapshot.finished)
        if is_training and "accumulates" in extra:
            # DeepSpeed's engine has taken its accumulation by now.
            is_adjustable = self._accumulates and not accelerator.deepspeed_plugin
            present = accelerator.gradient_accumulation_steps
            steps = self.resuming.accumulation(extra["global_batch"], loader, present, is_adjustable=is_adjustable)
            accelerator.gradient_accumulation_steps = steps

    def _finish_resume(self) -> None:
        """This waits for a batch, since the user may load the loader by hand after `load_state`, or never read it."""
        if self._must_align:  # `load_state` has put back a count of batches that was for the old accumulation
            self.accelerator.step, self._must_align = 0, False
        if self._unresumed and self._unresumed.loads == self._loader.loads:
            self.resuming.without_state(self._unresumed.folder)
        self._unresumed = None


def _follow_accelerator(accelerator: Any, loader: ResumableLoader, *, trains: bool) -> None:
    """Take the data-parallel group, and settle the batch size with those that have their own idea of it."""
    rank, processes, split = accelerator.process_index, accelerator.num_processes, accelerator.parallelism_config
    deepspeed = accelerator.deepspeed_plugin
    if split and split.sp_size > 1:
        raise ResumableError(ULYSSES)
    if split and (mesh := accelerator.torch_device_mesh) is not None:
        names = tuple(name for name in ("dp_replicate", "dp_shard") if name in mesh.mesh_dim_names)
        loader.use_group(mesh[names].mesh.flatten().tolist() if names else [rank])
    elif deepspeed and (parts := deepspeed.get_value("tensor_parallel.autotp_size", 1)) > 1:
        loader.use_group(range(rank % parts, processes, parts))
    if accelerator.split_batches and loader.world_size > 1:
        raise ResumableError(
            f"With split_batches=True a batch size is that of all ranks, and this loader gives {loader.batch_size} "
            "rows to each. Turn split_batches off, and give the loader the batch size of one rank."
        )
    if deepspeed and trains:
        micro_batch = deepspeed.get_value(_MICRO_BATCH, "auto")
        if micro_batch == "auto":  # `prepare` reads it from torch's loaders only
            deepspeed.deepspeed_config[_MICRO_BATCH] = loader.batch_size
        elif micro_batch != loader.batch_size and not loader.has_ramp:
            raise ResumableError(
                f"DeepSpeed's {_MICRO_BATCH} is {micro_batch}, and the loader's batch size is {loader.batch_size}. "
                'Set it to "auto", and register the loader before accelerator.prepare.'
            )
