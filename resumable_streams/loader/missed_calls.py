"""Noticing that another rank has changed its batch size or the weights, and this one has not.

The rank that made the call waits for the others. A rank that did not may have its next batch at hand, and
then waits for the first in the model's own collective call. Neither would come, so a watchdog ends the wait.
"""

import time

from ..core.watchdog import watch
from .peers import NoPeers

IDLE_SECONDS = 5.0
"""A rank asks the store only after this long without a batch, so a job with shorter steps never does."""


def announce(peers: NoPeers, rows: int, call: str) -> None:
    """This rank is about to wait for the others, before the step that starts at `rows`."""
    peers.post(f"{rows} Rank {peers.rank} set {call}")


class MissedCall:
    def __init__(self, peers: NoPeers) -> None:
        self._peers, self._rows_had, self._next_look = peers, -1, float("inf")
        if peers.size > 1:
            watch(self)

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
            rows, _, call = note.partition(" ")
            if rows_had >= int(rows):
                self._peers.close(
                    f"{call} at row {int(rows):,}, and rank {self._peers.rank} went on without. "
                    "Set the same on all ranks, between the same two steps.",
                    failed=True,
                )
