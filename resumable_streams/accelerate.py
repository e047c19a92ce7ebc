"""The data state in the checkpoints of Accelerate's `save_state` and `load_state`. Needs the `accelerate` extra."""

from collections.abc import Collection
from typing import Any

from .integrations.accelerate import REGISTER, AccelerateFeed
from .integrations.loader import ResumableLoader
from .integrations.resuming import OnMissingState, Resuming

__all__ = ["register"]


def register(
    accelerator: Any,
    loader: ResumableLoader,
    *,
    allow: Collection[str] = (),
    change_global_batch: bool = False,
    on_missing_state: OnMissingState = "error",
) -> ResumableLoader:
    """Make `save_state` and `load_state` save and load `loader`, on any number of ranks. Returns it.

    Call it before `accelerator.prepare`, and for the training's loader first.

    Args:
        allow: As in `load_state_dict`.
        change_global_batch: Take the present global batch instead of the checkpoint's.
        on_missing_state: "restart" begins the data afresh from a checkpoint that has no data state.
    """
    if not isinstance(loader, ResumableLoader):
        raise TypeError(
            f"register needs an rs.ResumableLoader, and got a {type(loader).__name__}. Write "
            "register(accelerator, rs.ResumableLoader(stream, batch_size=...))."
        )
    resuming = Resuming(REGISTER, allow, change_global_batch, on_missing_state)
    if loader.under_accelerate and loader.under_accelerate.accelerator is accelerator:
        loader.under_accelerate.resuming = resuming
    else:
        loader.under_accelerate = AccelerateFeed(loader, accelerator, resuming)
    return loader
