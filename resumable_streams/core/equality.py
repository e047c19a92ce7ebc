"""Comparing rows, which may hold arrays and NaN."""

from collections.abc import Mapping

import numpy as np
import torch


def same(one: object, other: object, *, if_unknown: bool = False) -> bool:
    """Equal in type and value, through containers, arrays, tables and NaN.

    >>> from collections import UserDict
    >>> same({"n": [float("nan")]}, {"n": [float("nan")]}), same({"n": 1}, {"n": 1.0}), same({}, UserDict())
    (True, False, False)

    `if_unknown` is the answer for objects that have no equality of their own, such as decoders of audio.
    """
    if one is other:
        return True
    are_dicts = isinstance(one, dict) and isinstance(other, dict)  # a row may be a subclass, such as `TableRow`
    if type(one) is not type(other) and not are_dicts:
        return False
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same(one[key], other[key], if_unknown=if_unknown) for key in one)
    if isinstance(one, (list, tuple)) and isinstance(other, (list, tuple)):
        return len(one) == len(other) and all(same(*pair, if_unknown=if_unknown) for pair in zip(one, other))
    if isinstance(one, (np.ndarray, torch.Tensor)) and isinstance(other, (np.ndarray, torch.Tensor)):
        return bool(one.dtype == other.dtype) and same(one.tolist(), other.tolist(), if_unknown=if_unknown)
    if hasattr(one, "equals"):  # pandas and Arrow
        return bool(one.equals(other))
    if type(one).__eq__ is object.__eq__:
        return if_unknown
    return bool(np.all(one == other) or np.all((one != one) & (other != other)))
