"""What each thread has had to do with storage: how long it has waited, and which file it is reading."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import perf_counter


class Activity:
    """One thread changes it, and any may read it."""

    def __init__(self) -> None:
        self.waited = 0.0
        """Seconds, in all."""
        self.file = ""
        """The one that a source has last asked for rows."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.activity = Activity()


this_thread = _OfThread()


@contextmanager
def waiting_for_storage() -> Iterator[None]:
    activity = this_thread.activity
    before, start = activity.waited, perf_counter()
    try:
        yield
    finally:
        activity.waited = before + perf_counter() - start  # a wait inside this one must not count twice
