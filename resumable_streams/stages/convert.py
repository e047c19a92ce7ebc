"""Changes of single rows that call no function of the user's: casts, decoding, formats and column operations."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ..core.block import Block, Row
from ..core.config import Config, Difference
from ..core.lane import Lane
from ..core.node import Node, Transparent
from ..core.position import Position
from ..core.size import Size
from .bad_rows import BadRows, SkipBad, Transform, without_count


@dataclass(frozen=True, kw_only=True, eq=False)
class RowByRow(Transparent):
    """Its positions are its parent's, with a count of the rows that it has skipped under "bad"."""

    skip_bad: SkipBad = False

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        """The rows that each call of `convert` gets."""
        raise NotImplementedError

    def convert(self, rows: list[Row]) -> list[Row]:
        raise NotImplementedError

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        inner, bad = without_count(position)
        return self.converted(self.parent.open(lane, inner), lane, bad)

    def converted(self, blocks: Iterator[Block], lane: Lane, bad: int) -> Iterator[Block]:
        return BadRows(self.skip_bad, lane, self.kind, bad).converted(self.batches(blocks), self.convert)

    @property
    def depends_on_values(self) -> bool:
        return bool(self.skip_bad)

    def size(self, of_parents: Sequence[Size]) -> Size:
        return of_parents[0]

    def narrowed(self, start: int, stop: int | None) -> Node | None:
        parent = self.parent.narrowed(start, stop)
        return parent and self.on(parent)


class ConvertConfig(Config, frozen=True, tag="columns"):
    change: str = ""
    """What the user does to the columns, such as `select ['text']`."""

    @property
    def name(self) -> str:
        verb, _, columns = self.change.partition(" ")
        return f"{verb}_columns({columns})"

    @property
    def label(self) -> str:
        return "convert columns"

    def differences_from(self, saved: "ConvertConfig") -> list[Difference]:
        return [Difference(f"{saved.name} is {self.name} now")] if saved != self else []


@dataclass(frozen=True, kw_only=True, eq=False)
class Convert(RowByRow):
    config: ConvertConfig = field(default_factory=ConvertConfig)
    transform: Transform = list
    batch_size: int = 256

    def batches(self, blocks: Iterator[Block]) -> Iterator[list[Block]]:
        return ([part] for block in blocks for part in block.slices(self.batch_size))

    def convert(self, rows: list[Row]) -> list[Row]:
        return self.transform(rows)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        if self.skip_bad or "bad" in position:  # only converting tells which rows there are
            return super().advance(lane, position, count)
        return self.parent.advance(lane, position, count)

    @property
    def is_saved(self) -> bool:
        """Which casts and formats a pipeline has depends on the version of `datasets`."""
        return bool(self.config.change)
