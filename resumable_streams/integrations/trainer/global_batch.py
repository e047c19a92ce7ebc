"""Keeping a checkpoint's global batch on another number of GPUs."""

from typing import Any

from ...loader.batch_size import accumulation_to_keep

_DEEPSPEED_KEYS = ("gradient_accumulation_steps", "train_batch_size")


def keep_global_batch(trainer: Any, saved: int, micro_batch: int, world_size: int) -> None:
    args = trainer.args
    steps = accumulation_to_keep(saved, micro_batch, world_size, args.gradient_accumulation_steps, call="the trainer")
    args.gradient_accumulation_steps = steps
    if trainer.is_deepspeed_enabled:
        # Trainer has filled in the "auto" values by now, and noted hand-written ones that fit the old GPU count.
        plugin = trainer.accelerator.state.deepspeed_plugin
        plugin.gradient_accumulation_steps = steps
        for config in (plugin.hf_ds_config, getattr(args, "hf_deepspeed_config", plugin.hf_ds_config)):
            config.config.update(zip(_DEEPSPEED_KEYS, (steps, steps * trainer._train_batch_size * world_size)))
            stale = tuple(f"- ds {key}=" for key in _DEEPSPEED_KEYS)
            config.mismatches = [line for line in config.mismatches if not line.startswith(stale)]
