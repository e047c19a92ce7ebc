"""Rows of a rank's lanes, made in this process or in workers. Nothing here decides an order."""

from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from multiprocessing.context import BaseContext
from typing import Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ..core.block import Block, Row
from ..core.cursor import Cursor
from ..state.snapshot import Snapshot
from ..state.trail import Trailing
from . import order, wire
from .children import Children, ignore_sigterm, portable


@dataclass(frozen=True)
class Workers:
    """The loader's arguments about its worker processes."""

    count: int
    prefetch_factor: int
    init: Callable[[int], None] | None
    context: BaseContext | str | None
    timeout: float
    collate_in: Literal["main", "workers"] = "main"

    def __post_init__(self) -> None:
        if self.collate_in not in ("main", "workers"):
            raise ValueError(f'collate_in must be "main" or "workers", and is {self.collate_in!r}.')
        if self.collate_in == "workers" and not self.count:
            raise ValueError('collate_in="workers" needs num_workers >= 1.')


class Chunk(NamedTuple):
    """Consecutive rows of one lane, and whether the lane goes on, has ended or has failed after them."""

    blocks: list[Block]
    status: int
    error: Exception | None = None


class Buffer:
    """A lane's rows that are read but not yet in a batch.

    Each is kept with its block and its number in that block, which together give the lane's position after it.
    """

    def __init__(self, trailing: Trailing) -> None:
        self._trailing = trailing
        self.rows: deque[tuple[Row, Block, int]] = deque()
        self.status = order.LIVE
        self.error: Exception | None = None

    def add(self, chunk: Chunk) -> None:
        for block in map(self._trailing, chunk.blocks):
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
    return {lane: snapshot.open(lane) for lane in snapshot.lanes}


class Supply:
    """Reads the lanes in the calling process."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.buffers = {lane: Buffer(snapshot.trailing(lane)) for lane in snapshot.lanes}
        self._snapshot = snapshot
        self._cursors: dict[int, Cursor] = {}

    def fill(self, count: int) -> None:
        """Read until each lane has `count` rows in its buffer, or has ended or failed."""
        self._cursors = self._cursors or _open(self._snapshot)
        for lane, buffer in self.buffers.items():
            if lacking := buffer.lacks(count):
                buffer.add(_read_chunk(self._cursors[lane], lacking))

    def close(self) -> None:
        while self._cursors:
            self._cursors.popitem()[1].close()


class WorkerSupply(Supply):
    """Reads the lanes in the workers of a torch DataLoader.

    A worker's message has a chunk of the same size from each of its live lanes, and the DataLoader takes one message
    from each worker in turn. So all lanes fill at the same rate, even if one worker has more lanes than another.
    """

    def __init__(self, snapshot: Snapshot, workers: Workers, first_chunk: int, chunk: int) -> None:
        super().__init__(snapshot)
        self._children = Children(workers.context)
        loader = DataLoader(
            _Lanes(snapshot, first_chunk, chunk),
            batch_size=None,
            collate_fn=bytes,
            num_workers=min(workers.count, len(snapshot.lanes)),
            prefetch_factor=workers.prefetch_factor,
            worker_init_fn=workers.init,
            multiprocessing_context=self._children,
            timeout=workers.timeout,
            generator=torch.Generator(),  # or starting workers would draw from the model's generator
        )
        self._messages: Iterator[bytes] = iter(loader)

    def fill(self, count: int) -> None:
        while any(buffer.lacks(count) for buffer in self.buffers.values()):
            for lane, chunk in wire.loads(next(self._messages)).items():
                self.buffers[lane].add(chunk)

    def close(self) -> None:
        self._children.stop()
        self._messages = iter(())  # torch closes its queues when its iterator is dropped


class _Lanes(IterableDataset[bytes]):
    def __init__(self, snapshot: Snapshot, first_chunk: int, chunk: int) -> None:
        self._snapshot, self._first_chunk, self._chunk = snapshot, first_chunk, chunk

    def __iter__(self) -> Iterator[bytes]:
        ignore_sigterm()  # torch has installed a handler of its own since the process started
        return self._messages()

    def _messages(self) -> Iterator[bytes]:
        worker = get_worker_info()
        assert worker is not None
        own = dict(sorted(self._snapshot.lanes.items())[worker.id :: worker.num_workers])
        cursors, size = _open(replace(self._snapshot, lanes=own)), self._first_chunk
        while cursors:
            chunks = {lane: _read_chunk(cursor, size) for lane, cursor in cursors.items()}
            yield wire.dumps({lane: _portable(chunk) for lane, chunk in chunks.items()})
            cursors = {lane: cursor for lane, cursor in cursors.items() if chunks[lane].status == order.LIVE}
            size = min(2 * size, self._chunk)


def _portable(chunk: Chunk) -> Chunk:
    return chunk if chunk.error is None else chunk._replace(error=portable(chunk.error))
