"""fsspec filesystems that are safe in forked workers, and listing by folder through them."""

import asyncio
import os
import posixpath
import threading
from collections.abc import Callable, Coroutine, Mapping, Sequence
from typing import Any, TypeVar

import fsspec
import fsspec.asyn
from fsspec import AbstractFileSystem

from ...errors import StorageError
from ..background import call_with_timeout
from ..retry import MissingError, retrying
from ..settings import Store, protocol_of, redact
from .base import Entry, grouped, measure_in_parallel

T = TypeVar("T")
Details = Mapping[str, Any]
"""What fsspec's `ls` and `info` say about a file. Its keys depend on the filesystem."""

_filesystems: dict[tuple[int, str, str], AbstractFileSystem] = {}
_inherited: list[AbstractFileSystem] = []
_locks: dict[int, threading.Lock] = {}
_with_own_loop = {os.getpid()}


def own_event_loop() -> None:
    """Older fsspec keeps its parent's event loop after a fork, whose thread is gone."""
    if os.getpid() not in _with_own_loop:
        _with_own_loop.add(os.getpid())
        fsspec.asyn.reset_lock()


def filesystem(protocol: str, options: Mapping[str, object]) -> AbstractFileSystem:
    """This process's own filesystem: one inherited through a fork raises or hangs."""
    pid = os.getpid()
    key = (pid, protocol, repr(options))
    with _locks.setdefault(pid, threading.Lock()):
        if key not in _filesystems:
            try:
                kind = fsspec.get_filesystem_class(protocol)
            except ImportError as error:
                raise StorageError(f"Reading {protocol}:// needs another package: {error}") from None
            own_event_loop()
            # Collecting an inherited session would take its sockets out of the event loop that the parent still uses.
            _inherited.extend(kind._cache.values())
            _filesystems[key] = kind(**{**options, "skip_instance_cache": True})
        return _filesystems[key]


def filesystem_of(url: str, store: Store) -> AbstractFileSystem:
    return filesystem(protocol_of(url), store.options.get(protocol_of(url), {}))


def run_on_loop(fs: AbstractFileSystem, coroutine: Coroutine[object, None, T]) -> T:
    return asyncio.run_coroutine_threadsafe(coroutine, fs.loop).result()


def forget(fs: AbstractFileSystem, url: str) -> None:
    """Drop what `fs` has cached about `url`. adlfs drops only the exact key, and answers from the parent's too."""
    fs.invalidate_cache(fs._strip_protocol(url))
    fs.invalidate_cache(fs._parent(url))


def retrying_listing(call: Callable[[], T], what: str, store: Store) -> T:
    """Retry a client's listing call, which may take many requests and has no time limit of its own."""
    return retrying(lambda: call_with_timeout(call, 20 * store.retry.stall), redact(what), store.retry)


def measure_by_folder(urls: Sequence[str], store: Store, entry_of: Callable[[Details], Entry]) -> dict[str, Entry]:
    fs, folders = filesystem_of(urls[0], store), grouped(urls, posixpath.dirname)

    def list_afresh(folder: str) -> dict[str, Details]:
        fs.invalidate_cache(fs._strip_protocol(folder))
        return {posixpath.basename(details["name"]): details for details in fs.ls(folder, detail=True)}

    def measure(folder: str) -> dict[str, Entry]:
        try:
            listing = retrying_listing(lambda: list_afresh(folder), folder, store)
        except MissingError:
            return {}
        found = {url: listing.get(posixpath.basename(url)) for url in folders[folder]}
        return {url: entry_of(details) for url, details in found.items() if details}

    return measure_in_parallel(measure, folders)
