"""How ranks talk: over a gloo group of their own, which works beside NCCL and can be closed to end a wait."""

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray

from ..core.plan import Plan
from ..core.process_group import shared_store
from ..core.ramp import Ramp
from ..errors import ResumableError
from ..state.snapshot import Snapshot
from . import wire
from .connecting import REASON, meet, open_group

_OPERATIONS = ("iterate", "save", "skip", "gather_state", "resize", "set_weights")
_NOTE = "note"
_T = TypeVar("_T")


class Tag(NamedTuple):
    """What all ranks must have in common at a collective call."""

    operation: str
    plan: Plan
    batch_size: int
    ramp: int
    """A digest of all sizes."""
    epoch: int
    rows: int

    @classmethod
    def of(cls, operation: str, snapshot: Snapshot, ramp: Ramp, rows: int | None = None) -> "Tag":
        ramp, rows = ramp.in_epoch(snapshot.epoch), snapshot.rows if rows is None else rows
        return cls(operation, snapshot.plan, ramp.size_at(rows), ramp.digest, snapshot.epoch, rows)


def members_of(group: "dist.ProcessGroup | Sequence[int] | None") -> list[int]:
    if isinstance(group, Sequence):
        return list(group)
    return dist.get_process_group_ranks(group or dist.group.WORLD)


class NoPeers:
    """Stands in for `Peers` in a process that has no other ranks to talk to."""

    rank, size = 0, 1

    def connect(self) -> None:
        pass

    def gather(self, tag: Tag, value: object) -> list[Any]:
        return [value]

    def exchange(self, outgoing: Mapping[int, _T]) -> dict[int, _T]:
        return dict(outgoing)

    def post(self, note: str) -> None:
        pass

    def posted(self) -> str | None:
        return None

    def close(self, reason: str, *, failed: bool) -> None:
        pass


