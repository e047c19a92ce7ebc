"""One attempt at one byte range, on the local disk, on S3 or on any other fsspec filesystem."""

import asyncio
import os
import threading
from collections.abc import Mapping
from typing import Any

import fsspec
import fsspec.asyn

from ..errors import DataChangedError
from .background import Task
from .settings import Shard, Store, protocol_of, redact

_filesystems: dict[tuple[int, str, str], Any] = {}
_inherited: list[Any] = []
_locks: dict[int, threading.Lock] = {}
_with_own_loop = {os.getpid()}


def own_event_loop() -> None:
    """Older fsspec keeps its parent's event loop after a fork, whose thread is gone."""
    if os.getpid() not in _with_own_loop:
        _with_own_loop.add(os.getpid())
        fsspec.asyn.reset_lock()


def filesystem(protocol: str, options: Mapping[str, Any]) -> Any:
    """This process's own filesystem: one inherited through a fork raises or hangs."""
    pid = os.getpid()
    key = (pid, protocol, repr(options))
    with _locks.setdefault(pid, threading.Lock()):
        if key not in _filesystems:
            kind = fsspec.get_filesystem_class(protocol)
            own_event_loop()
            # Collecting an inherited session would take its sockets out of the event loop that the parent still uses.
            _inherited.extend(kind._cache.values())
            _filesystems[key] = kind(**{**options, "skip_instance_cache": True})
        return _filesystems[key]


class Backend:
    """Reads ranges of one version of one file."""

    remote = True
    seeks = True

    def __init__(self, shard: Shard, store: Store) -> None:
        self.shard, self.store = shard, store
        self._version: object = None

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        """Append the bytes to `parts` as they come, so that a retry can go on from the byte reached."""
        raise NotImplementedError

    def close(self) -> None:
        pass

    def _check(self, size: int | None, version: object) -> None:
        if size is not None and size != self.shard.size:
            raise self.changed(f"had {self.shard.size:,} bytes when the stream was made and has {size:,} now")
        if self._version is None:
            self._version = version
        elif version is not None and version != self._version:
            raise self.changed("was replaced while it was being read")

    def changed(self, how: str) -> DataChangedError:
        return DataChangedError(
            f"{redact(self.shard.url)} {how}. Restore the file and resume, or resume with "
            'allow={"files"} to go on with the files as they are.'
        )


class Local(Backend):
    remote = False

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        # Opened for each range: nothing stays open across a fork, and a file renamed into place is noticed.
        with open(self.shard.url.removeprefix("file://"), "rb") as file:
            file.seek(start)
            data = file.read(stop - start)
            status = os.fstat(file.fileno())
        self._check(status.st_size, status.st_mtime_ns)
        parts.append(data)


class Fsspec(Backend):
    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        protocol = protocol_of(shard.url)
        self.fs = filesystem(protocol, store.options.get(protocol, {}))

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        data, info = Task(lambda: self._read(start, stop)).result(4 * self.store.retry.stall)
        versions = [info[key] for key in ("etag", "ETag", "generation", "mtime", "created") if key in info]
        self._check(info["size"], versions[0] if versions else None)
        # cat_file returns the whole file when a server ignores Range, so the length is the only proof of a seek.
        if len(data) != stop - start:
            raise ConnectionError
        parts.append(data)

    def _read(self, start: int, stop: int) -> tuple[bytes, dict[str, Any]]:
        data = self.fs.cat_file(self.shard.url, start=start, end=stop)
        self.fs.invalidate_cache(self.shard.url)
        return data, self.fs.info(self.shard.url)


class S3(Fsspec):
    """Goes below `cat_file` to see each reply's ETag, at no extra request."""

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        asyncio.run_coroutine_threadsafe(self._get(start, stop, parts), self.fs.loop).result()

    async def _get(self, start: int, stop: int, parts: list[bytes]) -> None:
        bucket, key, version = self.fs.split_path(self.shard.url)
        request = {"Bucket": bucket, "Key": key, "Range": f"bytes={start}-{stop - 1}"}
        request |= {"VersionId": version} if version else {}
        stall = self.store.retry.stall
        reply = await asyncio.wait_for(self.fs._call_s3("get_object", **request, **self.fs.req_kw), stall)
        try:
            first, _, size = reply["ContentRange"].removeprefix("bytes ").partition("/")
            self._version = self._version or self.shard.tag or None
            self._check(int(size), reply["ETag"].strip('"'))
            if not first.startswith(f"{start}-"):
                raise ConnectionError
            while data := await asyncio.wait_for(reply["Body"].read(1 << 20), stall):
                parts.append(data)
        finally:
            reply["Body"].close()
