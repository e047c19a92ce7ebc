"""Comparing Python values with Arrow types that were inferred, and so may not fit every row.

Asking Arrow about a type takes microseconds, so each function here is built once for a type and then used on values.
"""

import errno
from collections.abc import Callable
from datetime import datetime
from functools import lru_cache

import pyarrow as pa
from pyarrow import types

from ..errors import ResumableError

Shaper = Callable[[object], object]
Check = Callable[[list[object]], bool]

_NETWORK_LIBRARIES = ("aiohttp", "botocore", "httpcore", "httpx", "huggingface_hub", "requests", "urllib3")
_PYTHON_TYPES: dict[type, Callable[[pa.DataType], bool]] = {
    str: lambda kind: is_text(kind),
    int: types.is_integer,
    float: types.is_floating,
    bool: types.is_boolean,
    datetime: types.is_timestamp,
    type(None): types.is_null,
}


class MisfitError(ValueError):
    """One value cannot be what its column needs. The caller knows the file and the place, and reports it."""

    def __init__(self, column: str | None, problem: str) -> None:
        super().__init__(column, problem)
        self.column, self.problem = column, problem


def is_about_the_value(error: BaseException) -> bool:
    """Each decoder has errors of its own, so this names the others. Skipping on those would not repeat on a resume."""
    if isinstance(error, (ImportError, MemoryError, ConnectionError, TimeoutError, ResumableError)):
        return False
    if isinstance(error, OSError) and error.errno not in (None, errno.ENOENT):
        return False
    return not type(error).__module__.startswith(_NETWORK_LIBRARIES)


def is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind))


def is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


def leaves_of(kind: pa.DataType) -> list[pa.DataType]:
    """The types inside all structs and lists."""
    if types.is_struct(kind):
        return [leaf for field in kind for leaf in leaves_of(field.type)]
    return leaves_of(kind.value_type) if is_list(kind) else [kind]


def as_guessed(value: object, kind: pa.DataType) -> object:
    """`value` with None for each struct key that it lacks. Other keys, and values of other types, stay as they are."""
    return shaper(kind)(value)


def _unchanged(value: object) -> object:
    return value


@lru_cache(maxsize=4096)
def shaper(kind: pa.DataType, for_leaf: Callable[[pa.DataType], Shaper | None] | None = None) -> Shaper:
    """`as_guessed` for one type. `for_leaf` may give a conversion for the values of a type that holds no others."""
    if types.is_struct(kind):
        members = {field.name: shaper(field.type, for_leaf) for field in kind}

        def shape_struct(value: object) -> object:
            if not isinstance(value, dict):
                return value
            shaped = {name: shape(value.get(name)) for name, shape in members.items()}
            return shaped | {name: item for name, item in value.items() if name not in members}

        return shape_struct
    if is_list(kind):
        shape_item = shaper(kind.value_type, for_leaf)
        if shape_item is _unchanged:
            return _unchanged
        return lambda value: list(map(shape_item, value)) if isinstance(value, list) else value
    return (for_leaf and for_leaf(kind)) or _unchanged


@lru_cache(maxsize=4096)
def _checker(kind: pa.DataType, for_leaves: Callable[[type], Check]) -> Check:
    """Checks a list of values: all have the structs and lists of `kind` and no other keys, and their leaves pass."""
    if types.is_struct(kind):
        members = {field.name: _checker(field.type, for_leaves) for field in kind}

        def check_struct(value: object) -> bool:
            return isinstance(value, dict) and all(name in members and members[name]([value[name]]) for name in value)

        return lambda values: all(value is None or check_struct(value) for value in values)
    if is_list(kind):
        check = _checker(kind.value_type, for_leaves)
        return lambda values: all(value is None or (isinstance(value, list) and check(value)) for value in values)
    python_type = next((python_type for python_type, test in _PYTHON_TYPES.items() if test(kind)), None)
    return for_leaves(python_type) if python_type else lambda values: True


def holds(kind: pa.DataType) -> Check:
    """Tells whether Arrow would store values unchanged. It drops unknown keys and cuts 0.5 to 0 without an error."""
    return _checker(kind, _all_of_type)


def survives_cast(kind: pa.DataType) -> Check:
    """Like `holds`, but a value may change its type if it keeps its meaning, as 5 does in "5"."""
    return _checker(kind, _all_keep_meaning)


def _all_of_type(wanted: type) -> Check:
    return lambda values: set(map(type, values)) <= {wanted, type(None)}


def _all_keep_meaning(wanted: type) -> Check:
    def keeps_meaning(value: object) -> bool:
        if wanted is int and isinstance(value, float):
            return value.is_integer()
        if wanted is bool:
            return isinstance(value, int) and value in (0, 1)
        return wanted is not type(None) and not isinstance(value, (dict, list))

    exact = _all_of_type(wanted)
    return lambda values: exact(values) or all(value is None or keeps_meaning(value) for value in values)
