"""What Accelerate's and Lightning's resumes have in common."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from ..core.process_group import in_process_group
from ..errors import ResumableError, StateMismatchError, warn
from ..loader.batch_size import accumulation_to_keep
from ..loader.loader import ResumableLoader

OnMissingState = Literal["error", "restart"]
ULYSSES = "Ulysses sequence parallelism buffers batches, so no position could be saved. Turn it off."


@dataclass(frozen=True)
class Resuming:
    call: str
    """The call that takes these options, for messages."""
    allow: Collection[str] = ()
    change_global_batch: bool = False
    on_missing_state: OnMissingState = "error"

    def __post_init__(self) -> None:
        if self.on_missing_state not in ("error", "restart"):
            raise ValueError(f'on_missing_state must be "error" or "restart", and is {self.on_missing_state!r}.')

    def accumulation(self, saved: int, loader: ResumableLoader, present: int, *, is_adjustable: bool) -> int:
        """The gradient accumulation that keeps the global batch of `saved` rows."""
        if self.change_global_batch:
            return present
        return accumulation_to_keep(
            saved, loader.batch_size, loader.world_size, present, call=self.call, is_adjustable=is_adjustable
        )

    def without_state(self, checkpoint: str) -> None:
        if self.on_missing_state == "error":
            raise StateMismatchError(
                f'{checkpoint} has no data state. Load one into the loader, or pass on_missing_state="restart" to '
                f"{self.call} to begin the data afresh."
            )
        warn(f"{checkpoint} has no data state, so the data starts again at its first row.")

    def with_remedy(self, error: StateMismatchError) -> StateMismatchError:
        """A refusal names the `allow=` that would do. This adds where to pass it."""
        return type(error)(f"{error} Here allow= goes to {self.call}.") if "allow=" in str(error) else error


def refuse_other_ranks(loader: ResumableLoader, rank: int, data_parallel: int, processes: int) -> None:
    """For a framework that tells this process's data-parallel rank, and not which others are in its group."""
    if data_parallel < processes and (loader.rank, loader.world_size) != (rank, data_parallel):
        raise ResumableError(
            f"The model is split over several ranks, which need the same rows. This is data-parallel rank {rank} of "
            f"{data_parallel}, and the loader's rank is {loader.rank} of {loader.world_size}. Pass it the "
            "data-parallel ranks as group=."
        )


def refuse_separate_models(loader: ResumableLoader, processes: int, remedy: str) -> None:
    """torchrun on CPU leads here: Accelerate then starts a process group, and still trains as a single process."""
    if processes == 1 and in_process_group() and dist.get_world_size() == loader.world_size > 1:
        raise ResumableError(
            f"torch.distributed has {dist.get_world_size()} ranks, but the framework runs as one process, so each rank "
            f"would train a model of its own on a part of the data. {remedy}"
        )


def leave_a_finished_epoch(loader: ResumableLoader) -> None:
    """Each pass gets a new order, as with the framework's own loaders."""
    snapshot = loader.snapshot()
    if snapshot.finished:
        loader.set_epoch(snapshot.epoch + 1)
