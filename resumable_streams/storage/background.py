"""Work done ahead of the reader, on threads that never keep a process from exiting."""

import atexit
import contextlib
import os
import threading
import time
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

T = TypeVar("T")

exiting = threading.Event()
_IDLE_SECONDS = 5
_decoding: set[threading.Event] = set()


class Abandoned(Exception):
    """Ends background work whose result nobody will ask for."""


class Task(Generic[T]):
    """Calls `work` on another thread at once. Set `decodes` when it may run inside Arrow."""

    def __init__(self, work: Callable[[], T], *, decodes: bool = False) -> None:
        self._work: Callable[[], T] | None = work
        self._done = threading.Event()
        self._error: BaseException | None = None
        if exiting.is_set() and threading.current_thread().daemon:
            raise Abandoned
        if decodes:
            _decoding.add(self._done)
        try:
            _idle[decodes].pop().put(self)
        except IndexError:
            (inbox := _Inbox()).put(self)
            threading.Thread(target=_serve, args=(inbox, _idle[decodes]), daemon=True, name="resumable_streams").start()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            assert work is not None
            self._value = work()
        except BaseException as error:
            self._error = error
        del work
        self._done.set()
        _decoding.discard(self._done)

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


_Inbox = SimpleQueue[Task[Any]]
# Threads that decode are kept apart and few: Arrow's allocator holds memory for each one that has used it.
_idle: dict[bool, list[_Inbox]] = {False: [], True: []}


def _serve(inbox: _Inbox, idle: list[_Inbox]) -> None:
    # Threads are used again because Arrow's allocator gives each new one fresh pages, which are slow to touch.
    while True:
        try:
            inbox.get(timeout=_IDLE_SECONDS).run()
        except Empty:
            with contextlib.suppress(ValueError):  # a task has just taken this inbox
                idle.remove(inbox)
                return
        else:
            idle.append(inbox)


@atexit.register
def _let_decoders_finish() -> None:
    # A thread that is inside Arrow's C++ when the interpreter goes down aborts the process.
    exiting.set()
    for done in list(_decoding):
        done.wait(5)


def _forget_threads() -> None:
    _decoding.clear()
    for idle in _idle.values():
        idle.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
