"""Sizes and names of a source's files, from one listing a directory."""

import os
import posixpath
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ..errors import StorageError
from .backends import filesystem
from .background import Task
from .http import HUB_URL, Http
from .retry import MissingError, retrying
from .settings import Shard, Store, protocol_of, redact

Entry = tuple[int, str]  # size, tag


def list_shards(urls: Sequence[str], store: Store) -> tuple[str, list[Shard]]:
    """The common root of `urls`, and a shard for each."""
    entries = measure(urls, store)
    for url in urls:
        if url not in entries:
            raise MissingError(f"{redact(url)} does not exist. Check the path and your access.")
    paths = [redact(url) for url in urls]
    root = os.path.commonprefix(paths)  # noqa: RUF071
    root = root[: root.rfind("/") + 1]
    return root, [Shard(path[len(root) :], entries[url][0], url, entries[url][1]) for path, url in zip(paths, urls)]


def measure(urls: Sequence[str], store: Store) -> dict[str, Entry]:
    """The size and tag of each of `urls` that exists."""
    groups: dict[str, list[str]] = {}
    for url in dict.fromkeys(urls):
        alone = protocol_of(url) in ("http", "https")  # plain HTTP has no listing
        groups.setdefault(url if alone else posixpath.dirname(url), []).append(url)
    with ThreadPoolExecutor(16) as pool:
        found = pool.map(lambda folder: _measure_group(folder, groups[folder], store), groups)
        return {url: entry for entries in found for url, entry in entries.items()}


def hub_revision(root: str) -> tuple[str, str | None]:
    """`root` without its Hub commit, and that commit."""
    match = HUB_URL.fullmatch(root)
    return (root.replace(f"@{match[3]}", "", 1), match[3]) if match and match[3] else (root, None)


def _measure_group(folder: str, urls: list[str], store: Store) -> dict[str, Entry]:
    protocol = protocol_of(folder)
    try:
        if protocol == "file":
            paths = {url: url.removeprefix("file://") for url in urls}
            return {url: (os.path.getsize(path), "") for url, path in paths.items() if os.path.isfile(path)}
        if protocol in ("http", "https"):
            return {folder: (retrying(Http(Shard("", 0, folder), store).measure, redact(folder), store.retry), "")}
        fs = _filesystem_for_listing(protocol, store)

        def attempt() -> Any:
            return Task(lambda: fs.invalidate_cache(folder) or fs.ls(folder, detail=True)).result(
                store.retry.stall * 20
            )

        listing = {posixpath.basename(entry["name"]): entry for entry in retrying(attempt, redact(folder), store.retry)}
    except MissingError:
        return {}
    entries = {url: listing.get(posixpath.basename(url)) for url in urls}
    return {url: (entry["size"], _tag(entry)) for url, entry in entries.items() if entry}


def _filesystem_for_listing(protocol: str, store: Store) -> Any:
    try:
        return filesystem(protocol, store.options.get(protocol, {}))
    except ImportError as error:
        raise StorageError(f"Reading {protocol}:// needs another package: {error}") from None


def _tag(entry: dict[str, Any]) -> str:
    return str(entry.get("blob_id") or entry.get("ETag") or "").strip('"')
