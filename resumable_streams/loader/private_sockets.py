"""Keeping the ranks' sockets out of forked processes.

Ranks learn of a failure when the failed rank's sockets close. A forked process, such as an evaluation loader's
worker, inherits the sockets and would hold them open, so the other ranks would wait for their whole timeout.
"""

import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple


class _Socket(NamedTuple):
    descriptor: int
    inode: int
    """Tells the socket from a later file that is given the same descriptor."""


_private: set[_Socket] = set()


@contextmanager
def closed_in_forks() -> Iterator[None]:
    """Sockets that are opened inside this block are not inherited by processes that are forked later."""
    before = _open_sockets()
    yield
    after = _open_sockets()
    _private.intersection_update(after)
    _private.update(after - before)


def _open_sockets() -> set[_Socket]:
    return _sockets_among(map(int, os.listdir("/dev/fd"))) if os.path.isdir("/dev/fd") else set()


def _sockets_among(descriptors: Iterable[int]) -> set[_Socket]:
    sockets = set()
    for descriptor in descriptors:
        with suppress(OSError):  # it has been closed
            status = os.fstat(descriptor)
            if stat.S_ISSOCK(status.st_mode):
                sockets.add(_Socket(descriptor, status.st_ino))
    return sockets


def _drop_private_sockets() -> None:
    for socket in _private & _sockets_among(each.descriptor for each in _private):
        # The number stays taken, because the child's copy of the group may still close it.
        null = os.open(os.devnull, os.O_RDWR)
        os.dup2(null, socket.descriptor, inheritable=False)
        os.close(null)
    _private.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_drop_private_sockets)
