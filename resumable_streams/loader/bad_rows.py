"""Finding the rows that a batch cannot be made of, to name them or to go on without them."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ..core.block import Row
from ..errors import BadDataError, ResumableError, logger
from ..formats.values import is_about_the_value
from ..ledger.origins import Origin, error_at
from ..stages.marks import is_sequence
from ..stages.tokenize.base import TOKENS
from .default_collation import CollationError

_MOST_SKIPPED = 0.01
_FEW_ROWS = 10
_MOST_TRIES = 3


class _Odd(NamedTuple):
    indices: list[int]
    is_damage: bool
    """If not, the rows differ in a way that the user must settle: one source has a column that another lacks."""


class BadRowsInBatches:
    """A row is known to be bad only once its step is dealt, so a batch that skips one is a row short."""

    def __init__(self, skips: bool) -> None:
        self._skips, self._skipped, self.rows_seen = skips, 0, 0

    def batch_without(
        self,
        error: Exception,
        rows: list[Row],
        collate: Callable[[list[Row]], object],
        origin_of: Callable[[Row], Origin | None],
    ) -> tuple[object, int]:
        """The batch of the good rows, and how many others there were. `error` is what collating all of them raised."""
        is_about_rows = isinstance(error, CollationError) or is_about_the_value(error)
        odd = _odd_rows(rows, collate) if is_about_rows else None
        if odd is not None and not odd.is_damage and len(lengths := _token_counts(rows)) > 1:
            raise CollationError(
                f"These rows cannot be made into a batch: they have from {min(lengths):,} to {max(lengths):,} tokens. "
                "Call pack(length) on the stream, or use a collator that pads."
            ) from error
        if odd is None:
            raise error
        first = rows[odd.indices[0]]
        problem = str(error) if isinstance(error, ResumableError) else f"collate_fn fails on this row ({error!r:.200})."
        if not odd.is_damage or len(odd.indices) == len(rows):
            raise _named(origin_of(first), problem) from error
        if not self._skips:
            raise _named(origin_of(first), f'{problem} If the row is damaged, pass on_bad_row="skip".') from error
        self._skipped += len(odd.indices)
        if self._skipped > max(_FEW_ROWS, _MOST_SKIPPED * self.rows_seen):
            many = f"{self._skipped:,} of {self.rows_seen:,} rows were like that, which is more than stray damage."
            raise _named(origin_of(first), f"{problem} {many}") from error
        for index in odd.indices:
            logger.warning("Skipping a bad row: %s", _named(origin_of(rows[index]), problem))
        return collate([row for index, row in enumerate(rows) if index not in odd.indices]), len(odd.indices)


def _odd_rows(rows: list[Row], collate: Callable[[list[Row]], object]) -> _Odd | None:
    """None if no row is to blame more than the others."""

    def fails(*some: Row) -> bool:
        try:
            collate(list(some))
        except Exception:
            return True
        return False

    if alone := [index for index, row in enumerate(rows) if fails(row)]:
        return _Odd(alone, True) if len(alone) < len(rows) or len(rows) == 1 else None
    unlike: list[int] = []
    for usual in rows[:_MOST_TRIES]:
        unlike = [index for index, row in enumerate(rows) if fails(usual, row)]
        if unlike and 2 * len(unlike) < len(rows):
            return _Odd(unlike, all(_columns(rows[index]) == _columns(usual) for index in unlike))
    return _Odd(unlike, False) if unlike else None


def _token_counts(rows: list[Row]) -> set[int]:
    return {len(row[TOKENS]) for row in rows if isinstance(row, Mapping) and is_sequence(row.get(TOKENS))}


def _columns(row: Row) -> set[str]:
    return set(row) if isinstance(row, Mapping) else set()


def _named(origin: Origin | None, problem: str) -> BadDataError:
    if origin is None:
        return BadDataError(f"{problem} To see the row's file and place, read the stream in a loader on one rank.")
    return error_at(origin, problem, None)
