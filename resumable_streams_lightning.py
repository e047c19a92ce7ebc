"""The Lightning callback that keeps the position of each `rs.ResumableLoader` in the checkpoints.

An entry point adds it to every Trainer. So it lies outside the package, which takes seconds to import, and does nothing
until a loader joins its `Fit`.
"""

import importlib
from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, Protocol

KEY = "resumable_streams"
"""Of the list of data states in a checkpoint."""
_MOVED = "moved_to"

Checkpoint = MutableMapping[str, Any]


class Feed(Protocol):
    """One loader of the training."""

    def state(self) -> Mapping[str, object]: ...
    def begin_batch(self) -> None: ...
    def undo(self) -> None: ...


class Loaded(NamedTuple):
    """What a checkpoint held."""

    states: list[Any]
    global_step: int
    epoch: int


@dataclass(eq=False)
class Fit:
    trainer: Any
    loaded: Loaded | None = None
    """Until the first batch."""
    feeds: list[Feed] = field(default_factory=list)
    replaced: list[Feed] = field(default_factory=list)
    """The feeds from before `train_dataloader` was last called again."""
    data: object = None
    """The `trainer.train_dataloader` that the feeds are in."""
    has_begun: bool = False
    """Whether a batch of that data has been trained on."""


class Taken(dict[str, object]):
    """What Lightning gives to a loader's `load_state_dict` in place of a state that the callback has taken."""


running: list["DataStateCallback"] = []
"""Those of the trainers that are in `fit`, `validate`, `test` or `predict`."""


class DataStateCallback:
    trainer: Any = None
    fit: Fit | None = None
    """The present or last one. A checkpoint may be saved after it."""
    package: str

    def setup(self, trainer: Any, pl_module: object, stage: str) -> None:
        self.trainer = trainer
        if stage == "fit":
            self.fit = Fit(trainer)
        running.append(self)

    def teardown(self, *_: object, **__: object) -> None:
        running[:] = [each for each in running if each is not self]

    on_exception = teardown

    def on_train_start(self, trainer: Any, pl_module: object) -> None:
        if self.fit and self.fit.loaded and self.fit.loaded.states and not self.fit.feeds:
            # A wrapped loader with a length joins at its first batch, when Lightning has used its counts.
            state = self.fit.loaded.states[0]
            begin_a_step(trainer.fit_loop, trainer.accumulate_grad_batches, state.get("data_state", state)["finished"])

    def on_train_batch_start(self, *_: object) -> None:
        if self.fit:
            self.fit.loaded, self.fit.has_begun = None, True
            for feed in self.fit.feeds:
                feed.begin_batch()

    def on_save_checkpoint(self, trainer: Any, pl_module: object, checkpoint: Checkpoint) -> None:
        if self.fit and self.fit.feeds:
            checkpoint[KEY] = [feed.state() for feed in self.fit.feeds]
            # Lightning has saved rank 0's part of each state too, and would give that to every rank.
            for holder, place in _places_in(_of_loaders(checkpoint)):
                if _is_state(holder[place]):
                    holder[place] = {_MOVED: KEY}
        elif self.fit and self.fit.loaded and self.fit.loaded.states:
            checkpoint[KEY] = self.fit.loaded.states

    def on_load_checkpoint(self, trainer: Any, pl_module: object, checkpoint: Checkpoint) -> None:
        if self.fit is None or trainer.state.fn != "fit":
            return
        for feed in self.fit.feeds:  # the tuner has trained for a trial, and goes back
            feed.undo()
        self.fit = Fit(trainer, Loaded(states_in(checkpoint), checkpoint["global_step"], checkpoint["epoch"]))
        entries = _of_loaders(checkpoint)
        for holder, place in _places_in(entries):
            if is_moved(holder[place]) or (holder is entries and _is_state(holder[place])):
                holder[place] = Taken()

    def __reduce__(self) -> tuple[object, ...]:
        return _callback_for, (self.package,)


def begin_a_step(loop: Any, accumulation: int, data_has_ended: bool) -> None:
    """The state is at the start of an optimizer step. Lightning steps by its count of batches, which must agree.

    After a checkpoint at the end of an epoch, Lightning would carry that count into the next one.
    """
    progress, epochs = loop.epoch_loop.batch_progress, loop.epoch_progress.total
    counts, has_ended = progress.current, progress.is_last_batch or data_has_ended
    if not has_ended:
        counts.increment_by(-(counts.processed % accumulation))
    elif epochs.processed == epochs.started:  # saved in `on_train_epoch_end` or later
        progress.reset_on_run()
    elif counts.completed < counts.processed:  # saved in `on_train_batch_end`
        counts.increment_by(-counts.processed)


def states_in(checkpoint: Mapping[str, Any]) -> list[object]:
    """Before state format 3 they lay where Lightning keeps those of any loader."""
    return list(checkpoint.get(KEY) or filter(_is_state, _of_loaders(checkpoint)))


def is_moved(value: object) -> bool:
    return isinstance(value, Mapping) and value.get(_MOVED) == KEY


def _of_loaders(checkpoint: Mapping[str, Any]) -> list[object]:
    return checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {}).get("combined_loader", [])  # type: ignore[no-any-return]


def _is_state(value: object) -> bool:
    return isinstance(value, Mapping) and ("data_state" in value or value.keys() >= {"plan", "lanes", "lane_count"})


def _places_in(holder: Any) -> Iterator[tuple[Any, Any]]:
    """Each list or dict with each of its indices or keys, at any depth. A wrapper may nest its loader's state."""
    for place in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, place
        if isinstance(holder[place], (dict, list)):
            yield from _places_in(holder[place])


@cache
def _class_for(package: str) -> type[DataStateCallback]:
    base = importlib.import_module(package).Callback
    return type(DataStateCallback.__name__, (DataStateCallback, base), {"package": package})


def _callback_for(package: str) -> DataStateCallback:
    return _class_for(package)()


def for_lightning() -> DataStateCallback:
    return _callback_for("lightning.pytorch")


def for_pytorch_lightning() -> DataStateCallback:
    return _callback_for("pytorch_lightning")
