"""Plain HTTP on fsspec's own session, below `cat_file`, which hides the status, the ETag and the byte reached."""

from collections.abc import Sequence
from urllib.parse import urlsplit

import aiohttp
from fsspec import AbstractFileSystem

from ...errors import StorageError, warn
from ..faults import FaultError, fault_of_status
from ..retry import MissingError, retrying
from ..settings import HEAD, Shard, Store, head_hash, protocol_of, redact
from .base import Entry, Reply, measure_in_parallel
from .filesystems import filesystem, run_on_loop
from .ranged import range_headers, size_in, start_in
from .timestamped import Timestamped

_SESSION_OPTIONS = {
    # A signature covers the Location as it was sent, and aiohttp would rewrite escapes such as %27.
    "requote_redirect_url": False,
    # An object stored with Content-Encoding is sent so whatever was asked. Its size and ranges count the stored
    # bytes, so those are what we read; the readers recognise the compression by its first bytes.
    "auto_decompress": False,
}
_MOST_HEADS = 32
_hosts_without_range: set[str] = set()


class Http(Timestamped):
    """Most servers make their ETag from the file's modification time."""

    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._fs = self._filesystem()
        self._timeout = aiohttp.ClientTimeout(total=None, sock_connect=store.retry.stall, sock_read=store.retry.stall)
        self._unfinished: tuple[aiohttp.ClientResponse, int] | None = None
        """A response with the whole file from a server that ignores Range, and how far it has been read."""

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        """Plain HTTP has no listing, and fsspec's `info` would turn a 503 into "not found"."""
        # The heads save a resume one round trip, which counts only beside a short listing.
        size = HEAD if len(urls) <= _MOST_HEADS else 1

        def measure_one(url: str) -> dict[str, Entry]:
            backend = cls(Shard("", 0, url), store)
            try:
                return {url: retrying(lambda: run_on_loop(backend._fs, backend._entry(size)), redact(url), store.retry)}
            except MissingError:
                return {}

        return measure_in_parallel(measure_one, urls)

    def request(self, start: int, stop: int, reply: Reply) -> None:
        run_on_loop(self._fs, self._get(start, stop, reply))

    def close(self) -> None:
        if self._unfinished:
            self._fs.loop.call_soon_threadsafe(self._unfinished[0].close)

    def _filesystem(self) -> AbstractFileSystem:
        options = self.store.options.get(protocol_of(self.shard.url), {})
        return filesystem(
            "http", {**options, "client_kwargs": {**options.get("client_kwargs", {}), **_SESSION_OPTIONS}}
        )

    async def _send(self, headers: dict[str, str]) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._fs.set_session()
        options = {**self._fs.kwargs, "headers": self._fs.kwargs.get("headers", {}) | headers, "timeout": self._timeout}
        return await session.get(self._fs.encode_url(self.shard.url), **options)

    def _version_in(self, response: aiohttp.ClientResponse) -> str | None:
        return response.headers.get("ETag") or response.headers.get("Last-Modified")

    async def _open(self, start: int, stop: int) -> aiohttp.ClientResponse:
        response = await self._send(range_headers(start, stop))
        if response.status >= 400 and response.status != 416:
            response.close()
            raise FaultError(fault_of_status(response.status, response.headers))
        if (encoding := response.headers.get("Content-Encoding")) in ("br", "deflate", "compress"):
            response.close()
            raise StorageError(
                f"{redact(self.shard.url)} is sent with Content-Encoding: {encoding}, which cannot be read in ranges. "
                "Store it uncompressed, or with gzip or zstd."
            )
        return response

    async def _entry(self, head_size: int) -> Entry:
        async with await self._open(0, head_size) as response:
            if response.status == 416:
                return Entry(0)
            size = size_in(response.status, response.headers)
            if size is None and response.status == 200:
                return Entry(sum([len(data) async for data in response.content.iter_any()]))
            if size is None:
                raise StorageError(
                    f"The server of {redact(self.shard.url)} does not tell its size. Use another server."
                )
            if response.status != 206:  # a cache would hide that the server ignores Range, which decides the order
                return Entry(size)
            head, version = await response.read(), self._version_in(response) or ""
            return Entry(size, head=head_hash(head) if len(head) == min(size, HEAD) else None, version=version)

    async def _get(self, start: int, stop: int, reply: Reply) -> None:
        response, at = await self._response_from(start, stop)
        try:
            if response.status == 416:
                raise self.changed("has become shorter")
            self.check_size(size_in(response.status, response.headers))
            if response.status != 206 and stop - start < self.shard.size:
                self._stop_seeking()
            if at > start:
                raise ConnectionError
            reply.version = self._version_in(response)
            while at < stop:
                data = await response.content.read((start if at < start else stop) - at)
                if not data:
                    raise ConnectionError
                if at >= start:
                    reply.parts.append(data)
                at += len(data)
        except BaseException:
            response.release()
            raise
        if response.status == 200 and at < self.shard.size:
            self._unfinished = (response, at)
        else:
            response.release()

    async def _response_from(self, start: int, stop: int) -> tuple[aiohttp.ClientResponse, int]:
        """A response that will bring the range, and the offset of its next byte."""
        unfinished, self._unfinished = self._unfinished, None
        if unfinished and unfinished[1] <= start:
            return unfinished
        if unfinished:
            unfinished[0].close()
        response = await self._open(start, stop)
        return response, start_in(response.status, response.headers)

    def _stop_seeking(self) -> None:
        self.seeks = False
        host = urlsplit(redact(self.shard.url)).netloc
        if host not in _hosts_without_range:
            _hosts_without_range.add(host)
            warn(
                f"{host} ignores Range requests, so a resume reads and discards everything before its "
                "position. Serve the files from a server that honours Range."
            )
