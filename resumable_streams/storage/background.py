"""Work done ahead of the reader, on threads that never keep a process from exiting."""

import atexit
import os
import threading
import time
from collections.abc import Callable
from typing import Generic, TypeVar

T = TypeVar("T")

exiting = threading.Event()
_decoding: set[threading.Thread] = set()


class Abandoned(Exception):
    """Ends background work whose result nobody will ask for."""


class Task(Generic[T]):
    """Calls `work` on a thread of its own. Set `decodes` when it may run inside Arrow."""

    def __init__(self, work: Callable[[], T], *, decodes: bool = False) -> None:
        self._done = threading.Event()
        self._error: BaseException | None = None
        thread = threading.Thread(target=self._run, args=(work,), daemon=True, name="resumable_streams")
        thread.start()
        if decodes:
            _decoding.difference_update([old for old in list(_decoding) if not old.is_alive()])
            _decoding.add(thread)

    def _run(self, work: Callable[[], T]) -> None:
        try:
            self._value = work()
        except BaseException as error:
            self._error = error
        self._done.set()

    def result(self, timeout: float = float("inf")) -> T:
        deadline = time.monotonic() + timeout
        while not self._done.wait(0.05):
            if exiting.is_set() and threading.current_thread() is not threading.main_thread():
                raise Abandoned
            if time.monotonic() > deadline:
                raise TimeoutError
        if self._error is not None:
            raise self._error
        return self._value


@atexit.register
def _let_decoders_finish() -> None:
    # A thread that is inside Arrow's C++ when the interpreter goes down aborts the process.
    exiting.set()
    for thread in list(_decoding):
        thread.join(5)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_decoding.clear)
