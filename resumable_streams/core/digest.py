"""Digests of rows that are the same on every machine. They leave out floats, media and paths, which need not be."""

import marshal
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import xxhash

_CHARACTERS, _ITEMS, _DEPTH = 48, 24, 3
_TOKEN_TYPES = frozenset(map(np.dtype, ("bool", "uint16", "int32", "uint32", "int64")))  # media have 8 or 16 bits
_TENSOR_TYPES = (torch.bool, torch.uint16, torch.int32, torch.uint32, torch.int64)


def exact_part(value: object, depth: int = _DEPTH) -> object:
    """What counts of a value: its whole numbers and its text, and of long ones the length and a part.

    >>> exact_part({"id": 7, "score": 0.5, "file": "/data/a.jpg", "ids": [1, 2]})
    [7, None, None, (2, [1, 2])]
    """
    if type(value) is int or type(value) is bool:
        return value
    if type(value) is str:
        head = value[:_CHARACTERS]
        return None if "/" in head and " " not in head else (len(value), head, value[-_CHARACTERS:])
    if not depth or type(value) is float:
        return None
    if isinstance(value, (list, tuple)):
        if value and type(value[0]) is int:
            return len(value), [item for item in value[:_ITEMS] if type(item) is int]
        return len(value), [exact_part(item, depth - 1) for item in value[:_DEPTH]]
    if isinstance(value, Mapping):
        return [exact_part(item, depth - 1) for item in value.values()]
    if isinstance(value, (np.ndarray, np.generic)):
        has_tokens = value.dtype in _TOKEN_TYPES
    elif isinstance(value, torch.Tensor):
        has_tokens = value.dtype in _TENSOR_TYPES
    else:
        return None
    if not has_tokens or value.ndim > 1:
        return None
    return (len(value), value[:_ITEMS].tolist()) if value.ndim else value.item()  # type: ignore[arg-type, index]


def digest_of(exact_parts: Any) -> int:
    return xxhash.xxh32_intdigest(marshal.dumps(exact_parts, 2))  # later versions write references to shared objects
