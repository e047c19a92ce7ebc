"""Turning JSON records into rows: the wanted columns, in the order and the types of the features."""

from typing import Any

import msgspec
import pyarrow as pa

from ..base import Cast, Reader, Row
from ..values import MisfitError, Shaper
from .types import JsonObject, TypeExpression, conform, could_be_inferred, depth_exceeds, exact_type, guesser, struct_of

_any_record = msgspec.json.Decoder(dict[str, Any])


class RowDecoder:
    """A column's type is either enforced or a guess. A value that does not fit a guess stays as the file has it.

    A type is enforced if it comes from `features=`, or if its column is `special`: its feature has an encoding of its
    own, as ClassLabel does. Under rules 1 all types are enforced, and a key that they do not name is refused.
    """

    def __init__(self, reader: Reader, special: frozenset[str], cast: Cast) -> None:
        self._schema = pa.schema([]) if reader.schema is None else reader.schema
        self._wanted, self._special, self._cast = reader.wanted, special, cast
        self._nesting = reader.store.limits.nesting
        self._refuses_other_keys = reader.rules == 1 and reader.schema is not None
        self._keeps_other_keys = not (reader.declared or self._refuses_other_keys)
        self._guesses: dict[str, Shaper] = {}
        self._exact: dict[str, TypeExpression | None] = {}
        """Each wanted column, with the type under which msgspec gives its final value, or None."""
        for field in self._schema:
            if field.name not in self._wanted:
                continue
            is_special = field.name in special and "json" not in str(field.type)
            if self._keeps_other_keys and not is_special and could_be_inferred(field.type):
                self._guesses[field.name] = guesser(field.type)
            drops_keys = field.name not in self._guesses and not self._refuses_other_keys
            self._exact[field.name] = None if field.name in special else exact_type(field.type, drops_keys)
        self._inexact = [name for name, member in self._exact.items() if member is None]
        self._late = sorted(self._wanted.only - self._exact.keys()) if self._wanted.only is not None else []
        self._typed = msgspec.json.Decoder(self._struct())

    def _struct(self) -> type[msgspec.Struct]:
        members = {name: member or Any for name, member in self._exact.items()}
        if not self._keeps_other_keys:
            return struct_of(members, other_keys=not self._refuses_other_keys)
        optional = dict.fromkeys(self._late, Any) | dict.fromkeys(sorted(self._wanted.excluded), msgspec.Raw)
        return struct_of(members, self._wanted.only is not None, optional)

    def decode(self, data: bytes) -> list[Row] | None:
        """The rows of well-formed records, quickly. None if one of them needs `from_record`, or is bad."""
        try:
            try:
                return self._decode_typed(data)
            except msgspec.ValidationError:
                if not self._keeps_other_keys:
                    raise
                records = [self.wanted_part(record) for record in _any_record.decode_lines(data)]
                return None if depth_exceeds(records, self._nesting + 1) else list(map(self.from_record, records))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None

    def _decode_typed(self, data: bytes) -> list[Row] | None:
        # msgspec does not decode an excluded column, which is Raw. It becomes None, for a later stage to drop.
        rows: list[Row] = msgspec.to_builtins(self._typed.decode_lines(data), enc_hook=lambda raw: None)
        untyped = self._inexact + self._late if self._keeps_other_keys else self._inexact
        if untyped and depth_exceeds([row.get(name) for row in rows for name in untyped], self._nesting):
            return None
        for name in self._inexact:
            for row, value in zip(rows, self._finished(name, [row[name] for row in rows])):
                row[name] = value
        return rows

    def wanted_part(self, record: JsonObject) -> JsonObject:
        """`record` without the keys that will be in no row, and so need no check."""
        if self._keeps_other_keys or self._refuses_other_keys:
            return {name: value for name, value in record.items() if name in self._wanted}
        return {name: value for name, value in record.items() if name in self._exact}

    def from_record(self, record: JsonObject) -> Row:
        """The row for the wanted part of any record. Raises MisfitError."""
        row = {name: self._finished(name, [record.get(name)])[0] for name in self._exact}
        others = {name: value for name, value in record.items() if name not in row}
        if others and self._refuses_other_keys:
            raise MisfitError(min(others), f"the key {min(others)!r} is not in the features")
        return row | others if self._keeps_other_keys else row

    def _finished(self, name: str, values: list[object]) -> list[object]:
        if guess := self._guesses.get(name):
            return list(map(guess, values))
        field = self._schema.field(name)
        try:
            if name not in self._special or "json" in str(field.type):
                values = [conform(value, field.type, name, not self._refuses_other_keys) for value in values]
        except ValueError as error:
            raise MisfitError(name, str(error)) from None
        if self._exact[name] is not None or isinstance(field.type, pa.JsonType):
            return values
        try:
            return list(self._cast(pa.table({name: values}), pa.schema([field], self._schema.metadata))[0].to_pylist())
        except (TypeError, OverflowError, ValueError, pa.ArrowNotImplementedError) as error:
            raise MisfitError(name, f"the value does not fit its feature ({str(error)[:200]})") from None
