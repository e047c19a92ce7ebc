"""Keeping a checkpoint's global batch on another number of GPUs."""

from typing import Any

from ...errors import StateMismatchError, logger
from ...loader.batch_size import accumulation_steps

_DEEPSPEED_KEYS = ("gradient_accumulation_steps", "train_batch_size")


def keep_global_batch(trainer: Any, saved: int, micro_batch: int, world_size: int) -> None:
    args = trainer.args
    try:
        steps = accumulation_steps(saved, micro_batch, world_size)
    except StateMismatchError as error:
        raise StateMismatchError(
            f"{error} To change it on purpose, pass change_global_batch=True to the trainer."
        ) from None
    if steps != args.gradient_accumulation_steps:
        logger.warning(
            "Keeping the checkpoint's global batch of %d rows on %d ranks with a micro-batch of %d: "
            "gradient_accumulation_steps goes from %d to %d.",
            *(saved, world_size, micro_batch, args.gradient_accumulation_steps, steps),
        )
        args.gradient_accumulation_steps = steps
    if trainer.is_deepspeed_enabled:
        # Trainer has filled in the "auto" values by now, and noted hand-written ones that fit the old GPU count.
        plugin = trainer.accelerator.state.deepspeed_plugin
        plugin.gradient_accumulation_steps = steps
        for config in (plugin.hf_ds_config, getattr(args, "hf_deepspeed_config", plugin.hf_ds_config)):
            config.config.update(zip(_DEEPSPEED_KEYS, (steps, steps * trainer._train_batch_size * world_size)))
            stale = tuple(f"- ds {key}=" for key in _DEEPSPEED_KEYS)
            config.mismatches = [line for line in config.mismatches if not line.startswith(stale)]
