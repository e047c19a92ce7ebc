"""What the Parquet and Arrow readers share: turning tables into rows, also when files differ in their columns."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import repeat
from typing import ClassVar

import pyarrow as pa

from ..storage.chunks import Damage
from ..storage.file import File
from .arrow_errors import summary_of
from .arrow_values import Convert, Failure, as_stored, each_value, or_else, toward_guess, without_other_keys
from .base import Anchor, Cast, Extent, Reader, Records, Row, rows_of
from .values import MisfitError


@dataclass(frozen=True, kw_only=True, eq=False)
class TableReader(Reader):
    binary: ClassVar[bool] = True

    cast: Cast
    special: frozenset[str] = frozenset()
    """The columns whose features have a cast of their own, as from a path to an image or from a name to a label."""

    def read_file(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        blocks = self.read_tables(file, extent, anchor)
        byte = anchor.get("offset", extent.lo) if anchor else extent.lo
        while True:
            try:
                records = next(blocks, None)
            except Damage as damage:
                where = f"; reading stopped at {self.place(self.offset_at(anchor))}" if anchor else ""
                raise file.damaged(byte, f"{damage}{where}") from None
            if records is None:
                return
            yield records
            anchor, byte = records.anchor, records.consumed

    def read_tables(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        """Like `read_file`, but it may raise `Damage`."""
        raise NotImplementedError

    def offset_at(self, anchor: Anchor) -> int:
        """The offset of the first row after `anchor`."""
        raise NotImplementedError

    def columns_to_read(self, names: Sequence[str]) -> list[str]:
        """Those of a file's columns that reach the rows."""
        names = [name for name in names if name in self.wanted]
        if self.declared and self.schema is not None and self.rules > 1:
            declared = set(self.schema.names)
            names = [name for name in names if name in declared]
        if len(set(names)) < len(names):
            raise Damage(f"two columns have the name {max(names, key=names.count)!r}")
        return names

    def table_records(
        self,
        file: File,
        table: pa.Table,
        offsets: Sequence[int],
        anchor_at: Callable[[int], Anchor],
        after: Anchor | None,
        consumed: int,
    ) -> Iterator[Records]:
        """The rows of `table`. `anchor_at` gives the anchor just before the row with some offset."""
        rows, misfits = self._rows(table) if self.rules > 1 else (self._rows_by_rules_1(table), {})
        if misfits:
            if not self.skip_bad and (first := min(misfits)):
                yield Records(rows[:first], anchor_at(offsets[first]), consumed, lambda: offsets[:first])
            for index, misfit in sorted(misfits.items()):
                self.refuse_row(file, offsets[index], misfit.problem, misfit.column)
            rows = [row for index, row in enumerate(rows) if index not in misfits]
        kept = [offset for index, offset in enumerate(offsets) if index not in misfits] if misfits else offsets
        yield Records(rows, after, consumed, lambda: kept, [offsets[index] for index in sorted(misfits)])

    def _rows(self, table: pa.Table) -> tuple[list[Row], dict[int, MisfitError]]:
        fields = {field.name: field for field in self.schema or () if field.name in self.wanted}
        blank = dict.fromkeys([*fields, *table.column_names])
        rows = list(map(dict.copy, repeat(blank, len(table))))
        misfits: dict[int, MisfitError] = {}
        for name, column in zip(table.column_names, table.columns):
            convert, complaint = self._converter(column.type, fields.get(name))
            values: list[object] = []
            for chunk in column.chunks:
                converted, failed = each_value(convert, chunk)
                for index, value in enumerate(converted if failed else (), len(values)):
                    if isinstance(value, Failure):
                        misfits.setdefault(index, MisfitError(name, f"{complaint} ({value.problem})"))
                values += converted
            for row, value in zip(rows, values):
                row[name] = value
        return rows, misfits

    def _converter(self, stored: pa.DataType, field: pa.Field | None) -> tuple[Convert, str]:
        """How to convert a column, and what to say of a value that fails."""
        unreadable = f"the {stored} value cannot be read"
        if field is None or stored == field.type:
            return as_stored, unreadable
        if self.declared:
            return partial(self._as_declared, field), f"the {stored} value does not fit the feature's {field.type}"
        if field.name in self.special and not (pa.types.is_struct(stored) and pa.types.is_struct(field.type)):
            return partial(self._as_special_guess, field), unreadable
        return partial(toward_guess, guess=field.type), unreadable

    def _as_declared(self, field: pa.Field, array: pa.Array) -> list[object]:
        return self._as_feature(field, array.cast(without_other_keys(array.type, field.type)))

    def _as_special_guess(self, field: pa.Field, array: pa.Array) -> list[object]:
        stored = toward_guess(array, field.type)
        if array.type != without_other_keys(array.type, field.type):
            return stored  # the feature's cast would drop keys
        return or_else(each_value(partial(self._as_feature, field), array)[0], stored)

    def _as_feature(self, field: pa.Field, array: pa.Array) -> list[object]:
        assert self.schema is not None
        schema = pa.schema([field], self.schema.metadata)  # the metadata holds the features
        array = pa.concat_arrays([array])  # a copy, because `datasets` also casts the list items outside a slice
        return as_stored(self.cast(pa.table({field.name: array}), schema).column(0))

    def _rows_by_rules_1(self, table: pa.Table) -> list[Row]:
        """Under rules 1, a table that does not fit the features as a whole ends its file."""
        try:
            return rows_of(table if self.schema is None else self.cast(table, self.schema))
        except (pa.ArrowException, ValueError, TypeError, OverflowError) as error:
            if isinstance(error, MemoryError):
                raise
            known = {field.name: field.type for field in self.schema or table.schema}
            odd = [field.name for field in table.schema if field.type != known.get(field.name)]
            where = f"in the columns {odd}, " if odd else ""
            raise Damage(f"{where}the data is corrupt or does not fit the features ({summary_of(error)})") from None
