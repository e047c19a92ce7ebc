"""Naming the rows that a stage cannot take, or passing them under on_bad_row="skip"."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from ..core.block import Block, Row
from ..core.dropping import DropWatch
from ..core.lane import Lane
from ..core.position import Position
from ..errors import logger
from ..formats.values import MisfitError
from ..ledger.counters import mix_names
from ..ledger.origins import Origin, error_at, source_rows

Transform = Callable[[list[Row]], list[Row]]
"""Raises MisfitError if a row has a value that it cannot take, and leaves the given rows as they are."""
SkipBad = bool | frozenset[str]
"""Whether bad rows are passed. Above a mix in which only some sources pass theirs, the names of those sources."""

_MOST_UNUSABLE = 10


class UnusableRowError(MisfitError):
    """The row may be damaged, but a wrong argument fails in the same way on every row: a missing column, say."""


def without_count(position: Position) -> tuple[Position, int]:
    """The parent's position, and how many bad rows lie before it."""
    inner = position.copy()
    return inner, inner.pop("bad", 0)


class BadRows:
    """For one stage in one lane. Positions stay the parent's, and get the count of skipped rows under "bad"."""

    def __init__(self, skip_bad: SkipBad, lane: Lane, stage: str, count: int) -> None:
        self._skip_bad, self._lane, self._count = skip_bad, lane, count
        self._dropping = DropWatch(lane, stage)
        self._sources_with_good_rows: set[tuple[str, ...]] = set()
        self._unusable: Counter[tuple[str, ...]] = Counter()

    def converted(self, batches: Iterable[list[Block]], transform: Transform) -> Iterator[Block]:
        """`transform` gets the rows of each batch together, and one by one if it fails on them."""
        for batch in batches:
            given = [row for part in batch for row in part.rows]
            try:
                results = iter(transform(given) if given else ())
            except MisfitError:
                results = None
            if results is None:
                yield from (self._alone(one, transform) for part in batch for one in part.slices(1))
            else:
                yield from (self._with_rows(part, list(islice(results, len(part.rows)))) for part in batch)

    def _alone(self, one: Block, transform: Transform) -> Block:
        try:
            return self._with_rows(one, transform(one.rows) if one.rows else [])
        except MisfitError as misfit:
            self._skip_or_raise(one.origins[0], misfit)
        start = self._counting(one.start)
        self._count += 1
        return Block([], [], start, self._counting(one.end))

    def _with_rows(self, part: Block, rows: list[Row]) -> Block:
        if self._skip_bad and rows:
            self._dropping.note(part.origins, kept=True)
            self._sources_with_good_rows.update(map(mix_names, part.origins))
        if not self._count:
            return Block(rows, *part[1:])
        start, *between, end = map(self._counting, (part.start, *part.between, part.end))
        return Block(rows, part.origins, start, end, between)

    def _counting(self, position: Position) -> Position:
        return {**position, "bad": position.get("bad", 0) + self._count} if self._count else position

    def _skip_or_raise(self, origin: Origin, misfit: MisfitError) -> None:
        source = mix_names(origin)
        if not self._skips(source):
            problem = f'{misfit.problem}. Repair it, or pass on_bad_row="skip".'
            raise error_at(origin, problem, misfit.column) from misfit.__cause__
        if isinstance(misfit, UnusableRowError) and source not in self._sources_with_good_rows:
            self._unusable[source] += 1
            if self._unusable[source] == _MOST_UNUSABLE:
                problem = (
                    f"{misfit.problem}. All {_MOST_UNUSABLE} rows so far of this source were like that, which is more "
                    "than stray damage. Mend the cause, or leave such rows out with a filter."
                )
                raise error_at(origin, problem, misfit.column) from misfit.__cause__
        logger.warning("Skipping a bad row: %s", error_at(origin, misfit.problem, misfit.column))
        place, _ = source_rows(origin)[0]
        if place.skips:
            place.skips.skipped_rows(1)
        self._lane.ledger_writer.dropped([origin])
        self._dropping.note([origin], kept=False)

    def _skips(self, source: tuple[str, ...]) -> bool:
        if isinstance(self._skip_bad, bool):
            return self._skip_bad
        return not self._skip_bad.isdisjoint(source)
