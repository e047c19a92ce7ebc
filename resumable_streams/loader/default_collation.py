"""torch's default collation, with errors that name the column."""

from collections.abc import Iterator, Mapping, Sequence
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
import numpy.typing as npt
import torch
from torch.utils.data import default_collate

from ..errors import ResumableError

_USUAL_TYPES = (np.dtype(np.int64), np.dtype(np.float32))
_REMEDY = (
    "Keep only the columns that you train on with select_columns, give all rows the same columns and types with "
    "features=, or pass a collate_fn."
)


class CollationError(ResumableError):
    """The rows are to blame, and not the machine or a function."""


def equal_arrays(rows: Sequence[Any]) -> dict[str, list[npt.NDArray[Any]]] | None:
    """By column, if the rows are dicts with the same keys, and each column has arrays of one shape and type."""
    first = rows[0]
    if type(first) is not dict or set(map(type, first.values())) != {np.ndarray}:
        return None
    if set(map(type, rows)) != {dict} or len(set(map(tuple, rows))) > 1:
        return None
    columns = {name: list(map(itemgetter(name), rows)) for name in first}
    for arrays in columns.values():
        if set(map(type, arrays)) != {np.ndarray} or len(set(map(attrgetter("shape", "dtype"), arrays))) > 1:
            return None
    return columns


def collate_by_default(rows: Sequence[object]) -> object:
    if (columns := equal_arrays(rows)) and all(arrays[0].dtype in _USUAL_TYPES for arrays in columns.values()):
        return {name: torch.from_numpy(np.array(arrays)) for name, arrays in columns.items()}  # a third of the time
    try:
        batch = default_collate(list(rows))
    except Exception as error:
        raise CollationError(f"These rows cannot be made into a batch: {_problem(rows, error)}. {_REMEDY}") from error
    for column in _dropped_columns(rows):
        raise CollationError(f"These rows cannot be made into a batch: only some have column {column!r}. {_REMEDY}")
    return batch


def _name(parent: str, key: object) -> str:
    return f"{parent}.{key}" if parent else str(key)


def _mappings(values: Sequence[object]) -> list[Mapping[object, object]]:
    """`values` if all are mappings, or else nothing."""
    mappings = [value for value in values if isinstance(value, Mapping)]
    return mappings if len(mappings) == len(values) else []


def _dropped_columns(values: Sequence[object], column: str = "") -> Iterator[str]:
    """torch takes the keys of the first row, at every depth, and ignores all others."""
    first = values[0]
    if isinstance(first, (list, tuple)) and first and isinstance(first[0], Mapping):
        for items in zip(*(value for value in values if isinstance(value, (list, tuple)))):
            yield from _dropped_columns(items, column)
    elif rows := _mappings(values):
        yield from sorted(_name(column, key) for key in set().union(*rows).difference(rows[0]))
        for key, value in rows[0].items():
            if isinstance(value, (Mapping, list, tuple)):
                yield from _dropped_columns([row[key] for row in rows], _name(column, key))


def _problem(values: Sequence[object], error: Exception, column: str = "") -> str:
    """Find the innermost column that fails by itself, and say what is wrong with it."""
    rows = _mappings(values)
    for key in rows[0] if rows else ():
        if lacking := sum(key not in row for row in rows):
            return f"column {_name(column, key)!r} is missing from {lacking} of the {len(rows)} rows"
        cells = [row[key] for row in rows]
        try:
            default_collate(cells)
        except Exception as inner:
            return _problem(cells, inner, _name(column, key))
    subject = f"column {column!r}" if column else "the batch"
    if nones := sum(value is None for value in values):
        return f"{subject} is None in {nones} of the {len(values)} rows"
    if len(types := sorted({type(value).__name__ for value in values})) > 1:
        return f"{subject} mixes the types {' and '.join(types)}"
    return f"{subject} fails with {type(error).__name__}: {str(error).rstrip('.')}"
