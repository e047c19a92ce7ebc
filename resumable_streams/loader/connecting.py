"""Setting up a gloo group among ranks that share a store.

`dist.new_group` will not do: every rank of the job must call it, and one rank cannot close the group by itself.
"""

import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from datetime import timedelta

import torch.distributed as dist

from ..errors import ResumableError
from .private_sockets import closed_in_forks

REASON = "reason"
"""The store's key under which the first rank to fail or leave says why."""


def meet(store: dist.Store, rank: int, size: int, timeout: float) -> dist.Store:
    """Wait for all ranks, and return a part of `store` that nothing has used before.

    torchrun keeps its store when it restarts a job, so any key may be left from an attempt that crashed. Each rank
    therefore posts a new random token, and rank 0 answers under that token with a new random prefix.
    """
    token = secrets.token_hex(8)
    if rank:
        store.set(f"token/{rank}", token)
        _wait_until(lambda: store.check([f"answer/{token}"]), timeout)
        fresh = dist.PrefixStore(store.get(f"answer/{token}").decode(), store)
        fresh.set(f"joined/{rank}", "1")
    else:
        fresh, absent, answered = dist.PrefixStore(token, store), set(range(1, size)), set()

        def all_have_joined() -> bool:
            for other in sorted(absent):
                if fresh.check([f"joined/{other}"]):
                    absent.remove(other)
                elif store.check([f"token/{other}"]) and (theirs := store.get(f"token/{other}")) not in answered:
                    answered.add(theirs)
                    store.set(f"answer/{theirs.decode()}", token)
            return not absent

        _wait_until(all_have_joined, timeout)
        fresh.set("met", "1")
    _wait_until(lambda: fresh.check(["met"]), timeout)
    return fresh


def open_group(store: dist.Store, rank: int, size: int, timeout: float) -> dist.ProcessGroupGloo:
    """Connect ranks that have met. If one cannot, all raise its error."""

    def make(prefix: str, rank: int, size: int) -> dist.ProcessGroupGloo:
        return dist.ProcessGroupGloo(dist.PrefixStore(prefix, store), rank, size, timedelta(seconds=timeout))

    # All ranks are here, so a long wait means that packets are dropped. Each rank connects to every other.
    limit = min(timeout, 60 + size)
    try:
        # A rank without a usable interface never posts its address, and gloo's wait for that would block the store.
        # A group of one finds this out first.
        _on_all_ranks(store, "interface", size, limit, lambda: make(f"alone/{rank}", 0, 1))
        with closed_in_forks():
            return _on_all_ranks(store, "connected", size, limit, lambda: make("gloo", rank, size))
    except (RuntimeError, ValueError, TimeoutError) as error:
        reason = (
            f"Rank {rank} could not set up the loader's gloo group: {str(error).rstrip('.')}. gloo needs a network "
            "interface on which all nodes reach each other, even where NCCL works. Name it in GLOO_SOCKET_IFNAME on "
            "every node, as in GLOO_SOCKET_IFNAME=eth0."
        )
    with suppress(RuntimeError):  # the store may have gone with its host
        reason = store.compare_set(REASON, "", reason).decode()
    raise ResumableError(reason)


def _on_all_ranks(
    store: dist.Store, stage: str, size: int, limit: float, make: Callable[[], dist.ProcessGroupGloo]
) -> dist.ProcessGroupGloo:
    """Return the group once every rank has made its own. gloo cannot be interrupted, so it waits on a thread."""
    made: Future[dist.ProcessGroupGloo] = Future()

    def run() -> None:
        try:
            made.set_result(make())
        except Exception as error:
            made.set_exception(error)

    def unless_a_rank_failed(is_done: Callable[[], bool]) -> bool:
        if is_done():
            return True
        if store.check([REASON]):
            raise ResumableError(store.get(REASON).decode())
        return False

    threading.Thread(target=run, daemon=True).start()
    _wait_until(lambda: unless_a_rank_failed(made.done), limit)
    group = made.result()
    store.add(stage, 1)
    _wait_until(lambda: unless_a_rank_failed(lambda: store.add(stage, 0) == size), limit)
    return group


def _wait_until(condition: Callable[[], bool], timeout: float) -> None:
    start = time.monotonic()
    while not condition():
        waited = time.monotonic() - start
        if waited > timeout:
            raise TimeoutError(f"timed out after {timeout:g} s")
        time.sleep(min(0.001 + waited / 10, 0.5))  # quick when all are here, and light on the store when one is late
