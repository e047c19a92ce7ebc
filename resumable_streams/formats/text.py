"""Plain text, a row for each line."""

from dataclasses import dataclass
from typing import ClassVar

from ..storage.file import File
from .base import Row
from .lines import LineReader


@dataclass(frozen=True, kw_only=True, eq=False)
class Text(LineReader):
    name: ClassVar[str] = "text"

    column: str = "text"
    keep_linebreaks: bool = False

    def parse_block(self, data: bytes) -> list[Row] | None:
        try:
            return self._rows(data)
        except UnicodeDecodeError:
            return None

    def parse_line(self, file: File, offset: int, line: bytes) -> list[Row]:
        try:
            return self._rows(line)
        except UnicodeDecodeError as error:
            raise ValueError(f"the line is not UTF-8 ({error.reason}); check encoding= in load_dataset") from None

    def _rows(self, data: bytes) -> list[Row]:
        text, column = self.decode(data), self.column
        if "\r" in text:
            text = text.replace("\r\n", "\n").replace("\r", "\n")
        # Not str.splitlines, which also cuts at U+2028 and form feeds.
        *lines, unfinished = text.split("\n")
        rows = [{column: line + "\n"} for line in lines] if self.keep_linebreaks else [{column: line} for line in lines]
        return [*rows, {column: unfinished}] if unfinished else rows
