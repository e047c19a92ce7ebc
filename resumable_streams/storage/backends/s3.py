"""S3 through s3fs's client, below `cat_file` and `ls`, which hide the ETag and list whole prefixes."""

import asyncio
import contextlib
import os
import posixpath
from collections.abc import Sequence
from functools import partial
from typing import Any

from fsspec import AbstractFileSystem

from ..retry import MissingError, RefusedError, retrying
from ..settings import Shard, Store, redact
from .base import Backend, Entry, Reply, grouped, measure_in_parallel
from .filesystems import filesystem_of, run_on_loop

_HEADS_A_PAGE = 8  # a page of a listing costs about as much as this many HEAD requests


class S3(Backend):
    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._fs = filesystem_of(shard.url, store)
        self._version = shard.tag or None

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        listed = measure_in_parallel(partial(_list_folder, store=store), grouped(urls, posixpath.dirname).values())
        return listed | measure_in_parallel(partial(_head, store=store), [url for url in urls if url not in listed])

    def request(self, start: int, stop: int, reply: Reply) -> None:
        run_on_loop(self._fs, self._get(start, stop, reply))

    async def _get(self, start: int, stop: int, reply: Reply) -> None:
        arguments = {**_object(self._fs, self.shard.url), "Range": f"bytes={start}-{stop - 1}"}
        response = await _call(self._fs, self.store, "get_object", arguments)
        try:
            sent = response.get("ContentRange") or f"bytes 0-/{response['ContentLength']}"
            self.check_size(int(sent.rpartition("/")[2]))
            if not sent.startswith(f"bytes {start}-"):
                raise ConnectionError
            reply.version, missing = response["ETag"].strip('"'), stop - start
            while data := await asyncio.wait_for(response["Body"].read(1 << 20), self.store.retry.stall):
                reply.parts.append(data[:missing])
                if (missing := missing - len(data)) < 0:
                    break
        finally:
            response["Body"].close()


def _list_folder(urls: list[str], store: Store) -> dict[str, Entry]:
    """Those of one folder's `urls` that a listing gives before it has cost more than asking for each would."""
    fs = filesystem_of(urls[0], store)
    objects = {url: _object(fs, url) for url in urls}
    wanted = {each["Key"]: url for url, each in objects.items() if "VersionId" not in each}
    bucket, prefix = objects[urls[0]]["Bucket"], os.path.commonprefix(list(wanted))  # noqa: RUF071
    if bucket.endswith("--x-s3"):  # a directory bucket lists only whole folders
        prefix = prefix[: prefix.rfind("/") + 1]
    arguments = {"Bucket": bucket, "Prefix": prefix, "Delimiter": "/"}

    def next_page() -> Any:
        return run_on_loop(fs, _call(fs, store, "list_objects_v2", arguments))

    entries, pages = {}, 0
    with contextlib.suppress(RefusedError, MissingError):  # reading needs no ListBucket permission
        while len(wanted) > _HEADS_A_PAGE * (pages + 1):
            page, pages = retrying(next_page, redact(posixpath.dirname(urls[0])), store.retry), pages + 1
            for item in page.get("Contents", []):
                if url := wanted.pop(item["Key"], None):
                    entries[url] = _entry(item["Size"], item.get("ETag", ""))
            if not page.get("NextContinuationToken"):
                break
            arguments["ContinuationToken"] = page["NextContinuationToken"]
    return entries


def _head(url: str, store: Store) -> dict[str, Entry]:
    fs = filesystem_of(url, store)
    try:
        head = retrying(
            lambda: run_on_loop(fs, _call(fs, store, "head_object", _object(fs, url))), redact(url), store.retry
        )
    except MissingError:
        return {}
    return {url: _entry(head["ContentLength"], head.get("ETag", ""))}


def _entry(size: int, etag: str) -> Entry:
    return Entry(size, etag.strip('"'), version=etag.strip('"'))


def _object(fs: AbstractFileSystem, url: str) -> dict[str, str]:
    bucket, key, version = fs.split_path(url)
    return {"Bucket": bucket, "Key": key, **({"VersionId": version} if version else {})}


async def _call(fs: AbstractFileSystem, store: Store, method: str, arguments: dict[str, str]) -> Any:
    """The response of a botocore method, whose keys depend on the method."""
    return await asyncio.wait_for(fs._call_s3(method, **arguments, **fs.req_kw), store.retry.stall)
