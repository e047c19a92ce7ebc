"""What a process keeps of the files that it enters again and again, as under a shuffle by slices."""

import os
import threading
import weakref
from collections import OrderedDict

from .backends import backend_for
from .settings import Shard, Store, protocol_of

MOST_BYTES = 128 << 20
"""For all sources of a process."""
_BYTES_OF_ANY = 4 << 10


class KnownFile:
    """Its backend notices a file that is replaced between two visits, so what is kept here stays true."""

    def __init__(self, shard: Shard, store: Store) -> None:
        self.backend = backend_for(protocol_of(shard.url))(shard, store)
        self.head = b""
        self.footer: object = None
        """As its reader has parsed it."""
        self.size = _BYTES_OF_ANY
        self.lock = threading.Lock()
        """So that only one thread fetches the head or the footer."""
        self.is_cached = True

    def keep_footer(self, footer: object, size: int) -> None:
        with _cache.lock:
            self.footer, self.size = footer, self.size + size
            _cache.size += size * self.is_cached
            _cache.trim()


class KnownFiles:
    """Those of one listing. They are forgotten with this object, or when the process has too many."""

    def __init__(self) -> None:
        self._token = object()
        weakref.finalize(self, _cache.dropped.append, self._token)

    def of(self, shard: Shard, store: Store) -> KnownFile:
        key = (self._token, shard.url)
        with _cache.lock:
            if known := _cache.files.get(key):
                _cache.files.move_to_end(key)
                return known
        made = KnownFile(shard, store)
        with _cache.lock:
            known = _cache.files.setdefault(key, made)
            _cache.size += made.size * (known is made)
            _cache.trim()
        return known

    def __reduce__(self) -> tuple[object, ...]:
        return KnownFiles, ()


class _Cache:
    def __init__(self) -> None:
        self.dropped: list[object] = []
        """Tokens. The garbage collector can run on a thread that holds the lock, so it only notes them."""
        self.reset()

    def reset(self) -> None:
        self.files: OrderedDict[tuple[object, str], KnownFile] = OrderedDict()
        self.size, self.lock = 0, threading.Lock()

    def trim(self) -> None:
        if dropped := {self.dropped.pop() for _ in range(len(self.dropped))}:
            for key in [key for key in self.files if key[0] in dropped]:
                self._remove(key)
        while self.size > MOST_BYTES:
            self._remove(next(iter(self.files)))

    def _remove(self, key: tuple[object, str]) -> None:
        known = self.files.pop(key)
        self.size, known.is_cached = self.size - known.size, False


_cache = _Cache()

if hasattr(os, "register_at_fork"):  # a backend belongs to its process
    os.register_at_fork(after_in_child=_cache.reset)
