"""Casting, decoding and formatting of rows, by the code of `datasets` and under its rules.

That code fails on a value that is unlike its feature, or silently changes it. Where the feature is only a guess, such
a value is set aside: `datasets` gets None in its place, and it is put back afterwards.
"""

import json
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from datasets import Features

from ..core.node import Node
from ..formats.base import Row, rows_of
from ..formats.columns import ALL_COLUMNS, Columns
from ..formats.values import Check, MisfitError, Shaper, holds, is_about_the_value, leaves_of, shaper, survives_cast
from ..stages.convert import Convert
from . import private
from .known_columns import Feature, KnownColumns
from .tables import array_of, tables_of
from .value_errors import misfit_of

_TABLE_FORMATS = ("arrow", "pandas", "polars")


@dataclass(frozen=True)
class _Guess:
    """A column whose feature does not bind."""

    fits: Check | None
    """Whether `datasets` can be given the value. None if it never needs to be."""
    shape: Shaper


@dataclass(frozen=True)
class Formatting:
    """One formatting step. The rules of `datasets` differ between rows that it holds in Arrow and in Python."""

    features: Any
    format_type: str | None
    tokens: dict[str, Any]
    in_arrow: bool
    below: KnownColumns
    wanted: Columns
    decode: bool
    as_rows: bool = False
    """Whether this is the last step, which gives each row in the format itself."""

    @cached_property
    def _kinds(self) -> dict[str, pa.DataType]:
        """The wanted columns of the features."""
        schema = self.features.arrow_schema if self.features else []
        return {field.name: field.type for field in schema if field.name in self.wanted}

    @cached_property
    def _guesses(self) -> dict[str, _Guess]:
        guesses = {name: self._guess(name, self.features[name], kind) for name, kind in self._kinds.items()}
        return {name: guess for name, guess in guesses.items() if guess}

    def _guess(self, name: str, feature: Feature, kind: pa.DataType) -> _Guess | None:
        has_json = any(isinstance(leaf, pa.JsonType) for leaf in leaves_of(kind))
        if private.require_decoding(feature) and not has_json:
            return None  # media must decode
        if not self.below.is_native(name, feature):
            is_guess = self.below.guessed and name not in self.below.of_sources
            return _Guess(survives_cast(kind), shaper(kind)) if is_guess else None
        if not self.below.as_stored:
            return _Guess(survives_cast(kind), shaper(kind))
        if self.format_type in _TABLE_FORMATS:
            return _Guess(holds(kind), shaper(kind))
        # The decoder of `datasets` rounds floats in Json, and torch has no tensor for a time.
        has_times = self.format_type != "numpy" and any(map(pa.types.is_temporal, leaves_of(kind)))
        decodes = has_json and self.decode and not self.below.decoded and private.require_decoding(feature)
        fits = holds(kind) if self.format_type and not (has_json or has_times) else None
        return _Guess(fits, shaper(kind, _json_decoder if decodes else None))

    @cached_property
    def _features(self) -> Any:
        """The features of the columns that `datasets` gets to see."""
        unseen = {name for name, guess in self._guesses.items() if not guess.fits}
        return Features({name: self.features[name] for name in self._kinds if name not in unseen})

    @cached_property
    def _schema(self) -> pa.Schema:
        return self._features.arrow_schema

    @cached_property
    def _formatter(self) -> Any:
        features = self._features if self.decode and self._features else None
        return private.get_formatter(self.format_type, features=features, token_per_repo_id=self.tokens)

    @cached_property
    def _casts(self) -> bool:
        schema = self.below.schema
        return bool(self.features) and (schema is None or schema != self.features.arrow_schema)

    @cached_property
    def decodes(self) -> bool:
        return bool(self.decode and self.features and private.require_decoding(self.features))

    @cached_property
    def decodes_media(self) -> bool:
        return self.decodes and private.require_decoding(self._features)

    @property
    def does_nothing(self) -> bool:
        changes = (self._casts or self.decodes) if self.in_arrow else (self.decode and self.features)
        return not changes and self.format_type is None

    @property
    def columns_after(self) -> KnownColumns:
        below, schema = self.below, None
        if self.in_arrow and not (self.decodes or self.format_type):
            schema = self.features.arrow_schema if self.features else below.schema
        applied = self.features if self.features and below.of_sources and (self.in_arrow or self.decode) else {}
        of_sources = {**below.of_sources, **{name: [feature] for name, feature in applied.items()}}
        as_stored = (below.as_stored or bool(applied)) and not self.format_type
        return KnownColumns(schema, of_sources, as_stored, below.decoded or self.decodes, below.guessed)

    def __call__(self, rows: list[Row]) -> list[Row]:
        if not (self.features and (self.in_arrow or self.decode)):
            return self._without_features(rows)
        given = [self._for_datasets(row) for row in rows]
        done = self._by_datasets(given) if self._features else given
        return list(map(self._put_together, rows, given, done))

    def _without_features(self, rows: list[Row]) -> list[Row]:
        if self.in_arrow and self.format_type:
            try:
                return [row for table in tables_of(rows, self.below.schema) for row in self._formatted(table)]
            except Exception as error:
                if self.format_type in _TABLE_FORMATS or not is_about_the_value(error):
                    raise
            if len(rows) > 1:
                return [self._without_features([row])[0] for row in rows]
        return list(map(self._tensorized, rows))

    def _for_datasets(self, row: Row) -> Row:
        """The row without the values that are set aside."""
        given = {}
        for name in self._features:
            value, guess = row.get(name), self._guesses.get(name)
            if guess and not self.in_arrow:
                value = private.cast_to_python_objects(value)
            if not (guess and guess.fits and not guess.fits([value])):
                given[name] = value
        return given

    def _by_datasets(self, rows: list[Row]) -> list[Row]:
        """A guessed column that fails all the same is set aside too: it is removed from `rows`."""
        try:
            return self._converted(rows)
        except Exception as error:
            if not is_about_the_value(error):
                raise
        if len(rows) > 1:
            return [self._by_datasets([row])[0] for row in rows]
        for name, value in list(rows[0].items()):
            try:
                self._converted([{name: value}])
            except Exception as error:
                if not is_about_the_value(error):
                    raise
                if name not in self._guesses:
                    raise error if isinstance(error, MisfitError) else misfit_of(name, error)  # noqa: B904
                del rows[0][name]
        return self._converted(rows)

    def _converted(self, rows: list[Row]) -> list[Row]:
        if not self.in_arrow:
            typed = [private._apply_feature_types_on_example(row, self._features, self.tokens) for row in rows]
            return list(map(self._tensorized, typed))
        complete = [{name: row.get(name) for name in self._features} for row in rows]
        if self.format_type is None and not self._casts:
            rows = complete
        else:
            table = pa.concat_tables(map(self._cast, tables_of(complete, self._source_schema)))
            if self.format_type:
                return self._formatted(table.replace_schema_metadata(self._schema.metadata))
            rows = rows_of(table)
        return [self._features.decode_example(row, self.tokens) for row in rows] if self.decodes else rows

    def _cast(self, table: pa.Table) -> pa.Table:
        return table if table.schema == self._schema else private.cast_table_to_features(table, self._features)

    @cached_property
    def _source_schema(self) -> pa.Schema:
        """The types that the rows are known to have before the cast."""
        known = {field.name: field for field in self.below.schema or []}
        for field in self._schema:
            if self.below.is_native(field.name, self.features[field.name]):
                known[field.name] = field
        return pa.schema([known[name] for name in self._features if name in known])

    def _formatted(self, table: pa.Table) -> list[Row]:
        # Row by row, or one null would turn its neighbours' integers into floats.
        singles = [table.slice(index, 1) for index in range(len(table))]
        if self.format_type in _TABLE_FORMATS and self.features:
            return singles  # formatted once the values that were set aside are back
        if self.as_rows:
            return list(map(self._formatter.format_row, singles))
        return [{name: values[0] for name, values in self._formatter.format_batch(one).items()} for one in singles]

    def _put_together(self, row: Row, given: Row, done: Row) -> Row:
        aside = {name: guess.shape(row.get(name)) for name, guess in self._guesses.items() if name not in given}
        # `datasets` fails on another column in Arrow. In Python it drops it, which is right if the features bind.
        if self.in_arrow or self.below.guessed or self.below.of_sources:
            aside |= {name: value for name, value in row.items() if name not in self._kinds and name in self.wanted}
        if self.format_type not in _TABLE_FORMATS:
            aside = self._tensorized(aside)
            return {name: aside[name] if name in aside else done[name] for name in self._kinds} | aside
        for name, value in aside.items():
            array = array_of(name, [value], None)
            if name in self._kinds:
                done = done.set_column(done.column_names.index(name), name, array)
            else:
                done = done.append_column(name, array)
        return self._formatter.format_row(done)

    def _tensorized(self, row: Row) -> Row:
        return tensorized(self._formatter, row) if self.format_type else row


