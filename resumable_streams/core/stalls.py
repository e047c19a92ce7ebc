"""Naming a lane that gives no rows, while it is still stuck."""

from collections.abc import Callable, Iterator
from time import perf_counter
from typing import TypeVar

from ..errors import logger
from .block import Block
from .meter import Account, Meter
from .watchdog import watch

STALL_SECONDS = 60.0
T = TypeVar("T")


class WatchedBlocks(Iterator[Block]):
    """A lane's blocks. Only time in which they are asked for counts, so a long evaluation or save is no stall."""

    def __init__(self, open_lane: Callable[[], Iterator[Block]], lane: int, meter: Meter) -> None:
        self._lane, self._meter = lane, meter
        self._asked_at: float | None = None
        self._silent, self._reports = 0.0, 0
        """The seconds of the calls that have ended since the last rows, and the log lines about them."""
        watch(self)
        self._blocks = self._timed(open_lane)

    def __next__(self) -> Block:
        block = self._timed(self._blocks.__next__)
        if block.rows:
            if self._reports:
                logger.warning("Lane %d gives rows again, after %.0f s.", self._lane, self._silent)
            self._silent, self._reports = 0.0, 0
        return block

    def _timed(self, work: Callable[[], T]) -> T:
        self._asked_at = start = perf_counter()
        try:
            return work()
        finally:
            self._asked_at = None
            self._silent += perf_counter() - start

    def check(self) -> None:
        silent, asked_at, now = self._silent, self._asked_at, perf_counter()
        if asked_at is not None and (seconds := silent + now - asked_at) >= STALL_SECONDS * 2**self._reports:
            self._reports += 1
            cause = _cause(self._meter, since=now - seconds / 2)
            logger.warning("Lane %d has given no row for %.0f s. %s", self._lane, seconds, cause)


def _cause(meter: Meter, since: float) -> str:
    """The node that runs may be sound: below a filter that drops everything, it is mostly the source."""
    running = meter.running
    if running.is_source:
        cause = f"It is reading {meter.activity.file or running.label.source}{_in_mix(running)}."
    else:
        below = [each for each in meter.accounts if each.file and running in _upwards(each)]
        last = max(below, key=lambda each: each.returned_at, default=None)
        cause = f"It is in {_stage(running)}" + (f", and last read {last.file}." if last else ".")
    holding = next((each for each in _upwards(running) if each.gave_rows_at < since), running)
    if holding is running or holding is meter.top:
        return cause
    return f"{cause} Rows reach {_stage(holding)}, which has passed none on."


def _upwards(account: Account) -> list[Account]:
    return [account, *(_upwards(account.above) if account.above else ())]


def _stage(account: Account) -> str:
    return f'the stage "{account.label.stage}"{_in_mix(account)}'


def _in_mix(account: Account) -> str:
    return f' of the source "{account.label.source}"' if account.mix_names else ""
