"""Where a rank's time goes: in its lanes, in collating, and in the training loop's wait for batches."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from ..core.labels import ALL_SOURCES

COLLATE = "collate"
SEND = "pass rows from workers"
EXCHANGE = "pass rows between ranks"
OTHER_RANKS = "wait for other ranks"
_WIDEST_SOURCE = 48


class StageTime(NamedTuple):
    source: str
    """Its name in a mix, or else its files. "all" for a stage that has the rows of several."""
    stage: str
    seconds: float
    """Its own, without those of the stages before it, summed over the rank's lanes."""


@dataclass(frozen=True)
class Profile:
    """One rank's times, in seconds. `str()` gives the table."""

    rank: int
    workers: int
    stages: tuple[StageTime, ...]
    """The largest first."""
    steps: int
    """The batches that `step_seconds` and `waiting_seconds` cover: all but the first after each start."""
    step_seconds: float
    waiting_seconds: float
    """The part of `step_seconds` that the training loop spent in the loader."""
    start_seconds: float
    """The wait for the first batch after each start or load."""

    @property
    def waiting_share(self) -> float:
        return self.waiting_seconds / self.step_seconds if self.step_seconds else 0.0

    def __str__(self) -> str:
        if not self.stages:
            return f"Rank {self.rank} has read nothing yet."
        head = f"Rank {self.rank}, {self.workers} worker{'s' * (self.workers != 1)}: "
        if self.steps:
            step, wait = (1e3 * seconds / self.steps for seconds in (self.step_seconds, self.waiting_seconds))
            head += f"{self.waiting_share:.0%} of the time went to waiting for data "
            head += f"({wait:,.1f} of {step:,.1f} ms a step, over {self.steps:,} steps)."
        else:
            head += "no step has been timed yet."
        start = [f"Starting took {self.start_seconds:,.2f} s more."] if self.start_seconds else []
        return "\n".join([head, *start, *self._table()])

    def _table(self) -> list[str]:
        total = sum(each.seconds for each in self.stages)
        rows = [("source", "stage", "seconds", "share")]
        for source, stage, seconds in self.stages:
            shown = source if len(source) <= _WIDEST_SOURCE else f"...{source[3 - _WIDEST_SOURCE :]}"
            rows.append((shown, stage, f"{seconds:,.2f}", f"{seconds / total:.0%}"))
        first, second = (max(len(row[column]) for row in rows) for column in (0, 1))
        return [f"{a:{first}}  {b:{second}}  {seconds:>10}  {share:>5}" for a, b, seconds, share in rows]


class Timings:
    """Adds up a loader's times, through all its starts."""

    def __init__(self) -> None:
        self._last_batch_at = 0.0
        self.reset()

    def reset(self) -> None:
        self._seconds: defaultdict[tuple[str, str], float] = defaultdict(float)
        self._steps, self._step_seconds, self._waiting_seconds, self._start_seconds = 0, 0.0, 0.0, 0.0

    def add_lane(self, times: Iterable[tuple[str, str, float]]) -> None:
        for source, stage, seconds in times:
            self._seconds[source, stage] += seconds

    def add(self, stage: str, seconds: float) -> None:
        """For the loader's own work. Two collating threads may lose one batch's time, which is not worth a lock."""
        self._seconds[ALL_SOURCES, stage] += seconds

    def add_batch(self, asked_at: float, given_at: float, is_first: bool) -> None:
        if is_first:
            self._start_seconds += given_at - asked_at
        else:
            self._steps += 1
            self._step_seconds += given_at - self._last_batch_at
            self._waiting_seconds += given_at - asked_at
        self._last_batch_at = given_at

    def profile(self, rank: int, workers: int) -> Profile:
        stages = [StageTime(*label, seconds) for label, seconds in self._seconds.copy().items() if seconds > 0]
        stages.sort(key=lambda each: -each.seconds)
        loop = (self._steps, self._step_seconds, self._waiting_seconds, self._start_seconds)
        return Profile(rank, workers, tuple(stages), *loop)
