"""Converting a JSON value to the type of its column. The result never depends on the rows around it."""

import json
import re
from collections.abc import Mapping
from datetime import datetime, timezone
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from pyarrow import types

from ..values import Shaper, is_list, is_text, leaves_of, shaper

JsonObject = dict[str, object]
TypeExpression = Any
"""A type that is built at run time for msgspec, such as `list[int] | None`."""

_WHOLE_SECONDS = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d(:\d\d){0,2}(Z|[+-]\d\d(:?\d\d)?)?)?")  # what Arrow infers
_INFERRED = (pa.null(), pa.bool_(), pa.int64(), pa.float64(), pa.string(), pa.large_string(), pa.timestamp("s"))


def _bounds(kind: pa.DataType) -> tuple[int, int]:
    half = 1 << kind.bit_width - 1
    return (-half, half - 1) if types.is_signed_integer(kind) else (0, 2 * half - 1)


def exact_type(kind: pa.DataType, other_keys: bool) -> TypeExpression | None:
    """The type under which msgspec decodes straight to the final value; None where more work is needed.

    With `other_keys`, a key that a struct does not name is passed over. Without, msgspec refuses the record.
    """
    if types.is_struct(kind):
        members = {field.name: exact_type(field.type, other_keys) for field in kind}
        return None if None in members.values() else struct_of(members, other_keys) | None
    if is_list(kind):
        item = exact_type(kind.value_type, other_keys)
        return item and list[item] | None  # type: ignore[valid-type]
    if types.is_integer(kind):
        low, high = _bounds(kind)
        return Annotated[int, msgspec.Meta(ge=low, le=min(high, 2**63 - 1))] | None
    if is_text(kind):
        return str | None
    if types.is_float64(kind):
        return float | None
    if types.is_boolean(kind):
        return bool | None
    return type(None) if types.is_null(kind) else None


def struct_of(
    members: Mapping[str, TypeExpression], other_keys: bool, optional: Mapping[str, TypeExpression] | None = None
) -> type[msgspec.Struct]:
    """A msgspec Struct type. In C, it orders the keys and gives None for missing ones that are not `optional`."""
    every = {**members, **(optional or {})}
    fields = [(f"f{i}", every[name], None if name in members else msgspec.UNSET) for i, name in enumerate(every)]
    rename = {f"f{i}": name for i, name in enumerate(every)}
    return msgspec.defstruct("Row", fields, rename=rename, forbid_unknown_fields=not other_keys, gc=False)


def could_be_inferred(kind: pa.DataType) -> bool:
    """Whether Arrow can infer this type from JSON. Others, such as float32, come from a dataset card or features=."""
    return all(leaf in _INFERRED or isinstance(leaf, pa.JsonType) for leaf in leaves_of(kind))


def guesser(kind: pa.DataType) -> Shaper:
    """A function that converts a value to the inferred type if that keeps its meaning, as from 1 to 1.0."""
    return shaper(kind, _guess_leaf)


def _guess_leaf(kind: pa.DataType) -> Shaper | None:
    if isinstance(kind, pa.JsonType):
        return _as_json_text
    if types.is_timestamp(kind):
        return _as_datetime
    if types.is_floating(kind):
        return lambda value: float(value) if type(value) is int and value.bit_length() < 1024 else value
    if types.is_integer(kind):
        return lambda value: int(value) if type(value) is float and value.is_integer() and abs(value) < 2**53 else value
    return None


def _as_json_text(value: object) -> str | None:
    # The encoder of `datasets` keeps 10 digits of a float, and takes the string "1" for a number.
    return None if value is None else json.dumps(value, separators=(",", ":"))


def _as_datetime(value: object) -> object:
    try:
        return _parse_time(value) if isinstance(value, str) and _WHOLE_SECONDS.fullmatch(value) else value
    except (ValueError, OverflowError):
        return value


def _parse_time(text: str) -> datetime:
    moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    return moment.astimezone(timezone.utc).replace(tzinfo=None) if moment.tzinfo else moment


def conform(value: object, kind: pa.DataType, path: str, other_keys: bool) -> object:
    """`value` as the declared type `kind`. Raises ValueError where it cannot be that."""
    if value is None or types.is_null(kind):  # a null column takes any value
        return value
    if isinstance(kind, pa.JsonType):
        import datasets

        return datasets.Json().encode_example(value)
    if types.is_struct(kind) and isinstance(value, dict):
        if not other_keys and (unknown := value.keys() - set(kind.names)):
            raise ValueError(f"the key {f'{path}.{min(unknown)}'!r} is not in the features")
        return {each.name: conform(value.get(each.name), each.type, f"{path}.{each.name}", other_keys) for each in kind}
    if (is_list(kind) or types.is_fixed_size_list(kind)) and isinstance(value, list):
        return [conform(item, kind.value_type, path, other_keys) for item in value]
    try:
        return _conform_leaf(value, kind)
    except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError):
        shown = json.dumps(value)[:60]
        raise ValueError(f"{path!r} is {shown}, which is no {kind}; choose its type in features=") from None


def _conform_leaf(value: Any, kind: pa.DataType) -> object:
    if is_text(kind):
        return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
    if types.is_floating(kind):
        return float(value)
    if types.is_integer(kind):
        low, high = _bounds(kind)
        if isinstance(value, (int, float)) and low <= value <= high and value == int(value):
            return int(value)
        return pa.scalar(value).cast(kind).as_py()
    if types.is_boolean(kind):
        return value if isinstance(value, bool) else pa.scalar(value).cast(kind).as_py()
    if types.is_timestamp(kind) and isinstance(value, str):
        return _parse_time(value)
    if is_list(kind) or types.is_struct(kind):
        raise TypeError
    return value


def depth_exceeds(value: object, limit: int) -> bool:
    level: list[Any] = [value]
    for _ in range(limit + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True
