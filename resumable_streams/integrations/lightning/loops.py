"""Telling which of Lightning's loops reads a loader, from the trainer's own state."""

from collections.abc import Iterator, Mapping
from inspect import signature
from typing import Any

from ...errors import ResumableError
from ...loader.loader import ResumableLoader
from ...stream.hosts import ENDLESS_EVALUATION, has_no_limit, lightning_loop
from ..resuming import refuse_other_ranks

MISSING_CALLBACK = (
    "This Trainer lacks the callback that keeps the data's position in checkpoints. Install resumable-streams again "
    "with pip, which registers it, and leave DataStateCallback in trainer.callbacks."
)


def members_of(data: object) -> list[object]:
    """Lightning takes a loader, or lists and dicts of them."""
    if isinstance(data, Mapping):
        data = list(data.values())
    if isinstance(data, (list, tuple)):
        return [member for each in data for member in members_of(each)]
    return [] if data is None else [data]


def is_read_by(trainer: Any, loader: ResumableLoader) -> bool:
    """Whether the running loop reads the loader, itself or through a wrapper. A hook may read a loader of its own."""
    if trainer.training:
        data, step = trainer.train_dataloader, "training_step"
    elif trainer.testing:
        data, step = trainer.test_dataloaders, "test_step"
    elif trainer.predicting:
        data, step = trainer.predict_dataloaders, "predict_step"
    else:
        data, step = trainer.val_dataloaders, "validation_step"
    members = members_of(data)
    if any(each is loader for each in members):
        return True
    if all(isinstance(each, ResumableLoader) for each in members):
        return False
    if trainer.training and lightning_loop()[0] == "evaluation_loop":
        return False  # a resume opens the validation once, in the training stage; to miss that fails the load
    hook = getattr(trainer.lightning_module, "_current_fx_name", None)
    return hook is None or (hook == step and fetches_by_itself(trainer, step))


def fetches_by_itself(trainer: Any, step: str) -> bool:
    return "dataloader_iter" in signature(getattr(trainer.lightning_module, step)).parameters


def follow_strategy(trainer: Any, loader: ResumableLoader) -> None:
    """Ranks that hold parts of one model need the same rows."""
    if (mesh := getattr(trainer.strategy, "device_mesh", None)) is not None:
        loader.use_group(mesh["data_parallel"].mesh.tolist())
    elif place := trainer.distributed_sampler_kwargs:
        refuse_other_ranks(loader, place["rank"], place["num_replicas"], trainer.world_size)


def every_row(trainer: Any, loader: ResumableLoader, batches: Iterator[Any]) -> Iterator[Any]:
    """For the loops that do not train. The sanity check and `limit_val_batches` leave a pass early."""
    if not trainer.predicting and has_no_limit(trainer) and loader.dataset.run.plan.root.known_size.is_endless:
        raise ResumableError(ENDLESS_EVALUATION)
    follow_strategy(trainer, loader)
    loader.even_batches = False
    if not (trainer.predicting and loader.loads):
        loader.rewind()
    return batches
