"""Finding a record's start inside a CSV file, where any line may also be the inside of a quoted value."""

import re
from itertools import pairwise
from typing import NamedTuple

from ...storage.file import FIRST_READ, File
from ..seeking import looking_back

_LINE_END = re.compile(rb"\r\n|\n|\r")


class RecordFinder(NamedTuple):
    file: File
    pattern: re.Pattern[bytes]
    first_row: int
    """The offset after the header."""
    openings: list[bytes]
    """What may be left open at a line's start: a quote, or a field whose line break was escaped."""
    separator: bytes
    fields: int
    spans_lines: bool
    """Whether a value at the head of the file has a line break."""

    def start_before(self, offset: int) -> int | None:
        """The start of a record at or before `offset`.

        The bytes before it are cut into records once for each thing that may be open where they begin. After the first
        quoted value, the cuts usually agree. Without any, nothing short of the file's start proves that no quote is
        open, so 256 KiB of lines that look like rows count as proof, unless the file's values are seen to span lines.
        """
        for start, data in looking_back(self.file, offset, FIRST_READ, 1):
            if start <= self.first_row:
                return self.first_row
            if not (line := _LINE_END.search(data)):
                continue
            start, data = start + line.end(), data[line.end() :]
            ends = record_ends(self.pattern, data)
            others = [[end - len(each) for end in record_ends(self.pattern, each + data)] for each in self.openings]
            if not self.spans_lines and self._look_like_rows(data, ends):
                others = [each for each in others if each]
            if agreed := [end for end in set(ends).intersection(*others) if start + end <= offset]:
                return start + max(agreed)
        return None

    def _look_like_rows(self, data: bytes, ends: list[int]) -> bool:
        records = (data[start:end] for start, end in pairwise([0, *ends]))
        return all(record.count(self.separator) == self.fields - 1 for record in records if record.strip())


def record_ends(pattern: re.Pattern[bytes], data: bytes) -> list[int]:
    ends = [0]
    while match := pattern.match(data, ends[-1]):
        ends.append(match.end())
    return ends[1:]
