"""Signed URLs of Hub files. Each is resolved once for the whole process, and again only when it must be."""

import math
import os
import threading
import time
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from urllib.parse import parse_qs, urljoin, urlsplit

from ...faults import Fault, FaultError, fault_of, fault_of_status
from ...retry import jitter
from ...settings import Retry, Shard
from ..ranged import size_in
from .client import Account
from .paths import split_url

_SMALL_FILE = 16 << 20  # the Hub keeps files of up to 10 MB in git, and serves them itself
_MOST_CACHED_BYTES = 64 << 20
_LINK_BYTES = 64 << 10  # what a link counts for, so that at most 1,024 are kept
_MOST_REDIRECTS = 10
_DOUBT_SECONDS = 1.0


@dataclass
class Link:
    """Where the bytes of one version of a file are."""

    url: str = field(repr=False)
    size: int | None
    identity: str | None
    expires_at: float
    renew_at: float
    content: bytes | None = field(default=None, repr=False)
    """All of a small file that the Hub serves itself, where each range would count as a resolve."""
    has_served: bool = False
    refused_since: float | None = None
    """When the CDN began to refuse every request with this link."""


class Resolver:
    """Holds the link of one file, for all threads and lanes that read it."""

    def __init__(self, account: Account, shard: Shard) -> None:
        self._account = account
        repository, path = split_url(shard.url)
        self.url = repository.resolve_url(account.endpoint, path)
        self._identity_header = "X-Xet-Hash" if repository.kind == "bucket" else "X-Linked-ETag"
        self._link: Link | None = None
        self._lock = threading.Lock()

    @property
    def cached_bytes(self) -> int:
        return _LINK_BYTES + len((self._link and self._link.content) or b"")

    def link(self, retry: Retry) -> Link:
        with self._lock:
            if self._link is None or time.monotonic() >= self._link.expires_at:
                self._link = self._resolve(retry)
            elif time.monotonic() >= self._link.renew_at:
                try:
                    self._link = self._resolve(retry)
                except Exception as error:
                    # The old link still works, so a rate limit or an outage of the Hub need not stop the reading.
                    fault = fault_of(error)
                    if fault.kind != "passing":
                        raise
                    self._link.renew_at = time.monotonic() + fault.wait + retry.max_delay * jitter.uniform(0.5, 1)
            return self._link

    def forget(self) -> None:
        """Drop a link that leads to another version of the file, since the right one may be restored."""
        with self._lock:
            self._link = None

    def refused(self, link: Link, retry: Retry) -> None:
        """Take note that the CDN has refused `link`, and replace it if that may help.

        An expiry that the URL did not announce looks the same as a fault of the CDN. So a link that has worked is
        replaced once its refusals have lasted a moment. If the new one is refused too, the CDN is at fault, and more
        resolves would only use up the account's limit.
        """
        with self._lock:
            now = time.monotonic()
            link.refused_since = link.refused_since or now
            long_enough = _DOUBT_SECONDS if link.has_served else max(_DOUBT_SECONDS, retry.patience / 4)
            if link is self._link and now - link.refused_since >= long_enough:
                self._link = self._resolve(retry)

    def _resolve(self, retry: Retry) -> Link:
        url = self.url
        for _ in range(_MOST_REDIRECTS):
            # A resolve that carries Range gets a URL that is signed for that range alone.
            with self._account.send("HEAD", url, {"Accept-Encoding": "identity"}, retry.stall) as response:
                if response.status_code >= 400:  # from a host that is not the Hub's
                    raise FaultError(fault_of_status(response.status_code, response.headers))
                headers, is_moved = response.headers, response.status_code in (301, 307, 308)
                list(response.iter_raw())  # a response that is left unread costs its connection
            url = urljoin(url, headers.get("Location", ""))
            # A mirror may send a request on to the same file on another host. That is no link to the CDN yet.
            goes_on = self._account.is_hub(url) or (is_moved and "/resolve/" in urlsplit(url).path)
            if "Location" not in headers or "X-Linked-ETag" in headers or not goes_on:
                return self._link_to(url, headers)
        raise FaultError(Fault("lasting", "too many redirects", "Check HF_ENDPOINT"))

    def _link_to(self, url: str, headers: Mapping[str, str]) -> Link:
        size = headers.get("X-Linked-Size") or (None if "Location" in headers else headers.get("Content-Length"))
        # Links that a job made at its start are renewed over 30 minutes, and not all in one rate limit window.
        now, lifetime = time.monotonic(), _lifetime(url, headers)
        renew_at = now + lifetime * jitter.uniform(0.45, 0.95)
        return Link(url, int(size) if size else None, self.identity_in(headers), now + lifetime, renew_at)

    def identity_in(self, headers: Mapping[str, str]) -> str | None:
        """The hash of the file in a response of the Hub. A redirect's own ETag is that of its body."""
        identity = headers.get(self._identity_header) or (None if "Location" in headers else headers.get("ETag"))
        return identity and identity.removeprefix("W/").strip('"')

    def content(self, link: Link, size: int, retry: Retry) -> bytes | None:
        """The whole file, if it is small and the Hub serves it itself."""
        if size > _SMALL_FILE or not self._account.is_hub(link.url):
            return None
        with self._lock:
            if link.content is None:
                with self._account.send("GET", link.url, {"Accept-Encoding": "identity"}, retry.stall) as response:
                    link.size = size_in(response.status_code, response.headers)
                    if link.size not in (None, size):
                        return b""
                    content = b"".join(response.iter_raw())
                link.size, link.content = len(content), content
            return link.content


def _lifetime(url: str, headers: Mapping[str, str]) -> float:
    """For how many seconds a signed URL says that it works. The Hub's clock is used, since ours may be wrong."""
    query = {name: values[0] for name, values in parse_qs(urlsplit(url).query).items()}
    try:
        if "Expires" in query:
            seconds = int(query["Expires"]) - parsedate_to_datetime(headers["Date"]).timestamp()
        else:
            seconds = int(query["X-Amz-Expires"])
    except (KeyError, ValueError):
        return math.inf
    return seconds if seconds > 0 else math.inf


_resolvers: OrderedDict[tuple[Account, str, int, str], Resolver] = OrderedDict()
_lock = threading.Lock()


def resolver_of(account: Account, shard: Shard) -> Resolver:
    """The process's resolver for this version of the file. An open file keeps its own when the cache drops it."""
    key = (account, shard.url, shard.size, shard.tag)
    with _lock:
        resolver = _resolvers[key] = _resolvers.get(key) or Resolver(account, shard)
        _resolvers.move_to_end(key)
        excess = sum(each.cached_bytes for each in _resolvers.values()) - _MOST_CACHED_BYTES
        while excess > 0:
            excess -= _resolvers.popitem(last=False)[1].cached_bytes
        return resolver


def _renew_locks() -> None:
    """A forked worker keeps its parent's links, but not the locks, which a thread of the parent may have held."""
    global _lock
    _lock = threading.Lock()
    for resolver in _resolvers.values():
        resolver._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
