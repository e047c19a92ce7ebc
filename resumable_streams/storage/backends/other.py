"""Any fsspec filesystem without a backend of its own, such as Azure or SFTP."""

from collections.abc import Sequence

from ..background import call_with_timeout
from ..settings import Shard, Store
from .base import Entry, Reply
from .filesystems import Details, filesystem_of, forget, measure_by_folder
from .timestamped import Timestamped

_VERSION_KEYS = ("generation", "etag", "ETag", "mtime", "created")


class OtherFilesystem(Timestamped):
    """`cat_file` does not tell which version it has read, so each range is followed by an `info` call."""

    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._fs = filesystem_of(shard.url, store)

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        return measure_by_folder(urls, store, _entry)

    def request(self, start: int, stop: int, reply: Reply) -> None:
        data, details = call_with_timeout(lambda: self._read(start, stop), 4 * self.store.retry.stall)
        self.check_size(details["size"])
        # cat_file returns the whole file when a server ignores Range, so the length is the only proof of a seek.
        if len(data) != stop - start:
            raise ConnectionError
        reply.version = _version_in(details)
        reply.parts.append(data)

    def _read(self, start: int, stop: int) -> tuple[bytes, Details]:
        data = self._fs.cat_file(self.shard.url, start=start, end=stop)
        forget(self._fs, self.shard.url)
        return data, self._fs.info(self.shard.url)


def _entry(details: Details) -> Entry:
    return Entry(details["size"], str(details.get("ETag") or "").strip('"'), version=_version_in(details) or "")


def _version_in(details: Details) -> str | None:
    return next((str(details[key]) for key in _VERSION_KEYS if details.get(key)), None)
