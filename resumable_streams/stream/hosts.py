"""Noticing that a training framework reads a stream.

Accelerate and Lightning divide data among ranks, and they and torchdata fetch ahead, without telling the dataset. Only
the call stack shows that one of them is asking. A forked worker inherits that stack. No position is saved or loaded by
way of it, and nothing here imports a framework.
"""

import inspect
from collections.abc import Iterator
from types import FrameType
from typing import Any, NamedTuple

import torch.distributed as dist
from torch.utils.data import DataLoader

from ..core.block import Row
from ..core.process_group import in_process_group
from ..errors import ResumableError, warn
from ..run.iterator import StockLoader

_LIGHTNING = ("lightning.pytorch.", "pytorch_lightning.")
_LOOPS = ("fit_loop", "evaluation_loop", "prediction_loop")
_REGISTERED = "loader = resumable_streams.accelerate.register(accelerator, rs.ResumableLoader(stream, batch_size=...))."
ENDLESS_EVALUATION = (
    "This stream has no end, so an evaluation of it would never finish. Pass max_epochs=1 to rs.mix, and leave out "
    "repeat(None), or bound it with take(n)."
)


class Host(NamedTuple):
    """What the framework, if there is one, does with the rows."""

    divides: bool = False
    """It takes all the rows, and gives each rank its part."""
    evaluates: bool = False
    refusal: str | None = None
    """Why it would lose rows, and the line to write."""
    reads_to_the_end: bool = False
    loader: StockLoader = StockLoader()


def refusing(reason: str) -> Iterator[Row]:
    """Raises at the first row. Lightning would bury an error of `iter()` under one of its own."""
    yield from ()
    raise ResumableError(reason)


def _frames() -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def lightning_loop() -> tuple[str, Any]:
    """The innermost of Lightning's loops that is running, and its kind: one of `_LOOPS`, or else ""."""
    for frame in _frames():
        if module_of(frame).startswith(_LIGHTNING) and (kind := module_of(frame).rpartition(".")[2]) in _LOOPS:
            return kind, frame.f_locals.get("self")
    return "", None


def accelerates_loader() -> Any:
    """The loader from `accelerator.prepare` that is calling, or None."""
    for frame in _frames():
        if module_of(frame) == "accelerate.data_loader" and hasattr(frame.f_locals.get("self"), "base_dataloader"):
            return frame.f_locals["self"]
    return None


def is_sharding(loader: Any) -> bool:
    """Whether Accelerate reads all rows on every rank and keeps a part. It then fills the last step with repeats."""
    return type(loader.dataset).__name__ == "IterableDatasetShard"


def host_of(stream: object, place: tuple[int, int] | None) -> Host:
    return _framework(stream, place)._replace(loader=_stock_loader())


def _framework(stream: object, place: tuple[int, int] | None) -> Host:
    if (loader := accelerates_loader()) is not None:
        return _under_accelerate(loader, place)
    kind, loop = lightning_loop()
    if kind == "fit_loop":
        return _under_lightnings_fit(loop, stream)
    return Host(evaluates=bool(kind), reads_to_the_end=kind == "evaluation_loop" and has_no_limit(loop.trainer))


def _stock_loader() -> StockLoader:
    for frame in _frames():
        if module_of(frame).startswith(("torchdata.", "torch.utils.")) and frame.f_code.co_name == "_get_iterator":
            loader, is_torchs = frame.f_locals["self"], module_of(frame).startswith("torch.")
            if not loader.num_workers:
                state = {} if is_torchs else loader.next_iter_state or {}
                has_ended = (state.get("fetcher_state") or {}).get("fetcher_ended", False)
                return StockLoader(ends_at_once=has_ended and not state["_iterator_finished"])
            if is_torchs or loader.persistent_workers:
                return StockLoader(True, rows_ahead=(loader.prefetch_factor + 1) * (loader.batch_size or 1))
            return StockLoader(loader._iterator is not None and not loader._iterator._finished)
    return StockLoader()


def has_no_limit(trainer: Any) -> bool:
    """Whether Lightning reads to the end. The sanity check does not, but the validation that it stands for will."""
    return isinstance(trainer.limit_test_batches if trainer.testing else trainer.limit_val_batches, float)


def _under_accelerate(loader: Any, place: tuple[int, int] | None) -> Host:
    dispatches = type(loader).__name__ == "DataLoaderDispatcher" and in_process_group() and dist.get_world_size() > 1
    divides = dispatches or is_sharding(loader)
    in_trainer = {frame.f_code.co_name for frame in _frames() if module_of(frame) == "transformers.trainer"}
    if divides and place and place[1] > 1:
        return Host(
            refusal=f"Accelerate's loader divides the rows among the ranks, and this stream is already rank "
            f"{place[0]} of {place[1]}, so most rows would be lost. Drop rank=, world_size= and split_dataset_by_node."
        )
    if dispatches and loader.use_stateful_dataloader:
        return Host(
            refusal="On several ranks, the state of Accelerate's stateful loader is ahead of the training, so a resume "
            "would skip rows. Drop use_stateful_dataloader, and to train write "
            f"{_REGISTERED}"
        )
    evaluates = "evaluation_loop" in in_trainer
    if in_trainer and not evaluates:
        warn("Stock Trainer resumes by reading all earlier rows again. Use resumable_streams.trainer.ResumableTrainer.")
    elif not in_trainer and not loader.use_stateful_dataloader:
        warn(
            "accelerator.save_state() does not keep this loader's position. That is fine for evaluation. To train, "
            f"write {_REGISTERED}"
        )
    if divides and loader.num_workers > 1:
        warn(f"Accelerate needs the rows in one sequence, so only one of the {loader.num_workers} workers reads.")
    return Host(divides, evaluates, reads_to_the_end=evaluates)


def _under_lightnings_fit(loop: Any, stream: object) -> Host:
    """Lightning fetches a batch ahead of the state that it saves, and gives rank 0's state to every rank."""
    remedy = "Write trainer.fit(model, rs.ResumableLoader(stream, batch_size=...))."
    for loader in getattr(loop._combined_loader, "flattened", ()):
        if isinstance(loader, DataLoader) and loader.dataset is stream:
            name = type(loader).__name__
            if hasattr(loader, "state_dict") and (loop.trainer.checkpoint_callbacks or loop.restarting):
                return Host(refusal=f"With a {name}, Lightning would skip rows at each resume. {remedy}")
            if loop.restarting:
                return Host(refusal=f"With a {name}, this resume would start the data again. {remedy}")
            warn(f"With a {name}, Lightning's checkpoints cannot resume the data in mid-epoch. {remedy}")
    return Host()
