"""Changes of single rows that call no function of the user's: casts, decoding, formats and column operations."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from typing import ClassVar

from ..core.block import Block, Row
from ..core.description import Description, Settings
from ..core.lane import Lane
from ..core.node import Node, Stage
from ..core.origins import Origin, error_at, source_rows
from ..core.position import Position
from ..errors import logger
from ..formats.values import MisfitError

Transform = Callable[[list[Row]], list[Row]]


@dataclass(frozen=True, kw_only=True, eq=False)
class Convert(Stage):
    """Its positions are its parent's, with a count of the rows that it has skipped under "bad".

    Without `columns` it is not in a state's plan, because which of these a pipeline has depends on the version of
    `datasets`.
    """

    kind: ClassVar[str] = "columns"

    transform: Transform
    """Raises MisfitError if a row has a value that it cannot take, and leaves the given rows as they are."""
    size: int = 256
    columns: str | None = None
    skip_bad: bool = False

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        inner = position.copy()
        bad = inner.pop("bad", 0)
        return self.converted(self.parent.open(lane, inner), lane, bad)

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        """The rows that each call of `transform` gets."""
        return ([part] for block in blocks for part in block.slices(self.size))

    def converted(self, blocks: Iterator[Block], lane: Lane, bad: int) -> Iterator[Block]:
        for batch in self.batches(blocks):
            given = [row for part in batch for row in part.rows]
            try:
                results = iter(self.transform(given) if given else ())
            except MisfitError:
                results = None
            if results is not None:
                for part in batch:
                    rows = list(islice(results, len(part.rows)))
                    yield Block(rows, part.origins, _counting(part.start, bad), _counting(part.end, bad))
                continue
            for one in (one for part in batch for one in part.slices(1)):
                start = _counting(one.start, bad)
                try:
                    rows = self.transform(one.rows) if one.rows else []
                except MisfitError as misfit:
                    self._refuse(one.origins[0], misfit)
                    lane.tally.dropped(one.origins)
                    rows, bad = [], bad + 1
                yield Block(rows, one.origins[: len(rows)], start, _counting(one.end, bad))

    def _refuse(self, origin: Origin, misfit: MisfitError) -> None:
        if not self.skip_bad:
            problem = f'{misfit.problem}. Repair it, or pass on_bad_row="skip".'
            raise error_at(origin, problem, misfit.column) from misfit.__cause__
        logger.warning("Skipping a bad row: %s", error_at(origin, misfit.problem, misfit.column))
        place, _ = source_rows(origin)[0]
        if place.skips:
            place.skips.skipped_rows(1)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        if self.skip_bad or "bad" in position:  # only converting tells which rows there are
            return super().advance(lane, position, count)
        return self.parent.advance(lane, position, count)

    @property
    def is_described(self) -> bool:
        return bool(self.arguments())

    @property
    def length(self) -> int | None:
        return self.parent.length

    @cached_property
    def salt(self) -> int:
        return self.parent.salt

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        parent = self.parent.narrowed(start, stop)
        return parent and self.on(parent)

    def arguments(self) -> Settings:
        return {"change": self.columns} if self.columns else {}

    def describe(self) -> Description:
        return super().describe() if self.is_described else self.parent.describe()


def _counting(position: Position, bad: int) -> Position:
    return {**position, "bad": position.get("bad", 0) + bad} if bad else position
