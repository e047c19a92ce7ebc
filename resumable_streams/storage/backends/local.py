"""Files on a mounted disk."""

import os
from collections.abc import Sequence

from ..settings import Shard, Store
from .base import Entry, Reply
from .timestamped import Timestamped


class Local(Timestamped):
    remote = False

    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._seen: os.stat_result | None = None

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        paths = {url: url.removeprefix("file://") for url in urls}
        return {url: Entry(os.path.getsize(path)) for url, path in paths.items() if os.path.isfile(path)}

    def request(self, start: int, stop: int, reply: Reply) -> None:
        # Opened for each range: nothing stays open across a fork, and a file renamed into place is noticed.
        with open(self.shard.url.removeprefix("file://"), "rb") as file:
            before = os.fstat(file.fileno())  # reading changes the access time
            file.seek(start)
            data = file.read(stop - start)
            after = os.fstat(file.fileno())
        self.check_size(after.st_size)
        if self._seen and _was_written(self._seen, before):
            raise self.replaced()
        self._seen = before
        reply.version = (after.st_ino, after.st_mtime_ns)
        reply.parts.append(data)


def _was_written(old: os.stat_result, new: os.stat_result) -> bool:
    """Whether the times alone show a write, which may lie in bytes that have not been read yet."""
    if new.st_mtime_ns == old.st_mtime_ns:
        return False
    # A write sets the modification and change times and leaves the access time behind. `touch` sets all three.
    return new.st_ino != old.st_ino or new.st_atime_ns < new.st_mtime_ns == new.st_ctime_ns
