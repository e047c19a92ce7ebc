"""About how much memory rows take. It only bounds how far the loader reads ahead, and never decides an order."""

import sys
from collections import UserDict
from collections.abc import Sequence
from contextlib import suppress

AHEAD_BYTES = 32 << 20
"""The bound on each of a rank's three kinds of read-ahead: rows at hand, workers' messages, and batches made ahead."""
_MOST_SAMPLES = 4
_LEAST_STRIDE = 8
_DEEPEST = 6


def size_of_all(values: Sequence[object], depth: int = 0) -> int:
    """Judged by a few of them."""
    if not values:
        return 0
    sample = values[:: max(_LEAST_STRIDE, -(-len(values) // _MOST_SAMPLES))]
    return sum([_size_of(value, depth) for value in sample]) * len(values) // len(sample)


def _size_of(value: object, depth: int) -> int:
    if isinstance(value, (str, bytes, int, float)) or depth > _DEEPEST:
        return sys.getsizeof(value)
    if isinstance(value, (list, tuple)):
        return sys.getsizeof(value) + size_of_all(value, depth + 1)
    if isinstance(value, (dict, UserDict)):
        return sys.getsizeof(value) + sum([_size_of(each, depth + 1) for each in value.values()])
    with suppress(Exception):  # a property may raise, as `nbytes` of a sparse tensor does
        match value:
            case object(nbytes=int(size)):  # NumPy, torch and Arrow
                return size
            case object(mode=str(), width=int(width), height=int(height)):  # a PIL image
                return 4 * width * height
    return sys.getsizeof(value)
