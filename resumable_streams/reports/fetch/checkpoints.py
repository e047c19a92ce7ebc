"""Where a run stood at a checkpoint and how it went on, from what the checkpoint holds and what the user adds."""

import json
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import NamedTuple, cast

from ...changes.restore import Wanted, restore
from ...core.ramp import BatchSize, Ramp
from ...errors import ResumableError, warn
from ...hf.map_style import as_trainer_had_it
from ...run.run import Run
from ...state import checkpoint
from ...state.location import Location
from ...state.saves import TRAINER_STATE
from ...state.schema import State
from ...state.snapshot import Snapshot
from ...state.upgrade import saved_plan
from .saves import read_save
from .steps import Stepping, TrainerSteps

_TRAINER_KEYS = {"step", "global_batch", "skip_steps", "steps_skipped"}
WeightsByStep = Mapping[int, Mapping[str, float] | None]
"""The calls of `set_weights`, each under the last step before it."""


class DocumentsArguments(NamedTuple):
    """The arguments of `stream.documents`."""

    global_batch: int | Mapping[int, int] | None
    saved_step: int | None
    drop_last: bool | None
    seed: int | None
    allow: Collection[str]
    weights: WeightsByStep | None


def stepping_from(run: Run, saved: object, arguments: DocumentsArguments) -> Stepping:
    if saved is None:
        start = _first_snapshot(run, arguments.seed)
        return Stepping(start, arguments.saved_step or 0, _ramp_of(arguments.global_batch), arguments.drop_last)
    if arguments.seed is not None:
        raise ValueError("seed= is for checkpoint=None. A checkpoint has its own.")
    if "lanes" in arguments.allow and not run.lanes:
        raise ValueError('With allow={"lanes"}, wrap the stream with the lanes= that the resumed run had.')
    state, manifest, extra, folder = read_save(saved)
    step = extra.get("step") if arguments.saved_step is None else arguments.saved_step
    if not isinstance(step, int):
        raise ValueError("The checkpoint does not tell its step. Pass saved_step=: the last step before it was saved.")
    if arguments.global_batch is None and extra.get("has_ramp"):
        raise ValueError("The run ramps its batch size. Pass global_batch= with that ramp, such as {0: 64, 9000: 128}.")
    ramp = _ramp_of(extra.get("global_batch") if arguments.global_batch is None else arguments.global_batch)
    plan, lanes, trainer = run.plan, run.lanes, None
    if folder and extra.keys() >= _TRAINER_KEYS:
        is_as_saved = dict(ramp.points) == {0: extra["global_batch"]} and not arguments.allow
        micro_step = _micro_step(folder, state) if is_as_saved else None
        short_steps = plan.root.known_size.length is not None or extra.get("takes_short_steps", False)
        trainer = TrainerSteps(micro_step, frozenset(extra["skip_steps"]), extra["steps_skipped"], short_steps)
        plan = as_trainer_had_it(plan, saved_plan(state), state["features"], state["seed"])
        lanes = lanes if "lanes" in arguments.allow else None  # the trainer's own lanes= comes before the stream's
    windows = checkpoint.windows_of(folder) if folder else None
    start = restore(plan, Wanted(lanes), state, arguments.allow, manifest, windows)
    stepping = Stepping(start, step, ramp, arguments.drop_last, trainer)
    has_trainers_own_numbers = trainer and arguments.saved_step is None and arguments.global_batch is None
    if not has_trainers_own_numbers:
        _warn_of_doubts(stepping, state, extra)
    return stepping


def _warn_of_doubts(stepping: Stepping, state: State, extra: checkpoint.Extra) -> None:
    """Wrong numbers give other documents. None is refused, since the run may have changed its batch on the way."""
    saved, sizes = extra.get("global_batch"), dict(stepping.global_batch.points)
    rows = stepping.rows_in(stepping.step + (stepping.trainer.steps_skipped if stepping.trainer else 0), 0)
    if isinstance(saved, int) and saved not in sizes.values():
        doubt = f"The checkpoint's global batch is {saved}, and global_batch= is {sizes}."
    elif state["epoch"] == 0 and not state["finished"] and rows != state["rows"]:
        doubt = (
            f"The checkpoint is at row {state['rows']:,}, but {stepping.step:,} steps with a global batch of "
            f"{sizes} end at row {rows:,}."
        )
    else:
        return
    warn(
        f"{doubt} Unless the run changed its batch or skipped steps, these are other documents than the step had. "
        "global_batch= counts the rows of all ranks, with accumulation."
    )


def _first_snapshot(run: Run, seed: int | None) -> Snapshot:
    if not run.lanes:
        raise ValueError(
            "Without a checkpoint, wrap the stream with the run's lanes=. By default that was ranks times workers."
        )
    if seed is None and run.plan.unseeded:
        raise ResumableError(
            "A shuffle or mix has no seed, so only a checkpoint tells the order. For a run of Trainer, pass its "
            "data_seed, or else its seed, as seed=."
        )
    plan = run.plan if seed is None else replace(run.plan, seed=seed, seed_is_shared=True)
    return Snapshot.start(plan.resolve(run.lanes, 1), 1, run.epoch.get(), range(run.lanes))


def _ramp_of(global_batch: object) -> Ramp:
    if global_batch is None:
        raise ValueError("Pass global_batch=: the rows of one optimizer step, on all ranks and with accumulation.")
    try:
        return Ramp.of(cast(BatchSize, global_batch))
    except ValueError:
        raise ValueError(
            f"global_batch must be at least 1, or a ramp by rows such as {{0: 64, 100_000: 128}}; got {global_batch!r}."
        ) from None


def _micro_step(folder: Location, state: State) -> int | None:
    try:
        return int(json.loads((folder / TRAINER_STATE).read())["train_batch_size"]) * state["world_size"]
    except (OSError, ValueError):  # only the data state was copied, or a kill cut the save short
        return None