def tensor_format(name: str | None) -> str | None:
    """The name under which `datasets` knows this format, such as "torch" for "pt"."""
    format_type: str | None = private.get_format_type_from_alias(name)
    if format_type in _TABLE_FORMATS:
        raise ValueError(f"Call with_format({name!r}) on the dataset before wrapping. Later stages need rows as dicts.")
    private.get_formatter(format_type)  # raises for a name that it does not know
    return format_type


def formatted(parent: Node, format_type: str) -> Node:
    step = Formatting(None, format_type, {}, False, KnownColumns(), ALL_COLUMNS, False)
    return Convert(parents=(parent,), transform=step)


def tensorized(formatter: Any, value: Any) -> Any:
    """`value` in a format, but for the parts that have no tensor, such as a time or a very large integer."""
    try:
        return formatter.recursive_tensorize(value)
    except (TypeError, ValueError, OverflowError, RuntimeError):
        return {name: tensorized(formatter, item) for name, item in value.items()} if isinstance(value, dict) else value


def _json_decoder(kind: pa.DataType) -> Shaper | None:
    return _decode_json if isinstance(kind, pa.JsonType) else None


def _decode_json(text: object) -> object:
    try:
        return json.loads(text) if isinstance(text, str) else text
    except ValueError:
        return text  # from a source of a mix in which this column is no Json
