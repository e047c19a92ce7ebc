"""Keeping the global batch when the number of ranks changes."""

from ..errors import StateMismatchError, logger


def accumulation_steps(global_batch: int, micro_batch: int, world_size: int) -> int:
    """The gradient accumulation for which `global_batch == micro_batch * accumulation * world_size`.

    That is the equation that DeepSpeed asserts. Raises, with the settings that fit, when no whole number does.

    >>> rs.accumulation_steps(global_batch=512, micro_batch=4, world_size=16)
    8
    """
    if min(global_batch, micro_batch, world_size) < 1:
        raise ValueError(f"All three sizes must be at least 1, and are {global_batch}, {micro_batch} and {world_size}.")
    steps, rest = divmod(global_batch, micro_batch * world_size)
    if not rest:
        return steps
    fits = []
    if global_batch % world_size == 0:
        per_rank = global_batch // world_size
        pairs = [f"{size} x {per_rank // size}" for size in _divisors_near(per_rank, micro_batch)]
        fits.append(f"on {world_size} ranks, micro-batch x accumulation = {', '.join(pairs)}")
    size = micro_batch if global_batch % micro_batch == 0 else 1
    ranks = " or ".join(map(str, _divisors_near(global_batch // size, world_size)))
    fits.append(f"a micro-batch of {size} on {ranks} ranks")
    raise StateMismatchError(
        f"No whole gradient accumulation gives the global batch of {global_batch} rows with a micro-batch of "
        f"{micro_batch} on {world_size} ranks. These fit: {'; or '.join(fits)}."
    )


def accumulation_to_keep(
    saved: int, micro_batch: int, world_size: int, present: int, *, call: str, is_adjustable: bool = True
) -> int:
    """The accumulation that keeps a checkpoint's global batch of `saved` rows, where the run has `present`.

    `call` is what takes `change_global_batch=`, for the message of a refusal.
    """
    remedy = f"To change it on purpose, pass change_global_batch=True to {call}."
    try:
        steps = accumulation_steps(saved, micro_batch, world_size)
    except StateMismatchError as error:
        raise StateMismatchError(f"{error} {remedy}") from None
    if steps == present:
        return steps
    if not is_adjustable:
        raise StateMismatchError(
            f"The checkpoint's global batch is {saved} rows, and this run's is {micro_batch * world_size * present}. "
            f"To keep it, accumulate {steps} batches or change the batch size. {remedy}"
        )
    logger.warning(
        "Keeping the checkpoint's global batch of %d rows on %d ranks with a micro-batch of %d: "
        "gradient accumulation goes from %d to %d.",
        *(saved, world_size, micro_batch, present, steps),
    )
    return steps


def _divisors_near(number: int, wanted: int) -> list[int]:
    divisors = [each for each in range(1, number + 1) if number % each == 0]
    return sorted(sorted(divisors, key=lambda each: max(each / wanted, wanted / each))[:6])
