"""What every backend does: measure files, and make one attempt at one byte range."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple, TypeVar

from ...errors import DataChangedError
from ..cache import BLOCK, Cache
from ..settings import Shard, Store, redact

T = TypeVar("T")


class Entry(NamedTuple):
    """What a listing tells about a file. States hold a hash of the tag, so a backend must never change its kind."""

    size: int
    tag: str = ""
    head: int | None = None
    version: str = ""
    """These two are as in `Shard`."""


@dataclass
class Reply:
    """What one request has brought so far."""

    version: Hashable = None
    """Whatever the storage changes when the file is written. None if the reply does not say."""
    parts: list[bytes] = field(default_factory=list)


class Backend:
    """Reads ranges of one version of one file. Several threads may fetch at once."""

    remote = True
    seeks = True
    versions_are_hashes = False
    """Whether a version tells the content by itself, whatever the file's URL."""

    def __init__(self, shard: Shard, store: Store) -> None:
        self.shard, self.store = shard, store
        self._version: Hashable = None
        self.cache = store.cache if shard.version else None
        """None too once the file has shown another version than its listing."""

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        """An entry for each of `urls` that exists. They are distinct, and have one protocol."""
        raise NotImplementedError

    def request(self, start: int, stop: int, reply: Reply) -> None:
        """Ask the storage once. Set the reply's version, then append the bytes as they come."""
        raise NotImplementedError

    def fetch(self, start: int, stop: int, parts: list[bytes], *, is_retry: bool = False) -> None:
        """Append the bytes to `parts`, also those that came before a fault, so that a retry can go on from there."""
        # A retry asks only for what is missing, since a connection that breaks often may never bring a whole block.
        if self.cache and not is_retry:
            self._fetch_blocks(self.cache, start, stop, parts)
        else:
            self._fetch(start, stop, parts)

    def _fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        reply = Reply()
        try:
            self.request(start, stop, reply)
        finally:
            if reply.parts:
                self.check_version(start, reply)
                if reply.version != self.shard.version:
                    self.cache = None
                parts += reply.parts

    def _fetch_blocks(self, cache: Cache, start: int, stop: int, parts: list[bytes]) -> None:
        """Each run of blocks that the cache lacks takes one request."""
        shard, edges = self.shard, range(start - start % BLOCK, stop, BLOCK)
        file = f"{'' if self.versions_are_hashes else shard.url} {shard.version} {shard.size}"
        blocks = [(edge, cache.get(f"{file} {edge}")) for edge in edges]
        for is_missing, run in groupby(blocks, lambda block: block[1] is None):
            own, found = zip(*run)
            low, high, got = own[0], min(shard.size, own[-1] + BLOCK), list[bytes]()
            try:
                if is_missing or not self.cache:
                    self._fetch(low, high, got)
                else:
                    self.check_version(low, reply := Reply(shard.version, list(found)))
                    got = reply.parts
            finally:
                data = b"".join(got)
                parts.append(data[max(0, start - low) : stop - low])
            if len(data) < high - low:
                raise ConnectionError
            for edge in own if is_missing and self.cache else ():
                cache.put(f"{file} {edge}", memoryview(data)[edge - low : edge - low + BLOCK])

    def check_version(self, start: int, reply: Reply) -> None:
        """Refuse bytes that belong to another version of the file than those before them."""
        self._version = self._version or reply.version
        if reply.version not in (None, self._version):
            raise self.replaced()

    def check_size(self, size: int | None) -> None:
        if size is not None and size != self.shard.size:
            raise self.changed(f"had {self.shard.size:,} bytes when the stream was made and has {size:,} now")

    def close(self) -> None:
        pass

    def replaced(self) -> DataChangedError:
        return self.changed("was replaced while it was being read")

    def changed(self, how: str) -> DataChangedError:
        return DataChangedError(
            f"{redact(self.shard.url)} {how}. Restore the file and resume, or resume with "
            'allow={"files"} to go on with the files as they are.'
        )


def grouped(urls: Iterable[str], key: Callable[[str], T]) -> dict[T, list[str]]:
    groups: dict[T, list[str]] = {}
    for url in urls:
        groups.setdefault(key(url), []).append(url)
    return groups


def measure_in_parallel(measure: Callable[[T], dict[str, Entry]], jobs: Iterable[T]) -> dict[str, Entry]:
    with ThreadPoolExecutor(16) as pool:
        return {url: entry for entries in pool.map(measure, jobs) for url, entry in entries.items()}
