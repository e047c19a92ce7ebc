"""Parquet. A row's offset is its number in the file."""

from collections import Counter, deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, cast

import pyarrow as pa

from ...errors import BadDataError
from ...storage.background import Task
from ...storage.chunks import CHUNK, Damage
from ...storage.file import File, ReadAhead
from ...storage.settings import Shard
from ..arrow_errors import decoding, summary_of
from ..base import Anchor, Extent, Pace, Records, RowOptions, Shape
from ..seeking import Entry, Seeker
from ..tables import TableReader
from .footer import Footer, footer_of
from .row_groups import Groups, Pages, Part, Start, Wanted

if TYPE_CHECKING:
    from pyarrow.compute import Expression

_ROW = "\0row"
_ROOM_FOR_A_TABLE = 4 << 20
_PIECE, _SMALL_SLICE = 128 << 10, 4 << 20
_ROOM_OF_MANY = 1 << 20  # with over 64 open files in a process
_WORTH_ENTERING = 1 << 20  # about what it costs to enter a file again


class ParquetAnchor(Anchor, total=False):
    pages: Pages
    """For each large column, the page that holds the next row, so that a resume need not search for it."""
    whole: bool
    """Whether the run that saved this anchor would have fetched the next row group in one piece."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Parquet(TableReader):
    name: ClassVar[str] = "parquet"

    columns: list[str] | None = None
    filter: "Expression | None" = None
    groups_digest: str | None = None
    """Set after `reshard()`, when each shard's recipe lists its row groups."""

    def splits(self, shard: Shard) -> bool:
        return True

    def rows_in(self, shard: Shard, read_ahead: ReadAhead | None = None) -> int | None:
        if self.filter is not None or shard.recipe or not shard.size:
            return None
        return _sound_footer(File(shard, self.store, read_ahead)).rows

    def shape(self, file: File, byte: int) -> Shape | None:
        footer = _sound_footer(file)
        if not footer.rows:
            return None
        row = (file.size - footer.stored_size) / footer.rows
        expansion = footer.metadata.row_group(0).total_byte_size / max(1.0, row * footer.group_rows[0])
        unit = file.size * max(footer.group_rows) // footer.rows
        return Shape(file.size / footer.rows, unit, max(CHUNK, footer.stored_size), footer.memory, max(1.0, expansion))

    def rows_from(self, whole: Extent, bytes_: Sequence[int], count: int) -> list[range]:
        """They begin earlier where that keeps them in one row group."""
        try:
            footer = _sound_footer(File(whole.shard, self.store, known=whole.visit and whole.visit.known))
        except BadDataError:  # reading will report it
            return [range(0)] * len(bytes_)
        found = []
        for row in (footer.rows * byte // whole.hi for byte in bytes_):
            group = footer.groups_with(row, row)
            first = max(footer.group_starts[group.start], min(row, footer.group_starts[group.stop] - count))
            found.append(range(first, min(footer.rows, first + count)))
        return found

    def offsets_of(self, file: File, extent: Extent) -> range:
        if not (wanted := self._wanted(_sound_footer(file), extent, 0)):
            return range(0)
        return range(wanted[0].first_row + wanted[0].rows.start, wanted[-1].first_row + wanted[-1].rows.stop)

    def extent_with(self, whole: Extent, byte: int, offsets: range) -> Extent:
        return whole._replace(first=offsets.start, stop=offsets.stop)

    def seeker(self, file: File) -> Seeker | None:
        rows = _sound_footer(file).rows
        return Seeker(
            lambda first, last: Entry(None, first, last + 1), gap=rows * _WORTH_ENTERING // file.size, end=rows
        )

    def options(self) -> RowOptions:
        options: RowOptions = {}
        if self.filter is not None:
            options["filters"] = str(self.filter)
        if self.groups_digest:
            options["row_groups"] = self.groups_digest
        return options

    def place(self, offset: int) -> str:
        return f"row {offset:,}"

    def cost(self, shard: Shard) -> str:
        return (
            "seeks to a row group, and in a large one to a page: the footer and a page or two of each column are "
            "fetched and held, per open file. Struct columns, and lists without a page index, start at their group"
        )

    def offset_at(self, anchor: Anchor) -> int:
        return anchor["row"]

    def read_tables(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        mark, footer = footer_of(file, anchor)
        columns = self._columns_in(footer)
        others = set(footer.names) - set(columns)
        extra = [name for name in footer.names if name in others and self._filter_reads(footer.schema, name)]
        wanted = self._wanted(footer, extent, 0)
        if not wanted:
            return
        first_row, last_row = wanted[0].first_row + wanted[0].rows.start, wanted[-1].first_row + wanted[-1].rows.stop
        start = Start({})
        if anchor:
            wanted = self._wanted(footer, extent, anchor["row"])
            inside = bool(wanted and wanted[0].rows.start) and anchor["row"] > first_row
            saved = cast(ParquetAnchor, anchor)
            start = Start(saved.get("pages", {}) if inside else {}, saved.get("whole", False), counted=inside)

        def anchor_at(row: int, known: Start | None = None) -> ParquetAnchor:
            result: ParquetAnchor = {"mark": mark, "row": row}
            if known and known.pages:
                result["pages"] = known.pages
            if known and known.whole:
                result["whole"] = True
            return result

        # A run of format 1 that skips damage must go on losing the same rows, so its tables keep their old edges.
        groups = Groups(file, footer, columns + extra, sized=self.rules > 1 or not self.skip_bad)
        if extent.visit:
            groups.fetch_at_once(wanted, extent.visit.at_once)
        pace = Pace(first_row, last_row - first_row, (last_row - first_row) * file.size / footer.rows)
        if not anchor:
            yield Records([], anchor_at(first_row), extent.lo, pace=pace)

        def blocks() -> Iterator[Records]:
            parts = _decoded_ahead(groups.parts(wanted, start), file.read_ahead, is_small=bool(extent.visit))
            for part in _in_pieces(parts) if extent.visit else parts:
                stop = part.row + len(part.table)
                table, offsets = self._filtered(part)
                after = anchor_at(stop, part.after) if stop < last_row else None
                consumed = extent.byte_after(stop, footer.rows)
                for records in self.table_records(file, table.select(columns), offsets, anchor_at, after, consumed):
                    yield records._replace(pace=pace)

        is_one_of_many = extent.visit and file.read_ahead.allowance < _ROOM_OF_MANY
        yield from _all_at_once(blocks(), file) if is_one_of_many and pace.size <= _SMALL_SLICE else blocks()

    def _wanted(self, footer: Footer, extent: Extent, row: int) -> list[Wanted]:
        stop = footer.rows if extent.stop is None else extent.stop
        first, last = (
            extent.first + (stop - extent.first) * byte // extent.shard.size for byte in (extent.lo, extent.hi)
        )
        may_match = None if self.filter is None else self._groups_that_may_match(footer)
        wanted = []
        for group in footer.groups_with(first, last):
            start = footer.group_starts[group]
            rows = extent.rows_of(start, start + footer.group_rows[group], footer.rows)
            rows = range(max(row, rows.start) - start, rows.stop - start)
            if rows and group in (extent.shard.recipe or [group]) and (may_match is None or group in may_match):
                wanted.append(Wanted(group, start, rows))
        return wanted

    def _columns_in(self, footer: Footer) -> list[str]:
        if self.columns is None:
            return self.columns_to_read(footer.names)
        counts = Counter(footer.names)
        if self.rules == 1 and (missing := [name for name in self.columns if name not in counts]):
            raise Damage(f"it has no column {missing[0]!r}")
        return self.columns_to_read([name for name in self.columns for _ in range(counts[name])])

    def _filter_reads(self, schema: pa.Schema, name: str) -> bool:
        return self.filter is not None and self._filter_error(schema.remove(schema.names.index(name))) is not None

    def _filter_error(self, schema: pa.Schema) -> pa.ArrowException | None:
        try:
            schema.empty_table().filter(self.filter)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowTypeError) as error:
            return error
        return None

    def _groups_that_may_match(self, footer: Footer) -> set[int]:
        import pyarrow.dataset

        if (name := str(self.filter)) not in footer.groups_by_filter:
            if error := self._filter_error(footer.schema):
                raise Damage(f"filters={self.filter} does not apply to the columns of this file ({summary_of(error)})")
            with decoding("the Parquet footer"):
                fragment = pyarrow.dataset.ParquetFileFormat().make_fragment(footer.as_file())
                footer.groups_by_filter[name] = {group.id for group in fragment.subset(filter=self.filter).row_groups}
        return footer.groups_by_filter[name]

    def _filtered(self, part: Part) -> tuple[pa.Table, Sequence[int]]:
        offsets = range(part.row, part.row + len(part.table))
        if self.filter is None:
            return part.table, offsets
        table = part.table.append_column(_ROW, pa.array(offsets, pa.int64())).filter(self.filter)
        return table, table[_ROW].to_pylist()


def _sound_footer(file: File) -> Footer:
    try:
        return footer_of(file)[1]
    except Damage as damage:
        raise file.damaged(0, str(damage)) from None


def _in_pieces(parts: Iterator[Part]) -> Iterator[Part]:
    """A lane may have hundreds of slices open, and each holds the rows of a part until the last has gone."""
    for part in parts:
        row, table, after = part
        step = len(table) if after.pages else -(-len(table) // max(1, table.nbytes // _PIECE))
        while len(table) > step:
            yield Part(row, table.slice(0, step), Start({}))
            row, table = row + step, table.slice(step)
        yield Part(row, table, after)


def _all_at_once(blocks: Iterator[Records], file: File) -> Iterator[Records]:
    """Rows are freed one by one. Arrow frees a table only as a whole, and its allocator keeps half as much again."""
    made: deque[Records] = deque()
    failure = None
    try:
        made.extend(blocks)
    except (Damage, BadDataError) as error:  # it is raised after the rows before it
        failure = error
    file.forget()
    while made:
        yield made.popleft()
    if failure:
        raise failure


def _decoded_ahead(parts: Iterator[Part], read_ahead: ReadAhead, *, is_small: bool) -> Iterator[Part]:
    """Decode the next table while the rows of this one are used.

    A lane that has several files open does not, nor do many lanes in one process, because each decoding
    thread holds memory. Nor is it worth that for a small slice.
    """

    def step() -> Part | None:
        return next(parts, None)

    part = step()
    # Many files are opened on many threads, and Arrow's allocator keeps what each has freed. Giving that back makes
    # the next file slower to open, so a resume that is fetching its window does not.
    if read_ahead.allowance < _ROOM_FOR_A_TABLE and not read_ahead.window_bytes and not is_small:
        pa.default_memory_pool().release_unused()
    while part:
        has_room = read_ahead.allowance >= _ROOM_FOR_A_TABLE and not is_small
        ahead = Task(step, decodes=True).result if read_ahead.flowing and read_ahead.alone and has_room else step
        yield part
        part = ahead()
