"""Making rows into batches, in the training process or ahead of it in processes of their own."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from time import perf_counter
from typing import NamedTuple

import cloudpickle
import torch

from ..core.block import Row
from ..errors import ResumableError
from ..randomness import key_of, seeded
from . import wire
from .children import Children, portable
from .model_inputs import ModelInputs
from .origins import OriginColumn
from .pinning import pinned
from .profile import COLLATE, Timings
from .supply import Workers


class Seed(NamedTuple):
    key: int
    mersenne: bool


_SeededCollate = Callable[[list[Row], Seed], object]


def collate(inputs: ModelInputs, origins: OriginColumn | None, rows: list[Row], seed: Seed) -> object:
    if origins:
        return origins.added_to(collate(inputs, None, origins.removed_from(rows), seed), rows)
    if inputs.function is None:
        return inputs(rows)
    with inputs.without_own_seed() as own, seeded(seed.key if own is None else key_of(seed.key, own), seed.mersenne):
        try:
            return inputs(rows)
        except StopIteration as error:  # the training loop would take it for the end of the epoch
            raise ResumableError("collate_fn raised StopIteration. It must return a batch.") from error


class Collator:
    """Runs `collate` where `workers.collate_in` says. Each batch has its own seed, so the place does not change it."""

    def __init__(
        self, inputs: ModelInputs, origins: OriginColumn | None, workers: Workers, pin: bool, timings: Timings
    ) -> None:
        self._collate, self.is_custom, self._workers = partial(collate, inputs, origins), bool(inputs.function), workers
        self.origins, self._timings = origins, timings
        self._pin = pin and torch.cuda.is_available()
        self._owner, self._submitted = os.getpid(), 0
        self._children: Children | None = None
        self._threads: list[tuple[ThreadPoolExecutor, _SeededCollate]] = []

    def submit(self, rows: list[Row], seed: Seed) -> Callable[[], object]:
        """Returns a function that gives the batch, or raises the error that collating it raised."""
        if self._workers.collate_in == "main":
            return partial(self.collate_here, rows, seed)
        self._threads = self._threads or self._start()
        thread, function = self._threads[self._submitted % len(self._threads)]
        self._submitted += 1
        return thread.submit(self._make_batch, function, rows, seed).result

    def collate_here(self, rows: list[Row], seed: Seed) -> object:
        return self._make_batch(self._collate, rows, seed)

    def _make_batch(self, function: _SeededCollate, rows: list[Row], seed: Seed) -> object:
        start = perf_counter()
        batch = function(rows, seed)
        batch = pinned(batch) if self._pin else batch
        self._timings.add(COLLATE, perf_counter() - start)
        return batch

    def _start(self) -> list[tuple[ThreadPoolExecutor, _SeededCollate]]:
        """A user's function gets processes, each with a thread that waits for it. Run on a thread, it would share
        the global random generators with the model. The default collation draws no numbers, so a thread will do."""
        functions: list[_SeededCollate] = [self._collate]
        if self.is_custom:
            self._children = Children(self._workers.context)
            functions = [_CollateProcess(self._children, self._collate) for _ in range(self._workers.count)]
        use_device = partial(torch.cuda.set_device, torch.cuda.current_device()) if self._pin else None
        return [(ThreadPoolExecutor(1, "resumable_streams", use_device), function) for function in functions]

    def close(self) -> None:
        if os.getpid() != self._owner:  # a forked copy is being collected
            return
        for thread, _ in self._threads:
            thread.shutdown(wait=False, cancel_futures=True)
        if self._children is not None:
            self._children.stop()
        self._threads, self._children = [], None


class _CollateProcess:
    """Calls a function in a process of its own, one batch at a time."""

    def __init__(self, children: Children, function: _SeededCollate) -> None:
        self._connection, theirs = children.Pipe()
        sent = function if children.get_start_method() == "fork" else cloudpickle.dumps(function)
        with theirs:  # once only the child has this end, its exit ends any wait for it
            children.Process(_serve, (theirs, sent)).start()

    def __call__(self, rows: list[Row], seed: Seed) -> object:
        request = wire.dumps((rows, seed))
        try:
            self._connection.send_bytes(request)
            reply = self._connection.recv_bytes()
        except (EOFError, OSError):
            raise ResumableError(
                "A process that runs collate_fn has exited or was killed, perhaps for lack of memory. "
                'To see a crash in the training process itself, pass collate_in="main".'
            ) from None
        batch, error = wire.loads(reply)
        if error is not None:
            raise error
        return batch


def _serve(connection: Connection, sent: _SeededCollate | bytes) -> None:
    torch.set_num_threads(1)
    function: _SeededCollate = cloudpickle.loads(sent) if isinstance(sent, bytes) else sent
    with suppress(EOFError, ConnectionError, KeyboardInterrupt):  # the parent has gone, or reports the Ctrl-C itself
        while True:
            request = connection.recv_bytes()
            try:
                reply = wire.dumps((function(*wire.loads(request)), None))
            except Exception as error:
                reply = wire.dumps((None, portable(error)))
            connection.send_bytes(reply)
