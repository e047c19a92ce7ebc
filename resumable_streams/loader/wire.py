"""Pickling rows and batches to send them to another process."""

import io
import pickle
from typing import Any

import torch

_AS_ARRAYS = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.bool, torch.float32, torch.float64)


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: object) -> Any:
        # torch would pass each tensor through torch.save or a shared-memory file, at many times the cost.
        if type(value) is torch.Tensor and value.dtype in _AS_ARRAYS and value.is_cpu and not value.requires_grad:
            return (torch.from_numpy, (value.numpy(),)) if value.layout is torch.strided else NotImplemented
        return NotImplemented


def dumps(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer, protocol=pickle.HIGHEST_PROTOCOL).dump(value)
    return buffer.getvalue()


loads = pickle.loads
