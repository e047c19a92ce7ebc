"""Rows of a rank's lanes, made in this process or in workers. Nothing here decides an order."""

from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from multiprocessing.context import BaseContext
from time import perf_counter
from typing import Any, Literal, NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset, get_worker_info

from ..core.block import Block, Row
from ..core.steering import SavedSteering
from ..state.lazy_ledger import LedgerTracker
from ..state.snapshot import Snapshot
from . import order, wire
from .children import Children, ignore_sigterm, portable
from .lanes import Chunk, Need, OpenLane
from .profile import SEND, Timings

AHEAD_BYTES = 32 << 20
"""The bound on each of a rank's three kinds of read-ahead: rows at hand, workers' messages, and batches made ahead."""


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


HeldRow = tuple[Row, Block, int]
"""A row with its block and its number in that block, which together give the lane's position after it."""


class Buffer:
    """A lane's rows that are read but not yet in a batch."""

    def __init__(self, ledger_tracker: LedgerTracker, capacity: int) -> None:
        self._ledger_tracker, self._capacity = ledger_tracker, capacity
        self.rows: deque[HeldRow] = deque()
        self.status = order.LIVE
        self.error: Exception | None = None
        self.row_bytes = 0
        """The mean size of the last rows that came."""
        self._sizes: deque[tuple[int, int]] = deque()
        """The rows and bytes of each block that is counted in the two sums below."""
        self._counted_rows = self._counted_bytes = 0

    def add(self, chunk: Chunk) -> None:
        before = len(self.rows)
        for block, size in zip(map(self._ledger_tracker, chunk.blocks), chunk.sizes):
            self.rows.extend([(row, block, used) for used, row in enumerate(block.rows, 1)])
            self._sizes.append((len(block.rows), size))
        self.status, self.error = chunk.status, chunk.error
        if added := len(self.rows) - before:
            self._counted_rows += added
            self._counted_bytes += sum(chunk.sizes)
            self.row_bytes = sum(chunk.sizes) // added

    def room(self) -> int:
        """How many more bytes it may hold. A block takes its memory until its last row has gone."""
        while self._sizes and self._counted_rows - self._sizes[0][0] >= len(self.rows):
            rows, size = self._sizes.popleft()
            self._counted_rows, self._counted_bytes = self._counted_rows - rows, self._counted_bytes - size
        return self._capacity - self._counted_bytes

    def is_full(self, least: int) -> bool:
        return self.room() <= 0 and len(self.rows) >= least

    def lacks(self, need: Need) -> bool:
        return self.status == order.LIVE and len(self.rows) < need.most and not self.is_full(need.least)

    def report(self, most: int) -> int:
        return order.report(min(most, len(self.rows)), self.status if len(self.rows) <= most else order.LIVE)


class ChunkRows(NamedTuple):
    """How many rows of each lane a worker's messages have, after the first."""

    step: int
    """Those of one step. The messages grow from this."""
    most: int


RowsByLane = Callable[[], Mapping[int, int]]
"""How many rows of each lane have been in batches that were handed out."""


def _steering_of(snapshot: Snapshot) -> dict[int, SavedSteering]:
    return {number: lane.position["weights"] for number, lane in snapshot.lanes.items()}


