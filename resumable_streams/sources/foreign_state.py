"""The state of a user's iterable as JSON, from which it comes back with the same types."""

import base64
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ..errors import ResumableError

_TAG = "$"


def to_json(value: object) -> object:
    if value is None or type(value) in (bool, int, str):
        return value
    if type(value) is float:
        return {_TAG: "float", "of": value.hex()}  # JSON has no NaN
    if type(value) is list:
        return list(map(to_json, value))
    if isinstance(value, Mapping):
        # As pairs, because keys need not be strings and a checkpoint may sort them.
        return {_TAG: "dict", "of": [[to_json(key), to_json(item)] for key, item in value.items()]}
    if isinstance(value, (tuple, set)) and type(value) in (tuple, set):
        return {_TAG: type(value).__name__, "of": list(map(to_json, value))}
    if isinstance(value, bytes):
        return {_TAG: "bytes", "of": base64.b64encode(value).decode()}
    if isinstance(value, torch.Tensor):
        return {_TAG: "tensor", "of": to_json(value.cpu().numpy())}
    if isinstance(value, (np.ndarray, np.generic)) and value.dtype.kind in "biufU":
        kind = "array" if isinstance(value, np.ndarray) else "scalar"
        return {_TAG: kind, "of": to_json([value.dtype.str, list(value.shape), value.tobytes()])}
    raise ResumableError(
        f"state_dict() of an iterable gave a {type(value).__name__}, which a state cannot hold. Use dicts, lists, "
        "tuples, sets, numbers, strings, bytes, arrays and tensors."
    )


def from_json(value: Any) -> Any:
    if not isinstance(value, dict):
        return list(map(from_json, value)) if isinstance(value, list) else value
    kind, content = value[_TAG], from_json(value["of"])
    if kind in ("array", "scalar"):
        dtype, shape, data = content
        array = np.frombuffer(data, dtype).reshape(shape).copy()
        return array if kind == "array" else array[()]
    makers: Mapping[str, Any] = {
        "float": float.fromhex,
        "dict": dict,
        "tuple": tuple,
        "set": set,
        "bytes": base64.b64decode,
        "tensor": torch.from_numpy,
    }
    return makers[kind](content)
