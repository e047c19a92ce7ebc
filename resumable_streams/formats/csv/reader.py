"""CSV and its relatives. A file is never split: a cut inside quotes gives false rows that look valid."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import dropwhile, islice
from typing import ClassVar, cast

import pandas as pd
import pyarrow as pa

from ...errors import BadDataError, warn
from ...storage.chunks import CHUNK
from ...storage.file import File
from ...storage.settings import Shard
from ...storage.stream import ByteStream
from ..base import Anchor, Cast, Extent, InferredFormat, Reader, Records, Row, RowOptions, rows_of
from ..lines import ZEROED, TextualReader
from ..seeking import Entry, Seeker
from ..values import MisfitError
from . import parsing
from .header import header_problem
from .records import record_blocks, record_pattern
from .seek import RecordFinder, record_ends

_HEAD_ROWS = 10_000  # what `datasets` infers its first types from
_LONGEST_HEAD = 64 << 20  # how far to look for a value in a column that starts empty
_LABELS_ROWS, _LABELS_BYTES = 100, 1 << 20  # how far to look to tell whether rows have labels
_UNFIT = (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError)


class CsvAnchor(Anchor):
    names: list[str]
    """The file's columns, so that a resume need not read its header."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Csv(TextualReader):
    name: ClassVar[str] = "csv"

    cast: Cast
    dialect: parsing.Dialect
    names: list[str] | None = None
    header: int | None = 0
    skiprows: int = 0
    kinds: Mapping[str, str] = field(default_factory=dict)

    def options(self) -> RowOptions:
        return {"sep": self.dialect["sep"], "header": self.header, "skiprows": self.skiprows}

    def infer(self, shard: Shard) -> InferredFormat:
        if self.declared:
            return {}
        file = File(shard, self.store)
        try:
            stream, names = self._open(file)
            return {"kinds": parsing.infer_kinds(self._head(stream, names)) if names else {}}
        except BadDataError:
            return {}  # reading will reach the damage and report it there
        finally:
            file.close()

    def with_inferred(self, inferred: InferredFormat) -> Reader:
        return self if self.declared else replace(self, kinds=inferred.get("kinds", {}))

    def read_file(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        if anchor:
            stream = ByteStream(file, anchor, file.size, self.encoding, self.errors)
            names = cast(CsvAnchor, anchor)["names"]
        else:
            stream, names = self._open(file)
            if not names:
                return
            yield Records([], _anchor(stream, stream.offset, names), stream.consumed)
        kinds = {name: self.kinds.get(name, "any") if name in self.wanted else "unwanted" for name in names}
        for offsets, records, end, last in record_blocks(stream, self._pattern()):
            rows: list[Row] = []
            places: list[int] = []
            bad: list[int] = []
            for offset, outcome in self._parse(offsets, records, kinds):
                if not isinstance(outcome, MisfitError):
                    rows.append(outcome)
                    places.append(offset)
                    continue
                if rows and not self.skip_bad:
                    yield Records(rows, _anchor(stream, offset, names), stream.consumed, places.copy)
                self.refuse_row(file, offset, outcome.problem, outcome.column)
                bad.append(offset)
            after = None if last else _anchor(stream, end, names)
            yield Records(rows, after, stream.consumed, places.copy, bad)

    def seeker(self, file: File) -> Seeker | None:
        stream, names = self._open(file)
        if not (stream.plain and names):
            return None
        pattern, head = self._pattern(), stream.peek(CHUNK)
        openings = [each.encode() for each in (self._quote, self.dialect.get("escapechar") and "x") if each]
        spans_lines = len(record_ends(pattern, head)) < head.count(b"\n")
        separator = self.dialect["sep"].encode()
        finder = RecordFinder(file, pattern, stream.offset, openings, separator, len(names), spans_lines)

        def enter(first: int, last: int) -> Entry | None:
            start = finder.start_before(first)
            return None if start is None else Entry(CsvAnchor(offset=start, names=names))

        return Seeker(enter, end=file.size)

    @property
    def _quote(self) -> str | None:
        return None if self.dialect.get("quoting") == 3 else cast(str | None, self.dialect.get("quotechar", '"'))

    def _pattern(self) -> re.Pattern[bytes]:
        get = self.dialect.get
        return record_pattern(
            get("sep", ","), self._quote, get("escapechar"), get("doublequote", True), get("skipinitialspace", False)
        )

    def _parse(
        self, offsets: list[int], records: list[bytes], kinds: Mapping[str, str]
    ) -> list[tuple[int, Row | MisfitError]]:
        """Each record's row, or what is wrong with it. A block that fails is halved until the bad record is alone."""
        try:
            rows = self._rows(records, kinds)
            kept = offsets
            if len(rows) < len(records):  # blank lines give no row
                kept = [offset for offset, record in zip(offsets, records) if record.strip(self._blank)]
            if len(rows) == len(kept) or len(records) == 1:
                return list(zip(kept, rows))
        except _UNFIT as error:
            if len(records) == 1:
                return [(offsets[0], MisfitError(self._column_at_fault(records[0], kinds), _diagnose(error)))]
        half = len(records) // 2
        return self._parse(offsets[:half], records[:half], kinds) + self._parse(offsets[half:], records[half:], kinds)

    def _rows(self, records: list[bytes], kinds: Mapping[str, str]) -> list[Row]:
        if any(map(self.is_zeroed, records)):
            raise MisfitError(None, ZEROED)
        try:
            rows = parsing.parse(records, kinds, self.dialect)
        except _UNFIT:
            if self.declared or len(records) > 1:
                raise
            rows = parsing.parse_loosely(records[0], kinds, self.dialect)
        if not (self.declared and rows and self.schema is not None):
            return rows
        fields = [each for each in self.schema if kinds.get(each.name, "unwanted") != "unwanted"]
        columns = {each.name: [row[each.name] for row in rows] for each in fields}
        return rows_of(self.cast(pa.table(columns), pa.schema(fields, self.schema.metadata))) if fields else rows

    def _column_at_fault(self, record: bytes, kinds: Mapping[str, str]) -> str | None:
        def fails(wanted: str | None) -> bool:
            try:
                self._rows([record], {name: kind if name == wanted else "unwanted" for name, kind in kinds.items()})
            except _UNFIT:
                return True
            return False

        return None if fails(None) else next(filter(fails, kinds), None)

    @property
    def _blank(self) -> bytes:
        return b" \t\r\n".replace(self.dialect["sep"].encode(), b"")

    def _open(self, file: File) -> tuple[ByteStream, list[str]]:
        """The stream at its first row, and the names of its columns."""
        stream, _ = self.open_start(file, file.size)
        pattern, data, at, skip = self._pattern(), b"", 0, self.skiprows
        leading: list[bytes] = []
        first_row = 0
        while len(leading) < (self.header or 0) + 1:
            if match := pattern.match(data, at):
                if skip:
                    skip -= 1
                elif match[0].strip(self._blank):
                    leading.append(match[0])
                    first_row = at if self.header is None else match.end()
                at = match.end()
            elif more := stream.read(max(4096, len(data))):
                file.check_record(0, len(data) - at)
                data += more
            elif match := pattern.match(data + b"\n", at):
                leading += [match[0]] if match[0].strip() and not skip else []
                first_row = at if self.header is None else len(data)
                break
            else:
                raise file.damaged(at, "a quote in the header is never closed")
        stream.unread(data[first_row:])
        if len(leading) <= (self.header or 0):
            return stream, []
        names = self._names(file, leading[-1])
        return stream, self._row_labels(stream, names) + names

    def _row_labels(self, stream: ByteStream, names: list[str]) -> list[str]:
        """Names for the fields that every row has before those of the header, as R's `write.table` gives them.

        pandas goes by the first row alone, so one stray separator there shifts all columns. Here more than 90% of the
        first 100 rows must have the extra fields. A title looks the same, so rules 3 ask the user.
        """
        if self.rules == 1 or self.header is None or self.dialect.get("usecols") is not None:
            return []
        upcoming = (parsing.fields_of(record, self.dialect) for record in self._upcoming(stream))
        first = next(upcoming, [])
        if len(first) <= len(names):
            return []
        rows = [first, *islice(upcoming, _LABELS_ROWS)]
        alike = [row for row in rows if len(row) == len(first)]
        if len(alike) <= 0.9 * len(rows):
            return []
        problem = f"the rows have {len(first)} fields and the header has {len(names)}"
        if not any(row[-1] for row in alike):
            remedy = "If they end in a separator, pass index_col=False to load_dataset; for row labels, index_col=0"
            raise self.wrong_option(stream.file, stream.offset, f"{problem}, and their last field is empty. {remedy}.")
        if len(names) == 1 or self.rules >= 3:
            remedy = "If the header is a title, pass skiprows=1 to load_dataset; for row labels, index_col=0"
            raise self.wrong_option(stream.file, stream.offset, f"{problem}. {remedy}; for another separator, sep=.")
        warn(f"In {stream.file.label}, {problem}, so the first are taken for row labels. A title needs skiprows=.")
        return [f"__index_level_{level}__" for level in range(len(first) - len(names))]

    def _upcoming(self, stream: ByteStream) -> Iterator[bytes]:
        """The next records that are not blank. The stream stays where it is."""
        pattern, at, size = self._pattern(), 0, 256
        while size <= _LABELS_BYTES:
            data = stream.peek(size)
            ended = len(data) < size
            data += b"\n" * ended
            while match := pattern.match(data, at):
                if match[0].strip(self._blank):
                    yield match[0]
                at = match.end()
            if ended:
                return
            size *= 4

    def _names(self, file: File, record: bytes) -> list[str]:
        if self.is_zeroed(record):
            raise file.damaged(0, ZEROED)
        dialect = {key: value for key, value in self.dialect.items() if key != "usecols"}
        try:
            found = parsing.read_csv(record, dialect, header=None if self.header is None else 0).columns
        except _UNFIT as error:
            raise file.damaged(0, _diagnose(error)) from None
        names = self.names or [str(name) for name in found]
        is_chosen = self.names or self.dialect.get("usecols") is not None
        problem = None if is_chosen else header_problem(names, dialect["sep"], self.skiprows)
        if len(found) == 1 < len(names):  # pandas would fill the other columns with None
            problem = header_problem(
                [str(found[0]) if self.header is not None else record.decode(errors="replace")],
                dialect["sep"],
                self.skiprows,
            )
        if problem and self.rules >= 3:
            raise self.wrong_option(file, 0, problem)
        if problem:
            warn(f"{file.label}: {problem}")
        if self.declared and (missing := [name for name in self.kinds if name in self.wanted and name not in names]):
            raise self.wrong_option(
                file, 0, f"the header has no column {missing[0]!r}. Check sep=, skiprows= and features=."
            )
        return names

    def _head(self, stream: ByteStream, names: list[str]) -> Iterator[pd.DataFrame]:
        def records() -> Iterator[bytes]:
            try:
                for _, block, _, _ in record_blocks(stream, self._pattern()):
                    yield from block
            except BadDataError:
                return  # reading will reach the damage and report it there

        source, dialect = records(), {**self.dialect, "encoding_errors": "replace", "on_bad_lines": "skip"}
        while chunk := list(islice(source, _HEAD_ROWS)):
            # pandas skips a record with too many fields, unless it comes first, so such leading ones are dropped here.
            sound = dropwhile(lambda record: not 0 < len(parsing.fields_of(record, dialect)) <= len(names), chunk)
            yield parsing.read_csv(b"".join(sound), dialect, header=None, names=names)
            if stream.offset > _LONGEST_HEAD:
                return


def _anchor(stream: ByteStream, offset: int, names: list[str]) -> CsvAnchor:
    return {**stream.anchor(offset), "names": names}


def _diagnose(error: Exception) -> str:
    if isinstance(error, MisfitError):
        return error.problem
    if isinstance(error, UnicodeError):
        return "the record is not UTF-8; check encoding= in load_dataset"
    if match := re.search(r"Expected (\d+) fields in line \d+, saw (\d+)", str(error)):
        return (
            f"the record has {match[2]} fields and the header {match[1]}; a separator inside a value needs "
            "quotes, a title above the header needs skiprows= in load_dataset, and another separator needs sep="
        )
    return f"the value does not fit its feature ({str(error).strip()[:200]})"