class Supply:
    """Reads the lanes in the calling process."""

    def __init__(self, snapshot: Snapshot, timings: Timings, trained: RowsByLane, rows_may_be_changed: bool) -> None:
        self.buffers: dict[int, Buffer] = {}
        self._snapshot, self._timings, self._trained = snapshot, timings, trained
        self._open = partial(OpenLane, rows_may_be_changed=rows_may_be_changed)
        self._lanes: dict[int, OpenLane] = {}
        self._empty_buffers()

    def _empty_buffers(self) -> None:
        capacity = AHEAD_BYTES // max(1, len(self._snapshot.lanes))
        for lane in self._snapshot.lanes:
            self.buffers[lane] = Buffer(self._snapshot.ledger_tracker(lane), capacity)

    def fill(self, needs: Mapping[int, Need]) -> None:
        """Read until each lane's buffer has what is needed of it, or the lane has ended or failed."""
        self._lanes = self._lanes or {lane: self._open(self._snapshot, lane) for lane in self.buffers}
        trained = self._trained()
        for lane, buffer in self.buffers.items():
            if buffer.lacks(need := needs[lane]):
                lacking = Need(need.least - len(buffer.rows), need.most - len(buffer.rows))
                self._lanes[lane].trained_on(trained[lane])
                buffer.add(self._lanes[lane].read(lacking, buffer.room()))

    def go_back(self, snapshot: Snapshot, first: Mapping[int, Need]) -> None:
        """To where the training stands. `snapshot` is that place, with a call of `set_weights`."""
        self._snapshot, steering = snapshot, _steering_of(snapshot)
        self._empty_buffers()
        for number, lane in self._lanes.items():
            lane.trained_on(snapshot.lanes[number].rows)
            lane.go_back(steering[number])

    def expect(self, rows: ChunkRows) -> None:
        """The batch size has changed. Only workers read before they are asked."""

    def collect_times(self) -> None:
        """Bring the timings up to date. Workers send theirs with their rows."""
        for lane in self._lanes.values():
            self._timings.add_lane(lane.meter.take_seconds())

    def close(self) -> None:
        self.collect_times()
        while self._lanes:
            self._lanes.popitem()[1].close()


class WorkerSupply(Supply):
    """Reads the lanes in the workers of a torch DataLoader.

    A worker's message has a chunk of the same size from each of its live lanes, and the DataLoader takes one message
    from each worker in turn. So all lanes fill at the same rate, even if one worker has more lanes than another. Only
    chunks of large rows are cut short, so each request for a message names the lanes that must wait for those.
    """

    def __init__(
        self,
        snapshot: Snapshot,
        timings: Timings,
        trained: RowsByLane,
        workers: Workers,
        first: Mapping[int, Need],
        rows: ChunkRows,
    ) -> None:
        """`first` has each lane's rows in the first message."""
        super().__init__(snapshot, timings, trained, rows_may_be_changed=False)
        self._children, self._requests = Children(workers.context), _Requests(self.buffers, trained, first, rows)
        self._receivers = {lane: wire.Receiver() for lane in snapshot.lanes}
        loader = DataLoader(
            _Lanes(snapshot, workers.prefetch_factor),
            batch_size=None,
            sampler=self._requests,
            collate_fn=bytes,
            num_workers=min(workers.count, len(snapshot.lanes)),
            prefetch_factor=workers.prefetch_factor,
            worker_init_fn=workers.init,
            multiprocessing_context=self._children,
            timeout=workers.timeout,
            generator=torch.Generator(),  # or starting workers would draw from the model's generator
        )
        self._messages: Iterator[bytes] = iter(loader)

    def fill(self, needs: Mapping[int, Need]) -> None:
        self._requests.needs = needs
        while any(buffer.lacks(needs[lane]) for lane, buffer in self.buffers.items()):
            message, start = self._next_message(needs), perf_counter()
            if not message.endswith(self._requests.start.stamp):
                continue
            chunks, times, sending_seconds = wire.loads(message)
            for lane, sent in chunks.items():
                self.buffers[lane].add(sent.chunk(self._receivers[lane]))
            self._timings.add_lane(times)
            self._timings.add(SEND, sending_seconds + perf_counter() - start)

    def go_back(self, snapshot: Snapshot, first: Mapping[int, Need]) -> None:
        """The messages that are under way are dropped when they come."""
        super().go_back(snapshot, first)
        self._requests.start = _Start(self._requests.start.number + 1, first, _steering_of(snapshot))

    def _next_message(self, needs: Mapping[int, Need]) -> bytes:
        try:
            return next(self._messages)
        except RuntimeError as error:
            if not str(error).startswith("DataLoader timed out"):
                raise
            lanes = [lane for lane, buffer in self.buffers.items() if buffer.lacks(needs[lane])]
            raise RuntimeError(
                f"{error}, while the lanes {lanes} owed rows. A lane that is silent for a minute is named in the log, "
                "with its file and stage. If it is only slow, raise timeout=."
            ) from None

    def expect(self, rows: ChunkRows) -> None:
        self._requests.rows = rows

    def close(self) -> None:
        self._children.stop()
        self._messages = iter(())  # torch closes its queues when its iterator is dropped


class _Start(NamedTuple):
    """The first, or one after a call of `set_weights`."""

    number: int
    needs: Mapping[int, Need]
    """Each lane's rows in the first message."""
    steering: Mapping[int, SavedSteering]

    @property
    def stamp(self) -> bytes:
        """It ends each message, so that one from before a call need not be unpickled."""
        return self.number.to_bytes(8, "big")


