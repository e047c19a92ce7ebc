"""The iterator that `iter(stream)` gives."""

import os
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import NamedTuple

from ..core.block import Row
from ..errors import ResumableError
from .lane_reader import LaneReader
from .run import Layout, Run


class StockLoader(NamedTuple):
    """What is known of torch's or torchdata's loader, whose workers read ahead of the loop."""

    may_have_left_a_pass: bool = False
    rows_ahead: int | None = None
    """For workers that cannot see whether a pass was left: the rows that each reads for one look."""
    ends_at_once: bool = False
    """Whether it is loading a state from a short last batch, after which it asks the first iterator for no row."""


_NO_LOADER = StockLoader()


class StreamIterator(Iterator[Row]):
    """It follows the run: after a load it goes on from that state, and until its first row it follows the epoch."""

    def __init__(self, run: Run, layout: Layout, loader: StockLoader = _NO_LOADER) -> None:
        self._run, self._layout, self._loader = run, layout, loader
        self._ended = self._interrupted = False
        self._pid = os.getpid()  # a forked copy must leave the shared state alone
        run.new_iterator()
        self._start_over()
        self._take_over()

    def _start_over(self) -> None:
        start = self._run.start(self._layout)
        self._reader, self._loads, self._epoch, self._began = LaneReader(start), self._run.loads, start.epoch, False
        self._first = sum(lane.rows for lane in start.lanes.values())
        # A finished state leads to a new pass. But one worker can finish before the others, and must then stay so.
        self._may_start_afresh = start.finished and not self._run.is_loaded_in_worker
        self._run.report(ended=False)

    def _take_over(self) -> None:
        if self._run.reading is not self._reader:
            other = self._run.reading
            self._displaced = weakref.ref(other) if isinstance(other, LaneReader) else None
            self._run.read_by(self._reader)

    def __next__(self) -> Row:
        for row in self._reader.rows:
            return row
        interrupted, self._interrupted = self._interrupted, True
        has_rows = not self._ended and self._refill()
        self._interrupted = interrupted
        if has_rows:
            for row in self._reader.rows:  # not next(): Python may run a signal handler just after a call
                return row
        raise StopIteration

    def _refill(self) -> bool:
        run = self._run
        if self._loads != run.loads or (not self._began and self._epoch != run.epoch.get()):
            self._reader.close()
            self._start_over()
        self._take_over()
        if is_first := not self._began:
            run.begin(follows_unfinished_pass=self._loader.may_have_left_a_pass)
            self._began = True
        may_start_afresh, self._may_start_afresh = self._may_start_afresh, False
        if self._reader.more():
            if is_first:
                run.has_given_rows()
            return True
        self._reader.close()
        if may_start_afresh:
            self._reader, self._first = LaneReader(run.fresh(self._layout)), 0
            return self._refill()
        self._ended = True
        if self._epoch == run.epoch.get():
            ahead = self._loader.rows_ahead
            run.report(ended=True, was_no_peek=ahead is not None and self._reader.snapshot().rows > self._first + ahead)
        return False

    def close(self) -> None:
        """Close all files and stop all reading ahead. The stream's state stays where this iterator was."""
        self._ended = True
        self._reader.close()
        # After a mere look at the stream from inside a loop over it, the loop's position is the stream's again.
        displaced = self._displaced and self._displaced()
        if displaced and displaced.is_open and self._run.reading is self._reader:
            theirs, ours = displaced.snapshot(), self._reader.snapshot()
            if theirs.epoch == ours.epoch and theirs.rows >= ours.rows:
                self._run.read_by(displaced)

    def __del__(self, is_exiting: Callable[[], bool] = sys.is_finalizing) -> None:
        # At an exit, the modules that `close` needs may be gone, and so may `sys`.
        if not is_exiting() and hasattr(self, "_displaced") and self._pid == os.getpid():
            self.close()

    def state_dict(self) -> None:
        """torchdata's loader asks its iterator just before it asks the stream, which so learns whose state is meant."""
        if self._interrupted:
            raise ResumableError(
                "The loader dropped part of a batch at the error or interrupt, and a state taken now would lose those "
                "rows. Resume from the last state taken before it, or use rs.ResumableLoader, which can always save."
            )
        if self._loads == self._run.loads:
            self._take_over()

    def load_state_dict(self, state: None) -> None:
        """The stream holds the state; torchdata only asks objects that have both methods."""
