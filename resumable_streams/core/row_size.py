"""About how much memory rows take. It only bounds how far reading goes ahead, and never decides an order."""

import sys
from collections import UserDict
from collections.abc import Sequence
from contextlib import suppress

_MOST_SAMPLES = 4
_LEAST_STRIDE = 8
_DEEPEST = 6


def size_of_all(values: Sequence[object], unknown: int = 0, depth: int = 0) -> int:
    """Judged by a few of them."""
    if not values:
        return 0
    sample = values[:: max(_LEAST_STRIDE, -(-len(values) // _MOST_SAMPLES))]
    return sum([size_of(value, unknown, depth) for value in sample]) * len(values) // len(sample)


def size_of(value: object, unknown: int = 0, depth: int = 0) -> int:
    """An object that does not tell its size counts as at least `unknown` bytes."""
    if value is None or isinstance(value, (str, bytes, int, float)) or depth > _DEEPEST:
        return sys.getsizeof(value)
    if isinstance(value, (list, tuple)):
        return sys.getsizeof(value) + size_of_all(value, unknown, depth + 1)
    if isinstance(value, (dict, UserDict)):
        return sys.getsizeof(value) + sum([size_of(each, unknown, depth + 1) for each in value.values()])
    with suppress(Exception):  # a property may raise, as `nbytes` of a sparse tensor does
        match value:
            case object(nbytes=int(size)):  # NumPy, torch and Arrow
                return size
            case object(mode=str(), width=int(width), height=int(height)):  # a PIL image
                return 4 * width * height
    return max(unknown, sys.getsizeof(value))
