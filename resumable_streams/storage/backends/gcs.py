"""Google Cloud Storage on gcsfs's session and credentials, with one request a range."""

from collections.abc import Sequence

import aiohttp
from fsspec import AbstractFileSystem

from ..settings import Store
from .base import Backend, Entry, Reply
from .filesystems import Details, filesystem_of, measure_by_folder
from .http import Http


class Gcs(Http):
    """`cat_file` hides the generation, so it would need two more requests to notice a replaced object."""

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        return measure_by_folder(urls, store, _entry)

    def check_version(self, start: int, reply: Reply) -> None:
        Backend.check_version(self, start, reply)  # a new generation is always a write, so no bytes need comparing

    def _filesystem(self) -> AbstractFileSystem:
        return filesystem_of(self.shard.url, self.store)

    async def _send(self, headers: dict[str, str]) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self._fs._set_session()
        return await session.get(
            self._fs.url(self.shard.url),
            params=self._fs._get_params({}),
            # Unless gzip is accepted, an object stored with it is decompressed on the way and Range is ignored.
            headers=self._fs._get_headers(headers | {"Accept-Encoding": "gzip"}),
            auto_decompress=False,
            timeout=self._timeout,
        )

    def _version_in(self, response: aiohttp.ClientResponse) -> str | None:
        return response.headers.get("x-goog-generation")  # the ETag also changes with the object's metadata


def _entry(details: Details) -> Entry:
    """The checksum lets a state fit an object that has been restored, and so has a new generation."""
    generation = str(details.get("generation") or "")
    return Entry(details["size"], details.get("crc32c") or generation, version=generation)
