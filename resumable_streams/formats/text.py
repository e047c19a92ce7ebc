"""Plain text, a row for each line."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import pyarrow as pa

from ..storage.file import File
from .base import Cast, Row, rows_of
from .lines import ZEROED, LineReader, Lines, each_line
from .values import MisfitError, is_text


@dataclass(frozen=True, kw_only=True, eq=False)
class Text(LineReader):
    name: ClassVar[str] = "text"

    cast: Cast
    column: str = "text"
    keep_linebreaks: bool = False

    def parse_block(self, data: bytes) -> list[Row] | None:
        try:
            return None if self.is_zeroed(data) else self._rows(data)
        except (UnicodeDecodeError, MisfitError):
            return None

    def parse_carefully(self, file: File, lines: Lines) -> Iterator[tuple[int, Row | MisfitError]]:
        for offset, line in each_line(lines):
            file.check_record(offset, len(line))
            try:
                yield offset, MisfitError(None, ZEROED) if self.is_zeroed(line) else self._rows(line)[0]
            except UnicodeDecodeError as error:
                problem = f"the line is not UTF-8 ({error.reason}); check encoding= in load_dataset"
                yield offset, MisfitError(self.column, problem)
            except MisfitError as misfit:
                yield offset, misfit

    def _rows(self, data: bytes) -> list[Row]:
        text, column = data.decode("utf-8", self.errors or "strict"), self.column
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Not str.splitlines, which also cuts at U+2028 and form feeds.
        *lines, unfinished = text.split("\n")
        rows = [{column: line + "\n"} for line in lines] if self.keep_linebreaks else [{column: line} for line in lines]
        return self._typed([*rows, {column: unfinished}] if unfinished else rows)

    def _typed(self, rows: list[Row]) -> list[Row]:
        if self.schema is None or is_text(self.schema.field(0).type) or self.rules < 3 or not rows:
            return rows
        try:
            return rows_of(self.cast(pa.Table.from_pylist(rows), self.schema))
        except (ValueError, TypeError, OverflowError, pa.ArrowNotImplementedError) as error:
            raise MisfitError(self.column, f"the line does not fit its feature ({str(error)[:200]})") from None
