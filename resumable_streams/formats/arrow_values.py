"""Turning Arrow columns into Python values of the features' types.

A value converts the same way whichever values share its table, so a resume gives the same rows.
"""

from collections.abc import Callable
from functools import partial
from itertools import islice
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from .arrow_errors import summary_of
from .values import is_list

Convert = Callable[[pa.Array], list[object]]


class Failure(NamedTuple):
    """Stands in the place of a value that could not be converted."""

    problem: str


def each_value(convert: Convert, array: pa.Array) -> tuple[list[object], bool]:
    """`convert(array)` with a `Failure` for each value that it refuses, and whether there may be one."""
    try:
        return convert(array), False
    except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
        if isinstance(error, MemoryError):
            raise
        problem = summary_of(error)
    if len(array) <= 1:
        return [Failure(problem) if valid else None for valid in array.is_valid().to_pylist()], True
    halves = array[: len(array) // 2], array[len(array) // 2 :]
    return [value for half in halves for value in each_value(convert, half)[0]], True


def as_stored(array: pa.Array) -> list[object]:
    values: list[object] = array.to_pylist()
    return values


def toward_guess(array: pa.Array, guess: pa.DataType) -> list[object]:
    """The values in the guessed type where that loses nothing, and otherwise as they are stored."""
    kind = array.type
    if kind == guess or types.is_null(kind):
        return as_stored(array)
    if types.is_dictionary(kind):
        return toward_guess(array.dictionary_decode(), guess)
    if types.is_struct(kind) and types.is_struct(guess):
        return _structs_toward(array, guess)
    if _has_items(kind) and _has_items(guess):
        items = iter(toward_guess(array.flatten(), guess.value_type))
        return [None if size is None else list(islice(items, size)) for size in pc.list_value_length(array).to_pylist()]
    stored = as_stored(array)
    if types.is_nested(kind) or types.is_nested(guess) or types.is_null(guess):
        return stored
    return or_else(each_value(partial(_cast_without_loss, guess), array)[0], stored)


def or_else(values: list[object], stand_ins: list[object]) -> list[object]:
    return [stand_in if isinstance(value, Failure) else value for value, stand_in in zip(values, stand_ins)]


def _structs_toward(array: pa.StructArray, guess: pa.StructType) -> list[object]:
    guesses = {field.name: field.type for field in guess}
    members = {
        field.name: toward_guess(values, guesses.get(field.name, field.type))
        for field, values in zip(array.type, array.flatten())
    }
    blank = dict.fromkeys(guesses)
    return [
        blank | {name: values[index] for name, values in members.items()} if valid else None
        for index, valid in enumerate(array.is_valid().to_pylist())
    ]


def _cast_without_loss(kind: pa.DataType, array: pa.Array) -> list[object]:
    """Nothing is lost when the cast can be undone: 7 can be "7", but "007" cannot be 7."""
    cast = array.cast(kind)
    undone = as_stored(cast.cast(array.type))
    return [
        value if before == after else Failure("the cast changes it")
        for value, before, after in zip(as_stored(cast), as_stored(array), undone)
    ]


def _has_items(kind: pa.DataType) -> bool:
    return is_list(kind) or bool(types.is_fixed_size_list(kind))


def _with_items(kind: pa.DataType, item: pa.DataType) -> pa.DataType:
    field = kind.value_field.with_type(item)
    if types.is_fixed_size_list(kind):
        return pa.list_(field, kind.list_size)
    return pa.large_list(field) if types.is_large_list(kind) else pa.list_(field)


def without_other_keys(kind: pa.DataType, declared: pa.DataType) -> pa.DataType:
    """`kind` without the struct keys that `declared` lacks, at any depth."""
    if types.is_struct(kind) and types.is_struct(declared):
        keys = {field.name: field.type for field in declared}
        kept = [field for field in kind if field.name in keys]
        return pa.struct([field.with_type(without_other_keys(field.type, keys[field.name])) for field in kept])
    if _has_items(kind) and _has_items(declared):
        return _with_items(kind, without_other_keys(kind.value_type, declared.value_type))
    return kind


def with_bytes_for_text(kind: pa.DataType) -> pa.DataType:
    """`kind` with binary in the place of each string type. Arrow then validates all but the UTF-8."""
    if types.is_struct(kind):
        return pa.struct([field.with_type(with_bytes_for_text(field.type)) for field in kind])
    if _has_items(kind):
        return _with_items(kind, with_bytes_for_text(kind.value_type))
    if types.is_dictionary(kind):
        return pa.dictionary(kind.index_type, with_bytes_for_text(kind.value_type), kind.ordered)
    if types.is_string(kind):
        return pa.binary()
    return pa.large_binary() if types.is_large_string(kind) else kind
