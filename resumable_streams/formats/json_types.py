"""Giving JSON values the types of a schema, each by itself and never by its neighbours."""

import json
from datetime import datetime, timezone
from typing import Annotated, Any

import msgspec
import pyarrow as pa
from pyarrow import types

from .base import Cast, Row


def _is_list(kind: pa.DataType) -> bool:
    return bool(types.is_list(kind) or types.is_large_list(kind))


def _is_text(kind: pa.DataType) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


def _bounds(kind: pa.DataType) -> tuple[int, int]:
    half = 1 << kind.bit_width - 1
    return (-half, half - 1) if types.is_signed_integer(kind) else (0, 2 * half - 1)


def exact_type(kind: pa.DataType) -> Any:
    """The type under which msgspec decodes straight to the final value; None where Arrow must finish the job."""
    if types.is_struct(kind):
        members = [exact_type(field.type) for field in kind]
        return None if None in members else struct_of(list(kind.names), members) | None
    if _is_list(kind):
        item = exact_type(kind.value_type)
        return item and list[item] | None  # type: ignore[valid-type]
    if types.is_integer(kind):
        low, high = _bounds(kind)
        return Annotated[int, msgspec.Meta(ge=low, le=min(high, 2**63 - 1))] | None
    if _is_text(kind):
        return str | None
    if types.is_float64(kind):
        return float | None
    if types.is_boolean(kind):
        return bool | None
    return type(None) if types.is_null(kind) else None


def struct_of(names: list[str], members: list[Any]) -> Any:
    """A struct fills in missing keys, puts them in order and refuses unknown ones, all in C."""
    fields = [(f"f{i}", member, None) for i, member in enumerate(members)]
    rename = {f"f{i}": name for i, name in enumerate(names)}
    return msgspec.defstruct("Row", fields, rename=rename, forbid_unknown_fields=True, gc=False)


def conform(value: Any, kind: pa.DataType, path: str) -> Any:
    """`value` in the shape of `kind`. Raises ValueError where it has no such shape."""
    if value is None or types.is_null(kind):  # a column that was null throughout the head takes any value
        return value
    if isinstance(kind, pa.JsonType):
        import datasets

        return datasets.Json().encode_example(value)
    if types.is_struct(kind) and isinstance(value, dict):
        if unknown := value.keys() - set(kind.names):
            raise ValueError(f"the key {path + min(unknown)!r} is not in the features; name every key in features=")
        return {field.name: conform(value.get(field.name), field.type, f"{path}{field.name}.") for field in kind}
    if (_is_list(kind) or types.is_fixed_size_list(kind)) and isinstance(value, list):
        return [conform(item, kind.value_type, path) for item in value]
    try:
        return _conform_leaf(value, kind)
    except (ValueError, TypeError, OverflowError, pa.ArrowException):
        shown = json.dumps(value)[:60]
        raise ValueError(f"{path.rstrip('.')!r} is {shown}, which is no {kind}; choose its type in features=") from None


def _conform_leaf(value: Any, kind: pa.DataType) -> Any:
    if _is_text(kind):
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
        moment = datetime.fromisoformat(value.replace("Z", "+00:00"))
        return moment.astimezone(timezone.utc).replace(tzinfo=None) if moment.tzinfo else moment
    if _is_list(kind) or types.is_struct(kind):
        raise TypeError
    return value


def depth_exceeds(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit + 1):
        level = [item for item in level if isinstance(item, (dict, list))]
        if not level:
            return False
        level = [inner for item in level for inner in (item.values() if isinstance(item, dict) else item)]
    return True


class RowTypes:
    """Decodes lines into rows of `schema`. `special` columns are those of a feature with a storage of its own."""

    def __init__(self, schema: pa.Schema, special: frozenset[str], cast: Cast) -> None:
        self._schema, self._special, self._cast = schema, special, cast
        exact = [None if field.name in special else exact_type(field.type) for field in schema]
        self.inexact = [field for field, member in zip(schema, exact) if member is None]
        left = [field if member else field.with_type(pa.null()) for field, member in zip(schema, exact)]
        self._exact_part = pa.struct(left)
        self.decoder = msgspec.json.Decoder(struct_of(schema.names, [member or Any for member in exact]))

    def conform(self, record: dict[str, Any]) -> Row:
        """What `decoder` gives, for a record that it refuses."""
        return conform(record, self._exact_part, "")

    def finish(self, rows: list[Row]) -> list[Row]:
        for field in self.inexact:
            name = field.name
            values = [row[name] for row in rows]
            if name not in self._special or "json" in str(field.type):
                values = [conform(value, field.type, f"{name}.") for value in values]
            if not isinstance(field.type, pa.JsonType):
                try:
                    table = self._cast(pa.table({name: values}), pa.schema([field], self._schema.metadata))
                except (TypeError, OverflowError, ValueError, pa.ArrowException) as error:
                    raise ValueError(f"{name!r} does not fit its feature ({str(error)[:200]})") from None
                values = table[name].to_pylist()
            for row, value in zip(rows, values):
                row[name] = value
        return rows
