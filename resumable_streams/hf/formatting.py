"""Casting, decoding and formatting of rows, by the formatters of `datasets` and under its rules."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash
from datasets.features.features import cast_to_python_objects, require_decoding
from datasets.formatting import get_formatter
from datasets.iterable_dataset import _apply_feature_types_on_example, _table_output_to_arrow
from datasets.table import cast_table_to_features

from ..errors import ResumableError
from ..formats.base import Row, rows_of
from ..stages.map import Filter, Map, batch_of


def features_summary(features: Any) -> str | None:
    """The columns and their types, in a bounded length."""
    if not features:
        return None
    text = ", ".join(f"{field.name}: {field.type}" for field in features.arrow_schema)
    return text if len(text) <= 120 else f"{text[:100]}... ({xxhash.xxh32_hexdigest(text.encode())})"


class TableRow(dict[str, Any]):
    """A row from a map over tables. It remembers their Arrow types, which Python values do not show."""

    schema: pa.Schema


def table_of(rows: list[Row], schema: pa.Schema | None) -> pa.Table:
    columns, schema = batch_of(rows), getattr(rows[0], "schema", schema)
    if (
        schema is not None
        and all(getattr(row, "schema", schema) is schema for row in rows)
        and list(columns) == schema.names
    ):
        try:
            return pa.table(columns, schema=schema)
        except (pa.ArrowException, TypeError):
            pass  # values in a column that was null throughout the head
    return pa.table(cast_to_python_objects(columns, only_1d_for_numpy=True))


@dataclass(frozen=True)
class Formatting:
    """One formatting step. The rules of `datasets` differ between rows that it holds in Arrow and in Python."""

    features: Any
    format_type: str | None
    tokens: dict[str, Any]
    in_arrow: bool
    schema: pa.Schema | None
    decode: bool
    as_rows: bool = False
    """Whether this is the last step, which gives each row in the format itself."""

    @cached_property
    def _formatter(self) -> Any:
        features = self.features if self.decode else None
        return get_formatter(self.format_type, features=features, token_per_repo_id=self.tokens)

    @cached_property
    def _casts(self) -> bool:
        return bool(self.features) and (self.schema is None or self.schema != self.features.arrow_schema)

    @cached_property
    def decodes(self) -> bool:
        return bool(self.decode and self.features and require_decoding(self.features))

    @property
    def does_nothing(self) -> bool:
        changes = (self._casts or self.decodes) if self.in_arrow else (self.decode and self.features)
        return not changes and self.format_type is None

    def __call__(self, rows: list[Row]) -> list[Row]:
        if not self.in_arrow:
            if self.decode and self.features:
                rows = [_apply_feature_types_on_example(row, self.features, self.tokens) for row in rows]
            return list(map(self._formatter.recursive_tensorize, rows)) if self.format_type else rows
        if self.format_type is None:
            rows = rows_of(self._table(rows)) if self._casts else rows
            return [self.features.decode_example(row, self.tokens) for row in rows] if self.decodes else rows
        # Row by row, or one null would turn its neighbours' integers into floats.
        table = self._table(rows)
        singles = (table.slice(index, 1) for index in range(len(table)))
        if self.as_rows:
            return list(map(self._formatter.format_row, singles))
        return [{name: values[0] for name, values in self._formatter.format_batch(one).items()} for one in singles]

    def _table(self, rows: list[Row]) -> pa.Table:
        table = table_of(rows, self.schema)
        if self.features and table.schema != self.features.arrow_schema:
            for name in self.features.keys() - set(table.column_names):
                table = table.append_column(name, pa.nulls(len(table)))
            table = cast_table_to_features(table, self.features)
        return table


@dataclass(frozen=True)
class TensorBatch:
    format_type: str

    def __call__(self, rows: list[Row]) -> Any:
        return get_formatter(self.format_type).recursive_tensorize(batch_of(rows))


@dataclass(frozen=True, kw_only=True, eq=False)
class TableMap(Map):
    """A map or filter under an Arrow, pandas or Polars format. Its function's table replaces the input."""

    format_type: str
    schema: pa.Schema | None

    def _mapped(self, rows: list[Row], first_row: int) -> list[Row]:
        return [row for result in self._results(rows, first_row) for row in self._rows(result)]

    def _results(self, rows: list[Row], first_row: int) -> list[Any]:
        table, formatter = table_of(rows, self.schema), get_formatter(self.format_type)
        tables = [table] if self.batched else [table.slice(index, 1) for index in range(len(table))]
        return self.call(
            tables if self.input_columns else list(map(formatter.format_batch, tables)), first_row, len(rows)
        )

    def _rows(self, result: Any) -> list[Row]:
        table = _table_output_to_arrow(result)
        if not isinstance(table, pa.Table):
            raise ResumableError(f"A map under the {self.format_type} format must return a table, not {type(result)}.")
        table = table.drop_columns([name for name in self.remove_columns if name in table.column_names])
        rows, schema = list(map(TableRow, table.to_pylist())), table.schema
        for row in rows:
            row.schema = schema
        return rows

    @property
    def one_to_one(self) -> bool:
        return False


@dataclass(frozen=True, kw_only=True, eq=False)
class TableFilter(Filter, TableMap):
    def mask(self, rows: list[Row], first_row: int) -> Any:
        return [keep for result in self._results(rows, first_row) for keep in np.asarray(result).reshape(-1)]
