"""Rows of a rank's lanes, made in this process or in workers. Nothing here decides an order."""

import multiprocessing.util
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data._utils import signal_handling
from torchdata.stateful_dataloader import StatefulDataLoader

from ..core.block import Block, Cursor, Row
from ..core.snapshot import Snapshot
from ..errors import ResumableError
from . import order, wire
from .children import serve_parent


@dataclass(frozen=True)
class Workers:
    count: int
    prefetch_factor: int
    init: Callable[[int], None] | None
    context: Any
    timeout: float
    collate_in: Literal["main", "workers"] = "main"

    def __post_init__(self) -> None:
        if self.collate_in not in ("main", "workers"):
            raise ValueError(f'collate_in must be "main" or "workers", and is {self.collate_in!r}.')
        if self.collate_in == "workers" and not self.count:
            raise ValueError('collate_in="workers" needs num_workers >= 1.')


class Chunk(NamedTuple):
    blocks: list[Block]
    status: int
    error: Exception | None = None


class Buffer:
    """A lane's rows at hand, each with its block and its count in it, from which its position follows."""

    def __init__(self) -> None:
        self.rows: deque[tuple[Row, Block, int]] = deque()
        self.status = order.LIVE
        self.error: Exception | None = None

    def add(self, chunk: Chunk) -> None:
        for block in chunk.blocks:
            self.rows.extend([(row, block, used) for used, row in enumerate(block.rows, 1)])
        self.status, self.error = chunk.status, chunk.error

    def lacks(self, count: int) -> int:
        return max(0, count - len(self.rows)) if self.status == order.LIVE else 0

    def report(self, most: int) -> int:
        return order.report(min(most, len(self.rows)), self.status if len(self.rows) <= most else order.LIVE)


def _read_chunk(cursor: Cursor, count: int) -> Chunk:
    blocks = []
    try:
        while count and (block := cursor.next_block(count)):
            blocks.append(block)
            count -= len(block.rows)
    except Exception as error:
        return Chunk(blocks, order.FAILED, error)
    return Chunk(blocks, order.ENDED if count else order.LIVE)


def _open(snapshot: Snapshot) -> dict[int, Cursor]:
    return {lane: snapshot.plan.open(lane, snapshot.epoch, at.position) for lane, at in snapshot.lanes.items()}


class Supply:
    def __init__(self, snapshot: Snapshot) -> None:
        self.buffers = {lane: Buffer() for lane in snapshot.lanes}
        self._snapshot = snapshot
        self._cursors: dict[int, Cursor] = {}

    def fill(self, count: int) -> None:
        """Have `count` rows at hand in each lane that has that many."""
        self._cursors = self._cursors or _open(self._snapshot)
        for lane, buffer in self.buffers.items():
            if lacking := buffer.lacks(count):
                buffer.add(_read_chunk(self._cursors[lane], lacking))

    def close(self) -> None:
        self._cursors = {}


class WorkerSupply(Supply):
    """Each message has one chunk of the same size from each of a worker's live lanes, and workers are heard in
    turn. So all lanes fill alike however they are spread over workers, and no buffer grows."""

    def __init__(self, snapshot: Snapshot, workers: Workers, first_chunk: int, chunk: int) -> None:
        super().__init__(snapshot)
        loader = StatefulDataLoader(
            _Lanes(snapshot, first_chunk, chunk),
            batch_size=None,
            collate_fn=bytes,
            num_workers=min(workers.count, len(snapshot.lanes)),
            prefetch_factor=workers.prefetch_factor,
            worker_init_fn=workers.init,
            multiprocessing_context=workers.context,
            timeout=workers.timeout,
            generator=torch.Generator(),  # or starting workers would draw from the model's generator
            snapshot_every_n_steps=None,
        )
        self._messages = iter(loader)
        # Runs at exit too, before multiprocessing would send the SIGTERM that these workers ignore.
        self._stop = multiprocessing.util.Finalize(self, _kill_workers, (self._messages,), exitpriority=20)

    def fill(self, count: int) -> None:
        while any(buffer.lacks(count) for buffer in self.buffers.values()):
            for lane, chunk in wire.loads(next(self._messages)).items():
                self.buffers[lane].add(chunk)

    def close(self) -> None:
        self._stop()


def _kill_workers(messages: Any) -> None:
    """Workers hold nothing that needs saving, and asking one that waits on the network to stop takes seconds."""
    if messages._worker_pids_set:
        signal_handling._remove_worker_pids(id(messages))
        messages._worker_pids_set = False
    for worker in messages._workers:
        worker.kill()
    messages._shutdown_workers()


class _Lanes(IterableDataset[bytes]):
    def __init__(self, snapshot: Snapshot, first_chunk: int, chunk: int) -> None:
        self._snapshot, self._first_chunk, self._chunk = snapshot, first_chunk, chunk

    def __iter__(self) -> Iterator[bytes]:
        serve_parent()
        return self._messages()

    def _messages(self) -> Iterator[bytes]:
        worker = get_worker_info()
        assert worker is not None
        own = dict(sorted(self._snapshot.lanes.items())[worker.id :: worker.num_workers])
        cursors, size = _open(replace(self._snapshot, lanes=own)), self._first_chunk
        while cursors:
            chunks = {lane: _read_chunk(cursor, size) for lane, cursor in cursors.items()}
            yield wire.dumps({lane: chunk._replace(error=_portable(chunk.error)) for lane, chunk in chunks.items()})
            cursors = {lane: cursor for lane, cursor in cursors.items() if chunks[lane].status == order.LIVE}
            size = min(2 * size, self._chunk)


def _portable(error: Exception | None) -> Exception | None:
    """`error` as it can travel, with its traceback as a note."""
    if error is None:
        return None
    trace = "".join(traceback.format_exception(error))
    try:
        copy: Any = wire.loads(wire.dumps(error))
    except Exception:
        return ResumableError(f"A worker failed:\n{trace}")
    copy.__notes__ = [f"In a worker:\n{trace}"]
    return copy  # type: ignore[no-any-return]
