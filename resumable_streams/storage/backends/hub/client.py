"""Requests to the Hub and its CDN, with the client and the headers that huggingface_hub would use."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from typing import Protocol, cast
from urllib.parse import urlsplit

from huggingface_hub import constants, get_session
from huggingface_hub.utils import _http, build_hf_headers

from ...faults import Fault, FaultError, fault_of_status
from ...settings import Store


class Response(Protocol):
    """What we use of a response of httpx or httpx2; huggingface_hub's version decides which it is."""

    status_code: int
    headers: Mapping[str, str]

    def iter_raw(self) -> Iterator[bytes]: ...


class _Client(Protocol):
    is_closed: bool
    stream: Callable[..., AbstractContextManager[Response]]


@dataclass(eq=False)
class Account:
    """An endpoint and a token, and what this process has learnt about them."""

    endpoint: str
    token: str | bool | None = field(repr=False)
    """As given to `load_dataset`. Unless it is a string or False, the present login is looked up for each request."""
    _accepted: bool = False
    _rate_limit: tuple[Fault, float] | None = None
    """The last 429, and the time at which its window ends."""

    def is_hub(self, url: str) -> bool:
        """Whether it is on the endpoint, or on a host of the Hub's own to which huggingface_hub sends the token."""
        is_same_or_hub = getattr(_http, "_is_same_or_hub_host", None)
        return urlsplit(url)[:2] == urlsplit(self.endpoint)[:2] or bool(
            is_same_or_hub and is_same_or_hub(self.endpoint, url)
        )

    @contextmanager
    def send(self, method: str, url: str, headers: dict[str, str], timeout: float) -> Iterator[Response]:
        """One attempt. The Hub's refusals are raised; the CDN gets no token, and its response is given as it is."""
        if to_hub := self.is_hub(url):
            self._respect_rate_limit()
        headers = build_hf_headers(token=self.token if to_hub else False) | headers
        # The last of the timeouts is for a free connection, and to wait for one is no fault.
        timeouts = (timeout, timeout, timeout, None)
        with (
            _unlogged(),
            _client().stream(
                method, url, headers=headers, timeout=timeouts, follow_redirects=method == "GET"
            ) as response,
        ):
            if to_hub:
                self._check(response)
            yield response

    def _respect_rate_limit(self) -> None:
        """One 429 holds back every thread of the process, since all of them count against the same window."""
        if self._rate_limit and (left := self._rate_limit[1] - time.monotonic()) > 0:
            raise FaultError(self._rate_limit[0]._replace(wait=left))

    def _check(self, response: Response) -> None:
        if response.status_code < 400:
            self._accepted = True
            return
        fault = fault_of_status(response.status_code, response.headers)
        if response.status_code == 429:
            self._rate_limit = (fault, time.monotonic() + fault.wait)
        if response.status_code == 401 and self._accepted and self.token in (None, True):
            # The old token may be revoked a moment before the new one is saved.
            fault = Fault("passing", "HTTP 401, the Hub no longer accepts the login", "Log in again and resume")
        raise FaultError(fault)


def account_of(store: Store) -> Account:
    options = store.options.get("hf", {})
    return _account((options.get("endpoint") or constants.ENDPOINT).rstrip("/"), options.get("token"))


_account = cache(Account)
_clients: dict[int, tuple[Callable[[], _Client], _Client]] = {}
_locks: dict[int, threading.Lock] = {}


def _client() -> _Client:
    """A client for this process from the factory that `huggingface_hub.set_client_factory` sets.

    The shared client of `get_session` will not do for reading ahead. huggingface_hub closes it in a forked child,
    which hangs the child if a thread of the parent held the lock of its connection pool at the fork.
    """
    factory = cast(Callable[[], _Client], getattr(_http, "_GLOBAL_CLIENT_FACTORY", get_session))
    pid = os.getpid()
    with _locks.setdefault(pid, threading.Lock()):
        if pid not in _clients or _clients[pid][0] is not factory or _clients[pid][1].is_closed:
            _clients[pid] = (factory, factory())
        return _clients[pid][1]


_in_request = ContextVar("in_request", default=False)


@contextmanager
def _unlogged() -> Iterator[None]:
    """httpx logs the URL of every request at the INFO level, and whoever has a signed URL can read the file."""
    reset = _in_request.set(True)
    try:
        yield
    finally:
        _in_request.reset(reset)


for _name in ("httpx", "httpx2", "httpcore.http11", "httpcore2.http11", "httpcore.http2", "httpcore2.http2"):
    logging.getLogger(_name).addFilter(lambda record: not _in_request.get())
logging.getLogger(_http.__name__).addFilter(lambda record: not _in_request.get())
