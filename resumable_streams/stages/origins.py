"""Carrying `origin_column` past functions that must not see it."""

from collections.abc import Callable
from typing import Any

from torch.utils.data._utils.collate import default_collate_fn_map

from ..errors import ResumableError
from .blocks import Row


class Origins(list[dict[str, Any]]):
    """The origins of a row that was made from several."""


# Their number differs from row to row, which default_collate refuses in a plain list.
default_collate_fn_map[Origins] = lambda batch, **_: list(batch)


def joined(origins: list[Any]) -> Origins:
    return Origins(each for origin in origins for each in (origin if isinstance(origin, list) else [origin]))


def attach(rows: list[Row], column: str, origins: list[Any]) -> list[Row]:
    for row, origin in zip(rows, origins):
        if not isinstance(row, dict):
            raise ResumableError(f"origin_column needs rows that are dicts, and these are {type(row).__name__}.")
        if column in row:
            raise ResumableError(f"The rows already have a column {column!r}. Choose another origin_column.")
        row[column] = origin
    return rows


def carried(transform: Callable[[list[Row]], list[Row]], rows: list[Row], column: str | None) -> list[Row]:
    """`transform(rows)`. When the row count changes, each output gets the origins of all the inputs."""
    if column is None:
        return transform(rows)
    origins = [row.pop(column) for row in rows]
    outputs = transform(rows)
    return attach(outputs, column, origins if len(outputs) == len(rows) else [joined(origins)] * len(outputs))
