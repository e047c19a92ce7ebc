"""Comparing rows, which may hold arrays and NaN."""

from collections.abc import Mapping

import numpy as np
import torch


def are_equal(one: object, other: object, *, if_unknown: bool) -> bool:
    """`if_unknown` is the answer for objects that have no equality of their own, such as decoders of audio."""
    if one is other or type(one) is not type(other):
        return one is other
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(are_equal(one[key], other[key], if_unknown=if_unknown) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(are_equal(*pair, if_unknown=if_unknown) for pair in zip(one, other))
    if isinstance(one, (np.ndarray, torch.Tensor)) and isinstance(other, (np.ndarray, torch.Tensor)):
        return are_equal(one.tolist(), other.tolist(), if_unknown=if_unknown)
    if type(one).__eq__ is object.__eq__:
        return if_unknown
    return bool(np.all(one == other) or np.all((one != one) & (other != other)))