class Peers(NoPeers):
    """The ranks that share one loader. `rank` and `size` count within them, not within the whole job."""

    def __init__(self, group: "dist.ProcessGroup | Sequence[int] | None", timeout: float) -> None:
        self._members = members_of(group)
        if dist.get_rank() not in self._members:
            raise ValueError(f"group must have this process's rank, {dist.get_rank()}, and is {self._members}.")
        self.rank, self.size, self._timeout = self._members.index(dist.get_rank()), len(self._members), timeout
        self._group: Any = None
        self._store: dist.Store | None = None
        self._failure: str | None = None
        self._gathers = 0
        """On this connection."""

    def connect(self) -> None:
        if self._failure:
            raise ResumableError(f"The ranks have lost each other: {self._failure} state_dict() still works on each.")
        if self._group is None:
            name = f"resumable_streams/{hash(tuple(self._members))}"
            shared = dist.PrefixStore(name, shared_store())
            self._store = self._guarded(lambda: meet(shared, self.rank, self.size, self._timeout))
            self._group, self._gathers = open_group(self._store, self.rank, self.size, self._timeout), 0

    def gather(self, tag: Tag, value: object) -> list[Any]:
        """Returns every rank's `value`. Raises on all ranks if their tags differ."""
        self.connect()
        data = wire.dumps(value)
        mine = [_OPERATIONS.index(tag.operation), int(tag.plan.fingerprint, 16) >> 1, *tag[2:], len(data)]
        headers = np.frombuffer(b"".join(self._all_gather(np.array(mine, np.int64).tobytes())), np.int64).reshape(
            self.size, -1
        )
        if len(others := np.flatnonzero((headers[:, :-1] != headers[0, :-1]).any(axis=1))):
            raise ResumableError(self._mismatch(tag, headers, int(others[0])))
        self._gathers += 1
        return [wire.loads(each) for each in self._all_gather(data.ljust(headers[:, -1].max()))]

    def post(self, note: str) -> None:
        """Leave a note for the ranks that have not come to the next `gather`."""
        if (store := self._store) is not None:
            self._guarded(lambda: store.set(_NOTE, f"{self._gathers} {note}"))

    def posted(self) -> str | None:
        """The note of a rank that waits for this one. Any thread may ask."""
        with contextlib.suppress(RuntimeError):  # the store may have gone with its host
            if (store := self._store) is not None and store.check([_NOTE]):
                gathers, _, note = store.get(_NOTE).decode().partition(" ")
                return note if int(gathers) == self._gathers else None
        return None

    def _mismatch(self, tag: Tag, headers: NDArray[np.int64], other: int) -> str:
        (operation, plan, batch_size, _, *place, _), theirs = headers[0].tolist(), headers[other].tolist()
        if "resize" in (_OPERATIONS[operation], _OPERATIONS[theirs[0]]):
            return (
                f"Rank 0 has batch_size={batch_size} at row {place[-1]:,} and rank {other} has {theirs[2]} at row "
                f"{theirs[-2]:,}. Set the same on all ranks, between the same two steps."
            )
        if operation != theirs[0]:
            calls = f"Rank 0 called {_OPERATIONS[operation]} while rank {other} called {_OPERATIONS[theirs[0]]}"
            return f"{calls}. These calls are collective: make them on every rank."
        if plan != theirs[1]:
            summary = {
                "lanes": tag.plan.lanes,
                "seed": tag.plan.seed,
                "features": tag.plan.features,
                "the hash of the excluded rows": tag.plan.excluded,
                **tag.plan.description,
            }
            plans = self.exchange(dict.fromkeys(range(self.size), summary) if self.rank in (0, other) else {})
            return f"Ranks 0 and {other} have different pipelines: {_difference(plans[0], plans[other])}."
        if place != theirs[4:-1]:
            places = f"Rank 0 is at [epoch, row] = {place} and rank {other} at {theirs[4:-1]}"
            return f"{places}. Load the same checkpoint on all."
        if batch_size != theirs[2]:
            return f"Rank 0 has batch_size={batch_size} and rank {other} has {theirs[2]}. Use the same on all."
        return f"Ranks 0 and {other} have different mappings as batch_size. Use the same on all."

    def _all_gather(self, data: bytes) -> list[bytes]:
        mine = torch.frombuffer(bytearray(data), dtype=torch.uint8)
        gathered = torch.empty(self.size, len(data), dtype=torch.uint8, device="cpu")
        self._guarded(lambda: self._group.allgather([list(gathered)], [mine]).wait())
        return [row.tobytes() for row in gathered.numpy()]

    def exchange(self, outgoing: Mapping[int, _T]) -> dict[int, _T]:
        """Send a value to some ranks, and get what was sent here. Call it after `gather`, which checks the tags."""
        parts = [wire.dumps(outgoing[rank]) if rank in outgoing else b"" for rank in range(self.size)]
        sizes = torch.tensor([len(part) for part in parts], device="cpu")
        incoming = torch.empty(self.size, dtype=torch.int64, device="cpu")
        self._guarded(lambda: self._group.alltoall_base(incoming, sizes, [], []).wait())
        sent = torch.from_numpy(np.frombuffer(bytearray().join(parts), np.uint8))
        received = torch.empty(int(incoming.sum()), dtype=torch.uint8, device="cpu")
        self._guarded(lambda: self._group.alltoall_base(received, sent, incoming.tolist(), sizes.tolist()).wait())
        pieces = received.split(incoming.tolist())
        return {rank: wire.loads(piece.numpy().data) for rank, piece in enumerate(pieces) if len(piece)}

    def _guarded(self, call: Callable[[], _T]) -> _T:
        """Run a call that waits for other ranks, and explain its failure."""
        try:
            return call()
        except (RuntimeError, TimeoutError) as error:
            if "DataLoader worker" in str(error):  # raised by torch's signal handler, wherever this thread is
                raise
            text = str(error)
        cause = "Another rank has exited or was killed; see its log."
        if "timed out" in text.lower() or "timeout" in text.lower():
            cause = (
                f"Not every rank came within {self._timeout:g} s. Iteration and save() are collective: one rank may "
                "have left the loop early, or called one of them alone. If a rank is only slow, raise timeout=."
            )
        with contextlib.suppress(RuntimeError):  # the store may have gone with its host
            if self._store is not None and self._store.check([REASON]):
                cause = self._store.get(REASON).decode()
        self.close(cause, failed=True)
        raise ResumableError(f"Rank {self.rank} cannot go on. {cause}")

    def close(self, reason: str, *, failed: bool) -> None:
        """Dropping the group closes its sockets, so ranks that wait for this one fail at once, and find the reason."""
        if self._store is not None:
            with contextlib.suppress(RuntimeError):
                self._store.compare_set(REASON, "", reason)
        self._group = self._store = None
        self._failure = self._failure or (reason if failed else None)


def _difference(a: object, b: object, path: str = "") -> str | None:
    """Describe the first place at which two JSON values differ."""
    if isinstance(a, list) and isinstance(b, list):
        a, b = dict(enumerate(a)), dict(enumerate(b))
    if not (isinstance(a, dict) and isinstance(b, dict)):
        return None if a == b else f"{path} is {a!r:.100} and {b!r:.100}"
    prefix = f"{a['kind']} " if "kind" in a else f"{path} "
    found = (_difference(a.get(key), b.get(key), f"{prefix}{key}") for key in {**a, **b} if key != "root")
    return next(filter(None, found), None)
