"""Noticing that ranks have built different pipelines, when no ResumableLoader is there to compare them.

Each rank reads only its own lanes of the pipeline. So with `ds.shard(2, rank)` or `shuffle(seed=rank)`, rows are lost.
Ranks post a fingerprint in the process group's store, and compare it with those that are there. Nobody waits, since a
stream may be iterated on one rank alone; so at least the later of two ranks notices.
"""

import inspect
import os
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from weakref import WeakSet

import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..core.plan import Plan, digest
from ..core.process_group import in_process_group, shared_store
from ..errors import ResumableError

_PACKAGE = str(Path(__file__).parents[1])
_CALLERS = 4
_STARTED = time.time()  # torchrun keeps its store across restarts, so older posts may be from an earlier attempt
_made: Counter[str] = Counter()
_unconfirmed: "WeakSet[Agreement]" = WeakSet()


class Agreement:
    def __init__(self, plan: Plan, lanes: int | None, place: tuple[int, int] | None) -> None:
        # Streams correspond when the same lines of the user's code made them. One that only rank 0 makes has no match.
        _made[callers := _callers()] += 1
        self._key, self._place = f"pipeline/{callers}/{_made[callers]}", place
        self._plan, self._lanes = plan, lanes
        self._other_rank: int | None = None
        _unconfirmed.add(self)
        self.compare()

    def compare(self) -> None:
        if self not in _unconfirmed or get_worker_info() or not in_process_group():
            return
        rank, size = dist.get_rank(), dist.get_world_size()
        if size == 1 or self._place not in (None, (rank, size)):  # the user has said that these ranks are not peers
            _unconfirmed.discard(self)
            return
        store, own, answers = shared_store(), digest([self._plan.fingerprint, self._lanes]), []
        store.set(f"{self._key}/{rank}", f"{own} {time.time()}")
        for other in sorted({0, (rank - 1) % size, (rank + 1) % size} - {rank}):
            key = f"{self._key}/{other}"
            theirs, posted = store.get(key).decode().split() if store.check([key]) else ("", "0")
            answers.append(is_fresh := float(posted) >= _STARTED)
            if is_fresh and theirs != own:
                self._other_rank = other
        if all(answers):
            _unconfirmed.discard(self)

    def __getstate__(self) -> dict[str, object]:
        """A copy keeps the answer, and compares no more."""
        return {"_other_rank": self._other_rank}

    def refuse_difference(self) -> None:
        self.compare()
        if self._other_rank is not None:
            raise ResumableError(
                f"This rank and rank {self._other_rank} have different pipelines, so rows would be lost. The stream "
                "divides the data among the ranks itself: build it alike on all, without shard(..., rank) or a seed "
                "that depends on the rank. If each rank is to read all of its own stream, pass rank=0, world_size=1."
            )


def _callers() -> str:
    frame = inspect.currentframe()
    lines: list[str] = []
    while frame and len(lines) < _CALLERS:
        if not frame.f_code.co_filename.startswith(_PACKAGE + os.sep):
            lines.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}")
        frame = frame.f_back
    return digest(lines)


def _compare_before_fork() -> None:
    """Workers cannot use the store, so they inherit the answer."""
    for agreement in list(_unconfirmed):
        with suppress(RuntimeError):  # the store has gone with its host
            agreement.compare()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_compare_before_fork)
