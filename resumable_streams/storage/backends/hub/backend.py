"""Ranges of a Hub file, straight from the CDN."""

from collections.abc import Sequence

from ....errors import DataChangedError
from ...faults import Fault, FaultError, fault_of_status
from ...settings import Shard, Store
from ..base import Backend, Entry, Reply
from ..ranged import range_headers, size_in, start_in
from .client import Response, account_of
from .links import Link, resolver_of
from .listing import measure_on_hub
from .paths import split_url


class Hub(Backend):
    """A file's version is what the Hub says when it resolves it. The CDN's ETags vary for the same bytes."""

    versions_are_hashes = True

    def __init__(self, shard: Shard, store: Store) -> None:
        super().__init__(shard, store)
        self._account = account_of(store)
        self._resolver = resolver_of(self._account, shard)
        if split_url(shard.url)[0].kind == "bucket":  # a repository lists other hashes than it resolves to
            self._version = shard.tag or None

    @classmethod
    def measure(cls, urls: Sequence[str], store: Store) -> dict[str, Entry]:
        return measure_on_hub(urls, store)

    def request(self, start: int, stop: int, reply: Reply) -> None:
        retry = self.store.retry
        link = self._resolver.link(retry)
        content = self._resolver.content(link, self.shard.size, retry)
        self.check_size(link.size)
        reply.version = link.identity
        if content is not None:
            reply.parts.append(content[start:stop])
            return
        with self._account.send("GET", link.url, range_headers(start, stop), retry.stall) as response:
            if response.status_code < 300:
                link.has_served, link.refused_since = True, None
                if link.url == self._resolver.url:  # a mirror without a CDN, which can change the file under the link
                    reply.version = self._resolver.identity_in(response.headers)
                return self._receive(response, start, stop, reply)
        raise FaultError(self._fault_of_cdn(link, response))

    def changed(self, how: str) -> DataChangedError:
        self._resolver.forget()
        return super().changed(how)

    def _receive(self, response: Response, start: int, stop: int, reply: Reply) -> None:
        self.check_size(size_in(response.status_code, response.headers))
        if response.status_code != 206 and stop - start < self.shard.size:
            raise FaultError(Fault("passing", "the reply ignores Range", "Check the proxy or the mirror"))
        if start_in(response.status_code, response.headers) != start:
            raise ConnectionError
        missing = stop - start
        for data in response.iter_raw():
            reply.parts.append(data[:missing])
            if (missing := missing - len(data)) < 0:
                break

    def _fault_of_cdn(self, link: Link, response: Response) -> Fault:
        """The Hub has granted access, so no refusal by the CDN is final, and none is the token's fault."""
        fault = fault_of_status(response.status_code, response.headers)
        if fault.kind != "passing":
            self._resolver.refused(link, self.store.retry)
        return Fault("passing", f"{fault.name} from the Hub's CDN", wait=fault.wait)
