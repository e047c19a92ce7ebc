"""Work done ahead of the reader, on a bounded number of threads that never keep a process from exiting."""

import atexit
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Callable
from queue import Empty, SimpleQueue
from typing import Any, Generic, TypeVar

from .activity import this_thread

T = TypeVar("T")

exiting = threading.Event()
_IDLE_SECONDS = 5
_POLL_SECONDS = 0.05
_in_arrow: set[threading.Event] = set()


class Abandoned(Exception):
    """Ends background work whose result nobody will ask for."""


class Task(Generic[T]):
    """Calls `work` on another thread as soon as one is free. Set `decodes` when it may run inside Arrow.

    If no thread has begun the work when its result is asked for, the asking thread does it. So a task only ever waits
    for one that is running, and tasks that wait for tasks cannot deadlock, however few threads there are.
    """

    def __init__(self, work: Callable[[], T], *, decodes: bool = False, pool: "_Pool | None" = None) -> None:
        self._work: Callable[[], T] | None = work
        self._pool = pool or (_decoders if decodes else _fetchers)
        self._done = threading.Event()
        self._error: BaseException | None = None
        self._began = float("inf")
        self._storage_share = 0.0
        """How much of the work was waiting for storage. A wait for its result counts as that in the same part."""
        if _is_unwanted():
            raise Abandoned
        self._pool.add(self)

    def run(self) -> None:
        work, self._work = self._work, None
        self._began, waited = time.monotonic(), this_thread.activity.waited
        try:
            if self._pool is _decoders:
                _in_arrow.add(self._done)  # before the check, so that an exit cannot miss it
            if _is_unwanted():
                raise Abandoned
            assert work is not None
            self._value = work()
        except BaseException as error:
            self._error = error
        del work
        self._storage_share = min(1, (this_thread.activity.waited - waited) / (time.monotonic() - self._began or 1))
        self._done.set()
        _in_arrow.discard(self._done)

    def result(self, timeout: float | None = None) -> T:
        """`timeout` counts from when the work begins. With one, the work is always left to another thread."""
        if timeout is None and not self._done.is_set() and self._pool.withdraw(self):
            self.run()
        asked_at = time.monotonic()
        while not self._done.wait(_POLL_SECONDS):
            if exiting.is_set() and threading.current_thread() is not threading.main_thread():
                raise Abandoned
            if timeout is not None and time.monotonic() > self._began + timeout:
                self._pool.write_off(self)
                raise TimeoutError
        this_thread.activity.waited += self._storage_share * (time.monotonic() - asked_at)
        if self._error is not None:
            raise self._error
        return self._value


def call_with_timeout(work: Callable[[], T], seconds: float) -> T:
    """For a client's call that has no time limit of its own. It must not wait for a `Task`."""
    return Task(work, pool=_callers).result(seconds)


_Inbox = SimpleQueue[Task[Any]]


class _Pool:
    """Runs tasks in the order in which they came, on at most `size` threads."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.reset()

    def reset(self) -> None:
        # Reentrant, because the garbage collector may close a reader on a thread that holds it.
        self._lock = threading.RLock()
        self._waiting: OrderedDict[Task[Any], None] = OrderedDict()
        self._running: set[Task[Any]] = set()
        self._idle: list[_Inbox] = []

    def add(self, task: Task[Any]) -> None:
        with self._lock:
            self._waiting[task] = None
            self._hand_out()

    def withdraw(self, task: Task[Any]) -> bool:
        """Whether the task was still waiting. If so, the caller must run it."""
        with self._lock:
            was_waiting = task in self._waiting
            self._waiting.pop(task, None)
            return was_waiting

    def write_off(self, task: Task[Any]) -> None:
        """Stop counting the thread of a task that hangs. That thread ends if the task ever does."""
        with self._lock:
            self._running.discard(task)
            self._hand_out()

    def _hand_out(self) -> None:
        while self._waiting and len(self._running) < self.size:
            if not self._idle:
                inbox = _Inbox()
                threading.Thread(target=self._serve, args=(inbox,), daemon=True, name="resumable_streams").start()
                self._idle.append(inbox)
            task, _ = self._waiting.popitem(last=False)
            self._running.add(task)
            # The thread that was used last: Arrow's allocator gives each new one fresh pages, which are slow to touch.
            self._idle.pop().put(task)

    def _serve(self, inbox: _Inbox) -> None:
        while self._serve_one(inbox):
            pass

    def _serve_one(self, inbox: _Inbox) -> bool:
        """Gives False when the thread is to end."""
        try:
            task = inbox.get(timeout=_IDLE_SECONDS)
        except Empty:
            with self._lock:
                if inbox not in self._idle:  # a task has just been put in it
                    return True
                self._idle.remove(inbox)
                return False
        task.run()
        with self._lock:
            if task not in self._running:  # written off
                return False
            self._running.remove(task)
            self._idle.append(inbox)
            self._hand_out()
        return True


_fetchers = _Pool(40)
# Threads that decode are kept apart and few: Arrow's allocator holds memory for each one that has used it.
_decoders = _Pool(16)
_callers = _Pool(16)


def _is_unwanted() -> bool:
    return exiting.is_set() and threading.current_thread().daemon


@atexit.register
def _let_decoders_finish() -> None:
    # A thread that is inside Arrow's C++ when the interpreter goes down aborts the process.
    exiting.set()
    for done in list(_in_arrow):
        done.wait(5)


def _forget_threads() -> None:
    _in_arrow.clear()
    for pool in (_fetchers, _decoders, _callers):
        pool.reset()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_threads)
