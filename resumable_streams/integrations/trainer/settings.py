"""What Trainer's settings and subclasses mean for the loader. docs/trainer.md has a table of them."""

from typing import Any

from ...errors import ResumableError


def refuse_own_order(trainer: object, mixin: type, *, is_map_style: bool) -> None:
    """The mixin's loader would replace a subclass's. GRPO, for one, needs each prompt several times in a row."""
    classes = type(trainer).__mro__
    for index, each in enumerate(classes):
        if each.__module__ == "transformers.trainer" or each.__module__.startswith("resumable_streams."):
            continue
        replaced = ["get_train_dataloader"] * (index > classes.index(mixin)) + ["_get_train_sampler"] * is_map_style
        for name in replaced:
            if name in vars(each):
                raise ResumableError(
                    f"{each.__name__}.{name} chooses its own order of rows, which cannot be resumed. Use that trainer "
                    "without ResumableTrainerMixin, or build the order into the stream and remove the method."
                )


def unknown_position() -> ResumableError:
    return ResumableError(
        "This trainer's get_train_dataloader does not hand on the batches of ResumableTrainerMixin one by one, so no "
        "checkpoint could tell which rows were trained on. Return super().get_train_dataloader()."
    )


def parts_of_a_batch(trainer: Any, ranks: int) -> int:
    """With `split_batches`, Trainer's batch size is that of all ranks together."""
    return ranks if trainer.accelerator.split_batches else 1


def micro_batch(trainer: Any, ranks: int) -> int:
    rows, rest = divmod(int(trainer._train_batch_size), parts_of_a_batch(trainer, ranks))
    if rest:
        raise ResumableError(
            f"With split_batches=True the batch size must be a multiple of the {ranks} ranks, and it is "
            f"{trainer._train_batch_size}. Change per_device_train_batch_size."
        )
    return rows


def fit_found_batch_size(trainer: Any, ranks: int, global_batch: int | None) -> None:
    """`auto_find_batch_size` tries sizes in steps of 10%. Go down to the next one that keeps `global_batch`."""
    parts = parts_of_a_batch(trainer, ranks)
    most = min(trainer._train_batch_size, trainer.args.train_batch_size) // parts
    fitting = (rows for rows in range(most, 0, -1) if global_batch is None or global_batch % (rows * ranks) == 0)
    if (rows := next(fitting, None)) and rows * parts != trainer._train_batch_size:
        trainer._update_auto_batch_size(rows * parts)
