"""Map-style data as a source."""

from collections.abc import Mapping
from typing import Any

import datasets
import numpy as np
import pyarrow as pa
import torch

from ..core.description import Glimpse
from ..core.randomness import key_of
from ..sources.indexed import Indexed

_SAMPLES = 8
_LONGEST = 64  # characters or list items of a value that count


def is_map_style(dataset: object) -> bool:
    if isinstance(dataset, (str, bytes, Mapping)) or not hasattr(dataset, "__len__"):
        return False
    # An iterable dataset of torch inherits a __getitem__ that only raises.
    return getattr(type(dataset), "__getitem__", None) not in (None, torch.utils.data.Dataset.__getitem__)


def indexed(dataset: Any) -> Indexed:
    is_table = isinstance(dataset, datasets.Dataset)
    plain = is_table and dataset.format["type"] is None and not any(dataset.features._column_requires_decoding.values())
    return Indexed(dataset=dataset, items=len(dataset), plain=plain, glimpse=_glimpse_of(dataset))


def _glimpse_of(dataset: Any) -> Glimpse:
    """Only for data whose items can be looked at without running code of the user's."""
    count = len(dataset)
    places = [count * sample // _SAMPLES for sample in range(_SAMPLES)] if count else []
    if isinstance(dataset, np.ndarray) and dataset.dtype.kind in "iu":
        return Glimpse(content=_hash([np.ravel(dataset[place])[:_LONGEST].tolist() for place in places]))
    if not isinstance(dataset, datasets.Dataset):
        return Glimpse()
    stored = places if dataset._indices is None else [dataset._indices.column(0)[place].as_py() for place in places]
    table = dataset.data.select([each.name for each in dataset.data.schema if _is_plain(each.type)])
    rows = [row for place in stored for row in table.slice(place, 1).to_pylist()]
    # A string with a slash may be a path, which changes when the data moves.
    values = [_head(value) for row in rows for value in row.values() if not _may_be_a_path(value)]
    if stored == places:
        return Glimpse(content=_hash(values))
    return Glimpse(content=_hash(values), order=_hash(stored))


def _is_plain(kind: pa.DataType) -> bool:
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        return bool(pa.types.is_integer(kind.value_type))
    return bool(pa.types.is_integer(kind) or pa.types.is_string(kind) or pa.types.is_large_string(kind))


def _may_be_a_path(value: object) -> bool:
    return isinstance(value, str) and "/" in value[:_LONGEST]


def _head(value: object) -> object:
    return value[:_LONGEST] if isinstance(value, (str, list)) else value


def _hash(values: object) -> str:
    return f"{key_of(str(values)):016x}"
