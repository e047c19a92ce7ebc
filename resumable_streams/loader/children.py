"""The processes that a loader starts: they ignore SIGTERM, exit with their parent, and stop at once when told to."""

import gc
import multiprocessing
import multiprocessing.util
import os
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.context import BaseContext
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue

from ..errors import ResumableError
from . import wire

_SECONDS_TO_EXIT = 1.0
_PIPE_BYTES = 1 << 20


class PipeEvent:
    """An event without a lock. A process that exits inside `multiprocessing.Event.is_set` leaves that locked, and
    the next call of `set` never returns."""

    def __init__(self) -> None:
        self._reader, self._writer = multiprocessing.Pipe(duplex=False)

    def set(self) -> None:
        self._writer.send_bytes(b"")  # nobody reads it, so every process sees it

    def wait(self, timeout: float | None = None) -> bool:
        return self._reader.poll(timeout)

    def is_set(self) -> bool:
        return self.wait(0)


class Children(BaseContext):
    """A multiprocessing context that can stop the processes that were made through it, also by torch's DataLoader.

    They hold nothing that needs saving, and one that waits on the network would take seconds to stop in good order.
    """

    def __init__(self, context: BaseContext | str | None) -> None:
        self._context = context if isinstance(context, BaseContext) else multiprocessing.get_context(context)
        self._processes: list[BaseProcess] = []
        self._stopped = PipeEvent()
        # This also runs at exit, before multiprocessing sends its SIGTERM and waits. In a forked copy it does nothing.
        self.stop = multiprocessing.util.Finalize(self, _stop, (self._processes, self._stopped), exitpriority=20)

    def Process(self, target: Callable[..., object], args: Sequence[object] = ()) -> BaseProcess:
        make: Callable[..., BaseProcess] = self._context.Process  # type: ignore[attr-defined]
        self._processes.append(make(target=_run, args=(self._stopped, target, args), daemon=True))
        return self._processes[-1]

    def Event(self) -> PipeEvent:  # type: ignore[override]
        return PipeEvent()

    def Queue(self, maxsize: int = 0) -> "Queue[object]":
        queue: Queue[object] = self._context.Queue(maxsize)
        if sys.platform == "linux":
            import fcntl

            # A message has about a megabyte, and the usual pipe would pass it in 16 turns of both processes.
            with suppress(PermissionError):  # the user's pipes have reached their limit
                fcntl.fcntl(queue._reader.fileno(), fcntl.F_SETPIPE_SZ, _PIPE_BYTES)  # type: ignore[attr-defined]
        return queue

    def get_context(self, method: str | None = None) -> BaseContext:  # type: ignore[override]
        return self._context.get_context(method)

    def get_start_method(self, allow_none: bool = False) -> str:
        return self._context.get_start_method()


def ignore_sigterm() -> None:
    """A scheduler's SIGTERM reaches the whole process group, and the parent needs its workers until it has saved."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)


def portable(error: Exception) -> Exception:
    """A copy of `error` that can be sent to the parent, with its traceback as a note."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Exception = wire.loads(wire.dumps(error))
    except Exception:
        return ResumableError(f"A worker failed:\n{trace}")
    vars(copy)["__notes__"] = [f"In a worker:\n{trace}"]
    return copy


def _run(stopped: PipeEvent, target: Callable[..., object], args: Sequence[object]) -> None:
    ignore_sigterm()
    gc.freeze()  # or each full collection would walk, and after a fork copy, all that torch has imported
    threading.Thread(target=_exit_when_unwanted, args=(stopped, os.getppid()), daemon=True).start()
    target(*args)


def _exit_when_unwanted(stopped: PipeEvent, parent_id: int) -> None:
    parent = multiprocessing.parent_process()
    while os.getppid() == parent_id and (parent is None or parent.is_alive()):
        if stopped.wait(0.2):
            break
    os._exit(0)  # torch raises an error in the parent when a worker ends in any other way


def _stop(processes: list[BaseProcess], stopped: PipeEvent) -> None:
    stopped.set()
    deadline = time.monotonic() + _SECONDS_TO_EXIT
    for process in processes:
        if process.is_alive():
            process.join(max(0, deadline - time.monotonic()))
        if process.is_alive():  # it is still starting, or is in native code that holds the interpreter's lock
            with _sigchld_unhandled():
                process.kill()
                process.join()


@contextmanager
def _sigchld_unhandled() -> Iterator[None]:
    """Keep torch's signal handler from reporting a worker that is killed on purpose."""
    if os.name != "posix" or threading.current_thread() is not threading.main_thread():
        yield
        return
    handler = signal.signal(signal.SIGCHLD, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL if handler is None else handler)
