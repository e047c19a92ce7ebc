"""Noticing when on_bad_row="skip" passes more than a little of a source."""

from ..errors import logger, warn

_MOST_SKIPPED = 0.01
_ENOUGH_ROWS = 10_000  # a few bad rows at the very start say nothing about a large source


class SkipCounter:
    """Counts for the part of one source that this process reads. It warns past 1%, and again at each doubling."""

    def __init__(self, source: str) -> None:
        self._source = source
        self._parts: dict[int, tuple[int, int]] = {}
        self._rows = self._bad_rows = self._bytes = 0
        self._bad_files = self._lost_bytes = 0
        self._warned_at = 0

    def expect(self, lane: int, files: int, size: int) -> None:
        """A lane's share has this many files and bytes."""
        self._parts[lane] = (files, size)

    def read(self, rows: int, size: int) -> None:
        """`rows` counts good and bad ones."""
        self._rows, self._bytes = self._rows + rows, self._bytes + size

    def skipped_rows(self, count: int) -> None:
        self._bad_rows += count
        rows_in_all = self._rows * sum(size for _, size in self._parts.values()) / max(1, self._bytes)
        if self._bad_rows > _MOST_SKIPPED * max(self._rows, min(rows_in_all, _ENOUGH_ROWS)):
            self._warn(f"{self._bad_rows:,} of the {self._rows:,} rows that this process has read")

    def skipped_file(self, lost_bytes: int) -> None:
        self._bad_files, self._lost_bytes = self._bad_files + 1, self._lost_bytes + lost_bytes
        files, size = map(sum, zip(*self._parts.values()))
        if self._bad_files > _MOST_SKIPPED * files or self._lost_bytes > _MOST_SKIPPED * size:
            self._warn(
                f"the rest of {self._bad_files:,} of the {files:,} files or parts of files that this process reads"
            )

    def _warn(self, what: str) -> None:
        if (count := self._bad_rows + self._bad_files) >= 2 * self._warned_at:
            self._warned_at = count
            message = (
                f'on_bad_row="skip" has passed more than 1% of {self._source}: {what}. That is more than stray '
                "damage. The log names each place; check the options of load_dataset, and the files."
            )
            logger.error(message)
            warn(message)