class _Request(NamedTuple):
    left_out: Collection[int]
    """Lanes."""
    rows: ChunkRows
    trained: Mapping[int, int]
    start: _Start


class _Requests:
    """The DataLoader's sampler. It runs in the parent, and each "index" is a request for a message."""

    def __init__(
        self, buffers: Mapping[int, Buffer], trained: RowsByLane, needs: Mapping[int, Need], rows: ChunkRows
    ) -> None:
        self._buffers, self._trained, self.needs, self.rows = buffers, trained, needs, rows
        self.start = _Start(0, needs, {})

    def __iter__(self) -> Iterator[_Request]:
        while True:
            full = {lane for lane, buffer in self._buffers.items() if buffer.is_full(self.needs[lane].least)}
            yield _Request(full, self.rows, self._trained(), self.start)


class _SentChunk(NamedTuple):
    """The positions travel apart from the rows, so that their windows are sent only once."""

    contents: list[tuple[list[Row], Any]]
    """Each block's rows and ledger updates."""
    positions: wire.Packet
    sizes: list[int]
    status: int
    error: Exception | None

    @classmethod
    def of(cls, chunk: Chunk, sender: wire.Sender) -> "_SentChunk":
        contents = [(wire.by_column(block.rows), block.origins) for block in chunk.blocks]
        positions = sender.pack([block[2:] for block in chunk.blocks])
        return cls(contents, positions, chunk.sizes, chunk.status, chunk.error and portable(chunk.error))

    def chunk(self, receiver: wire.Receiver) -> Chunk:
        blocks = [Block(*content, *ends) for content, ends in zip(self.contents, receiver.unpack(self.positions))]
        return Chunk(blocks, self.sizes, self.status, self.error)


class _Lanes(Dataset[bytes]):
    """A worker's copy reads that worker's lanes, and answers each request with their next rows."""

    def __init__(self, snapshot: Snapshot, prefetch_factor: int) -> None:
        self._snapshot, self._prefetch_factor = snapshot, prefetch_factor
        self._room = AHEAD_BYTES // (len(snapshot.lanes) * prefetch_factor)
        self._most, self._start = 0, -1
        self._lanes: dict[int, OpenLane] = {}
        self._sending_seconds = 0.0
        """What the last message took to pack, which the next one tells."""
        self._senders: dict[int, wire.Sender] = {}

    def __getitem__(self, request: _Request) -> bytes:
        left_out, rows, trained, start = request
        self._lanes = self._lanes or self._own_lanes()
        for number, lane in self._lanes.items():
            lane.trained_on(trained[number])
            if start.number != self._start and start.steering:
                lane.go_back(start.steering[number])
        if start.number != self._start:
            self._most, self._start = 0, start.number
            self._senders = {lane: wire.Sender() for lane in self._lanes}
            needs = {lane: need for lane in self._lanes if (need := start.needs[lane]).most}
        else:
            self._most = min(2 * max(self._most, rows.step), rows.most)
            # However large the rows are, the messages that are under way hold the next step.
            need = Need(-(-rows.step // self._prefetch_factor), self._most)
            needs = {number: need for number, lane in self._lanes.items() if lane.is_live and number not in left_out}
        chunks = {lane: self._lanes[lane].read(need, self._room) for lane, need in needs.items()}
        return self._message(chunks) + start.stamp

    def _message(self, chunks: Mapping[int, Chunk]) -> bytes:
        start = perf_counter()
        sent = {lane: _SentChunk.of(chunk, self._senders[lane]) for lane, chunk in chunks.items()}
        times = [each for lane in chunks for each in self._lanes[lane].meter.take_seconds()]
        message = wire.dumps((sent, times, self._sending_seconds))
        self._sending_seconds = perf_counter() - start
        return message

    def _own_lanes(self) -> dict[int, OpenLane]:
        ignore_sigterm()  # torch has installed a handler of its own since the process started
        worker = get_worker_info()
        assert worker is not None
        own = sorted(self._snapshot.lanes)[worker.id :: worker.num_workers]
        return {number: OpenLane(self._snapshot, number, rows_may_be_changed=False) for number in own}
