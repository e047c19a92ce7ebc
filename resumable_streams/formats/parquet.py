"""Parquet. A row's offset is its number in the file."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ..storage.background import Task
from ..storage.chunks import CHUNK
from ..storage.file import File, Pace
from ..storage.settings import Shard
from .base import Anchor, Cast, Piece, Reader, Records, rows_of
from .parquet_groups import Groups, Wanted
from .parquet_pages import as_file
from .random_access import identify

_ROW = "\0row"


@dataclass(frozen=True, kw_only=True, eq=False)
class Parquet(Reader):
    name: ClassVar[str] = "parquet"

    cast: Cast
    columns: list[str] | None = None
    filter: Any = None
    """A `pyarrow.compute.Expression`."""
    groups_digest: str | None = None
    """Set after `reshard()`, when each shard's recipe lists its row groups."""

    def splits(self, shard: Shard) -> bool:
        return True

    def offsets_in(self, shard: Shard) -> Iterator[Sequence[int]]:
        if self.filter is not None or shard.recipe or not shard.size:
            return super().offsets_in(shard)
        file = File(shard, self.store)
        identify(file, None)
        return iter([range(pq.read_metadata(as_file(_footer(file))).num_rows)])

    def options(self) -> dict[str, Any]:
        options = {"filters": self.filter is not None and str(self.filter), "row_groups": self.groups_digest}
        return {name: value for name, value in options.items() if value}

    def cost(self, shard: Shard) -> str:
        return (
            "seeks to a row group, and in a large one to a page: the footer and a page or two of each column are "
            "fetched and held, per open file. Struct columns, and lists without a page index, start at their group"
        )

    def read_file(self, file: File, piece: Piece, anchor: Anchor | None) -> Iterator[Records]:
        mark, place = identify(file, anchor), file.size
        try:
            footer = _footer(file)
            metadata = pq.read_metadata(as_file(footer))
            wanted = self._wanted(footer, metadata, piece, anchor["row"] if anchor else 0)
            if wanted and not anchor:
                yield Records([], {"mark": mark, "row": wanted[0].rows.start}, piece.lo)
            groups = Groups(file, footer, metadata, self._needed(metadata.schema.to_arrow_schema()))
            place = piece.lo
            for start, table, pages in _decoded_ahead(
                groups.tables(wanted, (anchor or {}).get("pages", {})), file.pace
            ):
                stop = start + len(table)
                table, offsets = self._select(table, start)
                after = {"mark": mark, "row": stop, **({"pages": pages} if pages else {})}
                place = file.size * stop // metadata.num_rows
                yield Records(rows_of(table), after if stop < wanted[-1].rows.stop else None, place, offsets.tolist)
        except (pa.ArrowException, OSError, ValueError, TypeError, LookupError) as error:
            problem = f"the Parquet data near here is corrupt or does not fit the features ({str(error)[:300]})"
            raise file.damaged(place, problem) from None

    def _wanted(self, footer: bytes, metadata: pq.FileMetaData, piece: Piece, row: int) -> list[Wanted]:
        sizes = [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]
        possible = set(range(len(sizes)) if self.filter is None else _groups_that_may_match(footer, self.filter))
        possible &= set(piece.shard.recipe or possible)
        wanted, start, total = [], 0, sum(sizes)
        for group, size in enumerate(sizes):
            rows = piece.rows_of(start, start + size, total)
            rows = range(max(row, rows.start), rows.stop)
            if rows and group in possible:
                wanted.append(Wanted(group, start, rows))
            start += size
        return wanted

    def _needed(self, schema: pa.Schema) -> list[str]:
        if self.columns is None:
            return list(schema.names)
        if missing := [name for name in self.columns if name not in schema.names]:
            raise ValueError(f"it has no column {missing[0]!r}")
        extra = [name for name in schema.names if name not in self.columns and self._filter_reads(schema, name)]
        return self.columns + extra

    def _filter_reads(self, schema: pa.Schema, name: str) -> bool:
        try:
            return self.filter is not None and schema.empty_table().drop_columns(name).filter(self.filter) is None
        except pa.ArrowInvalid:
            return True

    def _select(self, table: pa.Table, start: int) -> tuple[pa.Table, Any]:
        offsets = np.arange(start, start + len(table))
        if self.filter is not None:
            table = table.append_column(_ROW, pa.array(offsets)).filter(self.filter)
            offsets = table[_ROW].to_numpy()
            table = table.drop_columns(_ROW)
        table = table if self.columns is None else table.select(self.columns)
        return table if self.schema is None else self.cast(table, self.schema), offsets


def _footer(file: File) -> bytes:
    tail = file.read(max(0, file.size - 8), file.size)
    start = file.size - 8 - int.from_bytes(tail[:4], "little")
    if tail[4:] != b"PAR1" or start < 4:
        raise file.damaged(file.size, "the file does not end in a Parquet footer; it may be cut off")
    held = max(start, file.size - CHUNK)
    return file.read(start, held) + file.read(held, file.size - 8)


def _groups_that_may_match(footer: bytes, condition: Any) -> list[int]:
    import pyarrow.dataset

    fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(as_file(footer))
    return [group.id for group in fragment.subset(filter=condition).row_groups]


def _decoded_ahead(tables: Iterator[Any], pace: Pace) -> Iterator[Any]:
    """Decode the next table while rows of this one are handed out. Not among many open files: threads cost memory."""
    step = partial(next, tables, None)
    table = step()
    while table:
        ahead = Task(step, decodes=True).result if pace.flowing and pace.alone else step
        yield table
        table = ahead()
