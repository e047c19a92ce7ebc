"""Sizes and names of a source's files."""

import os
from collections.abc import Sequence

from .backends import backend_for
from .backends.base import Entry, grouped
from .backends.hub import hub_revision
from .retry import MissingError
from .settings import Shard, Store, protocol_of, redact

__all__ = ["hub_revision", "list_shards", "measure"]


def list_shards(urls: Sequence[str], store: Store) -> tuple[str, list[Shard]]:
    """The common root of `urls`, and a shard for each."""
    entries = measure(urls, store)
    for url in urls:
        if url not in entries:
            raise MissingError(f"{redact(url)} does not exist. Check the path and your access.")
    paths = [redact(url) for url in urls]
    root = os.path.commonprefix(paths)  # noqa: RUF071
    root = root[: root.rfind("/") + 1]
    found = zip(paths, urls, map(entries.__getitem__, urls))
    return root, [
        Shard(path[len(root) :], each.size, url, each.tag, None, each.head, each.version) for path, url, each in found
    ]


def measure(urls: Sequence[str], store: Store) -> dict[str, Entry]:
    """The size and tag of each of `urls` that exists."""
    entries: dict[str, Entry] = {}
    for protocol, group in grouped(dict.fromkeys(urls), protocol_of).items():
        entries |= backend_for(protocol).measure(group, store)
    return entries
