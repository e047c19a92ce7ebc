"""Telling whether a user's code gives the same row again."""

from collections.abc import Collection
from typing import Any

from ..core.block import Row
from ..randomness import key_of


def glance(row: Row) -> int:
    """A hash of the row's plain values. Strings with a slash may be paths, which change when data moves."""
    values = row.values() if isinstance(row, dict) else []
    plain = [v for v in values if type(v) is int or (type(v) is str and "/" not in v[:200])]
    return key_of(*(value[:200] if isinstance(value, str) else value for value in plain)) >> 32


def closer_glance(row: Row) -> int:
    """Like `glance`, but also for rows that are tokens or bare values."""
    values: Collection[Any] = [row]
    if isinstance(row, dict):
        values = row.values()
    elif isinstance(row, tuple):
        values = row
    heads = [value[:64] for value in values if isinstance(value, list) or getattr(value, "ndim", 0) == 1]
    items = [item for head in heads for item in (head if isinstance(head, list) else head.tolist())]
    return glance(dict(enumerate([*values, *items])))
