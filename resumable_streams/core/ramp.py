"""The batch size of each step, which may depend on how many rows the job has had."""

import operator
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ..randomness import key_of

BatchSize = int | Mapping[int, int] | Mapping[float, int]


class Stretch(NamedTuple):
    """Steps in a row that have one batch size."""

    size: int
    steps: int


@dataclass(frozen=True)
class Ramp:
    """Each size holds from the first step that starts at or after its count of rows. A fixed size is one point.

    >>> ramp = Ramp.of({0: 2, 5: 4})
    >>> ramp.size_at(4), ramp.size_at(6), ramp.rows_in(steps=4, start=0, world_size=1)
    (2, 4, 10)
    """

    points: tuple[tuple[int, int], ...]
    """Counts and sizes, by count, from 0."""

    @classmethod
    def of(cls, batch_size: BatchSize) -> "Ramp":
        given: Mapping[int, int] | Mapping[float, int]
        given = batch_size if isinstance(batch_size, Mapping) else {0: batch_size}
        try:
            given = {int(count) if isinstance(count, str) else count: size for count, size in given.items()}  # JSON
            points = sorted((int(count), operator.index(size)) for count, size in given.items())
        except (TypeError, ValueError, OverflowError):
            points = []
        if not points or dict(points) != given or points[0][0] != 0 or min(given.values()) < 1:
            raise ValueError(
                "Need batch_size >= 1, or a mapping from whole counts of rows to such sizes that begins at 0, as in "
                f"{{0: 2, 100_000: 4}}; got {batch_size!r}."
            )
        return cls(tuple(points))

    @property
    def is_fixed(self) -> bool:
        return len(self.points) == 1

    @cached_property
    def digest(self) -> int:
        return key_of(str(self.points)) >> 1

    def in_epoch(self, epoch: int) -> "Ramp":
        """A state counts only the rows of its own epoch, so the ramp belongs to epoch 0. Its last size then stays."""
        return self if epoch == 0 or self.is_fixed else Ramp(((0, self.points[-1][1]),))

    def size_at(self, rows: int) -> int:
        return next(size for count, size in reversed(self.points) if count <= rows)

    def stretches(self, rows: int, world_size: int) -> Iterator[Stretch]:
        """The steps after `rows`. The last stretch has no end."""
        for count, _ in self.points:
            if count > rows:
                size = self.size_at(rows)
                steps = -(-(count - rows) // (size * world_size))
                yield Stretch(size, steps)
                rows += steps * size * world_size
        yield Stretch(self.points[-1][1], sys.maxsize)

    def rows_in(self, steps: int, start: int, world_size: int) -> int:
        """How many rows one rank gets in `steps` steps, after the job's first `start` rows."""
        rows = 0
        for stretch in self.stretches(start, world_size):
            rows += stretch.size * min(steps, stretch.steps)
            steps -= min(steps, stretch.steps)
        return rows

    def steps_in(self, rows: int, start: int, world_size: int) -> int:
        """The reverse of `rows_in`: how many full steps those rows make."""
        steps = 0
        for stretch in self.stretches(start, world_size):
            steps += min(stretch.steps, rows // stretch.size)
            rows = max(0, rows - stretch.size * stretch.steps)
        return steps
