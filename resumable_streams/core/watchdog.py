"""One thread a process, for the checks that must run while the process is stuck."""

import atexit
import os
import threading
import time
import weakref
from typing import Protocol

from ..errors import logger

TICK_SECONDS = 1.0


class Watched(Protocol):
    def check(self) -> None:
        """Called on the watchdog's thread, about once a tick."""


class _Watchdog:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._watched: set[weakref.ref[Watched]] = set()
        self._is_running = self._is_exiting = False
        self._starting, self._checking = threading.RLock(), threading.Lock()

    def watch(self, watched: Watched) -> None:
        """Check it for as long as it lives. The thread ends when nothing is left to check."""
        with self._starting:
            self._watched.add(weakref.ref(watched, self._watched.discard))
            if not self._is_running:
                threading.Thread(target=self._run, daemon=True, name="resumable_streams watchdog").start()
                self._is_running = True

    def _run(self) -> None:
        while True:
            time.sleep(TICK_SECONDS)
            with self._starting:
                if not self._watched:
                    self._is_running = False
                    return
            for reference in self._watched.copy():
                self._check(reference)

    def _check(self, reference: "weakref.ref[Watched]") -> None:
        with self._checking:
            if not self._is_exiting and (watched := reference()):
                try:
                    watched.check()
                except Exception:  # the other checks must go on
                    logger.exception("A check for a stall has failed, and is given up.")
                    self._watched.discard(reference)

    def stop(self) -> None:
        # A thread that is inside torch's C++ when the interpreter goes down aborts the process.
        self._is_exiting = True
        if self._checking.acquire(timeout=5):
            self._checking.release()


_watchdog = _Watchdog()
watch = _watchdog.watch
atexit.register(_watchdog.stop)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_watchdog.reset)  # a child has neither the thread nor the parent's work
