"""Maps and filters whose functions get their rows in a format."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from ..errors import ResumableError
from ..formats.base import Row
from ..stages.filter import Filter
from ..stages.map import Map, batch_of
from . import private
from .formatting import tensorized
from .tables import TableRow, table_of


@dataclass(frozen=True)
class TensorBatch:
    format_type: str

    def __call__(self, rows: list[Row]) -> Any:
        return tensorized(private.get_formatter(self.format_type), batch_of(rows))


@dataclass(frozen=True, kw_only=True, eq=False)
class TableMap(Map):
    """A map or filter under an Arrow, pandas or Polars format. Its function's table replaces the input."""

    format_type: str
    schema: pa.Schema | None

    def _mapped(self, rows: list[Row], first_row: int) -> list[Row]:
        return [row for result in self._results(rows, first_row) for row in self._rows(result)]

    def _results(self, rows: list[Row], first_row: int) -> list[Any]:
        table, formatter = table_of(rows, self.schema), private.get_formatter(self.format_type)
        tables = [table] if self.config.batched else [table.slice(index, 1) for index in range(len(table))]
        return self.call(
            tables if self.input_columns else list(map(formatter.format_batch, tables)), first_row, len(rows)
        )

    def _rows(self, result: Any) -> list[Row]:
        table = private._table_output_to_arrow(result)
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
