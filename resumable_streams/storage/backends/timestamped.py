"""Telling a rewrite from a `touch`, on storage whose versions are made from modification times."""

import threading
from collections.abc import Hashable
from typing import NamedTuple

import xxhash

from ...errors import logger
from ..settings import Shard, Store, redact
from .base import Backend, Reply

_SAMPLES_AT_EACH_END = 4
_SAMPLE_BYTES = 1 << 20
_TRIES_FOR_A_VERSION = 8


class _Sample(NamedTuple):
    start: int
    stop: int
    digest: int


class Timestamped(Backend):
    """Accepts a new version of the file if it still has the bytes of the first and the latest ranges read.

    The first ranges hold a header or footer. The latest ones differ after any edit that moves the rows before them,
    which is the kind that would lose or repeat rows.
    """

    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._accepted: set[Hashable] = set()
        self._samples: list[_Sample] = []
        self._lock = threading.Lock()

    def check_version(self, start: int, reply: Reply) -> None:
        if reply.version is None:
            return
        data = b"".join(reply.parts)
        reply.parts, stop = [data], start + len(data)
        tail = memoryview(data)[-_SAMPLE_BYTES:]
        sample = _Sample(stop - len(tail), stop, xxhash.xxh3_64_intdigest(tail))
        with self._lock:
            if self._accepted and reply.version not in self._accepted:
                self._compare_samples()
            self._accepted.add(reply.version)
            self._samples.append(sample)
            del self._samples[_SAMPLES_AT_EACH_END:-_SAMPLES_AT_EACH_END]

    def _compare_samples(self) -> None:
        if any(self._new_digest(sample) != sample.digest for sample in self._samples):
            raise self.replaced()
        logger.warning(
            "%s has a new modification time or ETag. Its size and the bytes compared are the same, so reading goes on.",
            redact(self.shard.url),
        )

    def _new_digest(self, sample: _Sample) -> int:
        # Mirrors behind one address each have a time of their own, and the next reply may come from any of them.
        for _ in range(_TRIES_FOR_A_VERSION):
            self.request(sample.start, sample.stop, reply := Reply())
            data = b"".join(reply.parts)
            if reply.version not in self._accepted and len(data) == sample.stop - sample.start:
                return xxhash.xxh3_64_intdigest(data)
        raise ConnectionError
