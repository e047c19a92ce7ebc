"""Ranges over HTTP, for plain URLs and for the Hub, on fsspec's own session."""

import asyncio
import re
from typing import Any
from urllib.parse import unquote, urlsplit

from ..errors import warn
from .backends import Backend, filesystem
from .retry import HttpStatus
from .settings import Shard, Store, protocol_of, redact

HUB_URL = re.compile(r"hf://(?:(dataset|space)s/)?([^/@]+/[^/@]+)(?:@(refs/\w+/\w+|[^/]+))?/(.*)")
_hosts_without_range: set[str] = set()


class Http(Backend):
    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        protocol = protocol_of(shard.url)
        options = store.options.get(protocol, {})
        self._url = shard.url
        self._headers: dict[str, str] = {}
        if protocol == "hf":
            self._url, self._headers = _hub_request(shard.url, options)
            options = {"client_kwargs": {"trust_env": True}}
        self._fs = filesystem("http", options)
        self._redirect: Any = None
        self._whole: tuple[Any, int] | None = None

    def measure(self) -> int:
        """The file's size. fsspec's `info` would turn a 503 into "not found"."""
        return int(self._run(self._measure()))

    def fetch(self, start: int, stop: int, parts: list[bytes]) -> None:
        self._run(self._get(start, stop, parts))

    def close(self) -> None:
        if self._whole:
            self._fs.loop.call_soon_threadsafe(self._whole[0].close)

    def _run(self, coroutine: Any) -> Any:
        return asyncio.run_coroutine_threadsafe(coroutine, self._fs.loop).result()

    async def _request(self, start: int, stop: int) -> Any:
        import aiohttp

        options = dict(self._fs.kwargs)
        headers = {**options.pop("headers", {}), "Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}
        stall = self.store.retry.stall
        options["timeout"] = aiohttp.ClientTimeout(total=None, sock_connect=stall, sock_read=stall)
        session = await self._fs.set_session()
        if self._redirect:
            reply = await session.get(self._redirect, headers=headers, **options)
            if reply.status < 400:
                return reply
            reply.close()  # signed URLs expire
        reply = await session.get(self._fs.encode_url(self._url), headers=headers | self._headers, **options)
        # The Hub limits requests and its CDN does not, so later ranges go straight there, without the token.
        to_cdn = self._headers and reply.history and reply.url.raw_authority != urlsplit(self._url).netloc
        self._redirect = reply.url if to_cdn else None
        if reply.status >= 400 and reply.status != 416:
            reply.close()
            raise HttpStatus(reply.status, reply.headers)
        return reply

    async def _measure(self) -> int:
        async with await self._request(0, 1) as reply:
            if reply.status == 416:
                return 0
            size = _size_in(reply)
            if size is None and reply.status == 200:
                return sum([len(data) async for data in reply.content.iter_any()])
            if size is None:
                raise HttpStatus(411, reply.headers)
            if reply.status == 206:
                await reply.read()
            return size

    async def _get(self, start: int, stop: int, parts: list[bytes]) -> None:
        (reply, at), self._whole = self._whole or (None, 0), None
        if reply is None or at > start:
            if reply is not None:
                reply.close()
            reply, at = await self._request(start, stop), 0
        try:
            if reply.status == 416:
                raise self.changed("has become shorter")
            self._check(_size_in(reply), reply.headers.get("ETag") or reply.headers.get("Last-Modified"))
            if reply.status == 206:
                at = int(reply.headers["Content-Range"].split()[1].partition("-")[0])
            elif stop - start < self.shard.size:
                self._stop_seeking()
            if at > start:
                raise ConnectionError
            while at < stop:
                data = await reply.content.read((start if at < start else stop) - at)
                if not data:
                    raise ConnectionError
                if at >= start:
                    parts.append(data)
                at += len(data)
            if reply.status == 200 and at < self.shard.size:
                self._whole, reply = (reply, at), None  # the next range goes on in this reply
        finally:
            if reply is not None:
                reply.release()

    def _stop_seeking(self) -> None:
        self.seeks = False
        host = urlsplit(redact(self._url)).netloc
        if host not in _hosts_without_range:
            _hosts_without_range.add(host)
            warn(
                f"{host} ignores Range requests, so a resume reads and discards everything before its "
                "position. Serve the files from a server that honours Range."
            )


def _size_in(reply: Any) -> int | None:
    size = reply.headers.get("Content-Range", "").rpartition("/")[2]
    if reply.status == 200:
        size = reply.headers.get("Content-Length", "")
    return int(size) if size.isdigit() else None


def _hub_request(url: str, options: Any) -> tuple[str, dict[str, str]]:
    from huggingface_hub import hf_hub_url
    from huggingface_hub.utils import build_hf_headers

    # HfFileSystem.url would list the repository again in every worker.
    match = HUB_URL.fullmatch(url)
    if match and not url.startswith("hf://buckets/"):
        kind, repo, revision, path = match.groups()
        revision = unquote(revision or "main")
        url = hf_hub_url(repo, path, repo_type=kind, revision=revision, endpoint=options.get("endpoint"))
    else:
        url = filesystem("hf", options).url(url)
    return url, build_hf_headers(token=options.get("token"))
