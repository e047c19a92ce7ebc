"""Collating under a seed of the step's own, and ahead of the training step when it is slow enough to matter."""

import multiprocessing
import os
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import cloudpickle
import torch
from torch.utils.data import default_collate
from torch.utils.data._utils.pin_memory import pin_memory

from ..core.block import Row
from ..core.randomness import seeded
from . import wire
from .children import serve_parent
from .supply import Workers

CollateFn = Callable[[list[Row]], Any]


def collate(function: CollateFn | None, origin_column: str | None, rows: list[Row], key: int) -> Any:
    origins = [row.pop(origin_column) for row in rows] if origin_column else None
    if function is None:
        batch = default_collate(rows)
    else:
        with seeded(key):
            batch = function(rows)
    if origins is None:
        return batch
    if not hasattr(batch, "keys"):
        return batch, origins
    batch[origin_column] = origins
    return batch


class Collator:
    """Starts in the calling thread. With workers, a slow collate_fn moves to processes of its own: a thread would
    share the global random generators with the model. The seed makes the batches the same in either place."""

    def __init__(self, function: CollateFn | None, origin_column: str | None, workers: Workers, pin: bool) -> None:
        self._collate, self._custom, self._workers = partial(collate, function, origin_column), bool(function), workers
        self._pin = pin and torch.cuda.is_available()
        self._owner = os.getpid()
        self._processes: ProcessPoolExecutor | None = None
        self._thread: Executor | None = None

    def submit(self, rows: list[Row], key: int) -> Callable[[], Any]:
        """A call that gives the batch."""
        if self._workers.collate_in == "main":
            return cache(lambda: self._pinned(self._collate(rows, key)))
        work = partial(self._collate, rows, key)
        if self._custom:
            work = partial(_unpacked, self._pool().submit(_collate_here, wire.dumps((rows, key))))
            if not self._pin:
                return work
        if self._thread is None:
            device = (torch.cuda.set_device, (torch.cuda.current_device(),)) if self._pin else (None, ())
            self._thread = ThreadPoolExecutor(1, "resumable_streams", *device)
        return self._thread.submit(lambda: self._pinned(work())).result

    def _pinned(self, batch: Any) -> Any:
        return pin_memory(batch) if self._pin else batch

    def _pool(self) -> Executor:
        if self._processes is None:
            context = self._workers.context
            context = multiprocessing.get_context(context) if context is None or isinstance(context, str) else context
            function = self._collate if context.get_start_method() == "fork" else cloudpickle.dumps(self._collate)
            self._processes = ProcessPoolExecutor(self._workers.count, context, _adopt, (function,))
        return self._processes

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy is being collected
            return
        if self._processes:
            for process in list((self._processes._processes or {}).values()):
                process.kill()
        for executor in (self._processes, self._thread):
            if executor:
                executor.shutdown(wait=False, cancel_futures=True)
        self._processes = self._thread = None


_adopted: list[Any] = []


def _adopt(function: Any) -> None:
    serve_parent()
    torch.set_num_threads(1)
    _adopted[:] = [cloudpickle.loads(function) if isinstance(function, bytes) else function]


def _collate_here(work: bytes) -> bytes:
    return wire.dumps(_adopted[0](*wire.loads(work)))


def _unpacked(future: Any) -> Any:
    return wire.loads(future.result())
