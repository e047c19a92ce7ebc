"""Keeping the global batch when the number of ranks changes."""

from ..errors import StateMismatchError


def accumulation_steps(global_batch: int, micro_batch: int, world_size: int) -> int:
    """The gradient accumulation for which `global_batch == micro_batch * accumulation * world_size`.

    That is the equation that DeepSpeed asserts. Raises, with the settings that fit, when no whole number does.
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


def _divisors_near(number: int, wanted: int) -> list[int]:
    divisors = [each for each in range(1, number + 1) if number % each == 0]
    return sorted(sorted(divisors, key=lambda each: max(each / wanted, wanted / each))[:6])
