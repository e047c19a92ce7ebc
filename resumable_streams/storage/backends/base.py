"""What every backend does: measure files, and make one attempt at one byte range."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from ...errors import DataChangedError
from ..settings import Shard, Store, redact

T = TypeVar("T")


class Entry(NamedTuple):
    """What a listing tells about a file. States hold a hash of the tag, so a backend must never change its kind."""

    size: int
    tag: str = ""
    head: int | None = None
    """As in `Shard`."""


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

    def __init__(self, shard: Shard, store: Store) -> None:
        self.shard, self.store = shard, store
        self._version: Hashable = None

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        """An entry for each of `urls` that exists. They are distinct, and have one protocol."""
        raise NotImplementedError

    def request(self, start: int, stop: int, reply: Reply) -> None:
        """Ask the storage once. Set the reply's version, then append the bytes as they come."""
        raise NotImplementedError

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        """Append the bytes to `parts`, also those that came before a fault, so that a retry can go on from there."""
        reply = Reply()
        try:
            self.request(start, stop, reply)
        finally:
            if reply.parts:
                self.check_version(start, reply)
                parts += reply.parts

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
