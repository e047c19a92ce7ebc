"""Putting rows back into Arrow, where the casts and formats of `datasets` work."""

from typing import Any

import pyarrow as pa

from ..formats.base import Row
from ..formats.values import MisfitError, holds
from ..stages.map import batch_of
from . import private

_REFUSED_BY_ARROW = (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError)


class TableRow(dict[str, Any]):
    """A row from a map over tables. It remembers their Arrow types, which Python values do not show."""

    schema: pa.Schema


def table_of(rows: list[Row], schema: pa.Schema | None) -> pa.Table:
    """Each column has its type in `schema` if that holds its values, and else the type that Arrow infers."""
    schema = getattr(rows[0], "schema", schema)
    if any(getattr(row, "schema", schema) is not schema for row in rows):
        schema = None
    kinds = {} if schema is None else dict(zip(schema.names, schema.types))
    table = pa.table({name: array_of(name, values, kinds.get(name)) for name, values in batch_of(rows).items()})
    if schema is not None and table.schema.names == schema.names and table.schema.types == schema.types:
        return pa.Table.from_arrays(table.columns, schema=schema)
    return table


def tables_of(rows: list[Row], schema: pa.Schema | None) -> list[pa.Table]:
    """One table if that gives each row the types that it would have alone, and else a table for each row.

    Arrow infers one type for a whole column, so a row's value would depend on where its block begins.
    """
    kinds = {} if schema is None else dict(zip(schema.names, schema.types))

    def is_settled(name: str, values: list[object]) -> bool:
        if name in kinds and holds(kinds[name])(values):
            return True
        found = set(map(type, values))
        return len(found) == 1 and found <= {str, bytes, int, float, bool, type(None)}

    same_columns = all(row.keys() == rows[0].keys() for row in rows)
    if same_columns and all(is_settled(name, values) for name, values in batch_of(rows).items()):
        return [table_of(rows, schema)]
    return [table_of([row], schema) for row in rows]


def array_of(column: str, values: list[object], kind: pa.DataType | None) -> pa.Array:
    if kind is not None and holds(kind)(values):
        try:
            return pa.array(values, kind)
        except _REFUSED_BY_ARROW:
            pass  # a number beyond the type's range may still fit another
    try:
        return pa.array(private.cast_to_python_objects(values, only_1d_for_numpy=True))
    except _REFUSED_BY_ARROW as error:
        raise MisfitError(column, f"no Arrow column can hold the value ({str(error)[:200]})") from error


def refuse_other_types(schema: pa.Schema, rows: list[Row]) -> list[Row]:
    """`rows`, if each value can share a table's column with values of its type in `schema`."""
    for field in schema:
        values = [row.get(field.name) for row in rows]
        if not holds(field.type)(values):
            found = array_of(field.name, values, None).type
            try:
                pa.unify_schemas(
                    [pa.schema([field]), pa.schema([field.with_type(found)])], promote_options="permissive"
                )
            except _REFUSED_BY_ARROW:
                problem = (
                    f"the value is {found}, and a batched map under a table format needs the column's {field.type}"
                )
                raise MisfitError(field.name, problem) from None
    return rows
