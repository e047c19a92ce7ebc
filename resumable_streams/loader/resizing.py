"""Noticing that another rank has changed its batch size and this one has not.

The rank that changed it waits for the others at its next batch. A rank that did not may have that batch at hand, and
then waits for the first in the model's own collective call. Neither would come, so a watchdog ends the wait.
"""

import time

from ..core.watchdog import watch
from .peers import NoPeers

IDLE_SECONDS = 5.0
"""A rank asks the store only after this long without a batch, so a job with shorter steps never does."""


class MissedResize:
    def __init__(self, peers: NoPeers) -> None:
        self._peers, self._rows_had, self._next_look = peers, -1, float("inf")
        if peers.size > 1:
            watch(self)

    def announce(self, rows: int, size: int) -> None:
        """This rank is about to wait for the others, to change the size of the step that starts at `rows`."""
        self._peers.post(f"{self._peers.rank} {rows} {size}")

    def had_step(self, rows_before: int) -> None:
        self._rows_had, self._next_look = rows_before, time.monotonic() + IDLE_SECONDS

    def close(self) -> None:
        """A later iteration with the same peers may be at an earlier row."""
        self._rows_had, self._peers = -1, NoPeers()

    def check(self) -> None:
        if time.monotonic() < self._next_look:
            return
        # Read before the note, which stays current until this rank has joined in.
        rows_had, self._next_look = self._rows_had, time.monotonic() + IDLE_SECONDS
        if note := self._peers.posted():
            rank, rows, size = map(int, note.split())
            if rows_had >= rows:
                self._peers.close(
                    f"Rank {rank} set batch_size={size} at row {rows:,}, and rank {self._peers.rank} went on without. "
                    "Set the same on all ranks, between the same two steps.",
                    failed=True,
                )
