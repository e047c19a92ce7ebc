"""Checking the origins of `stream.exclude`, and giving them to their sources."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ..core.node import Node
from ..errors import ResumableError
from ..ledger.origins import Address
from ..randomness import Indices
from ..reports.fetch.addresses import mapped
from ..reports.fetch.documents import Document
from ..reports.fetch.origins import NamedSource, called, named_sources, no_row, owners_of, rows_of
from ..sources.base import Source

_MOST_READ = 4  # origins, to notice those of another corpus that has the same names
_Named = dict[tuple[str | None, str], list[Address]]
"""By the name of a source in a mix, where a `Document` tells it, and by file."""


def excluding(root: Node, origins: object) -> Node:
    named: _Named = defaultdict(list)
    _collect(origins, named, None)
    sources, found = list(named_sources(root)), defaultdict[NamedSource, dict[str, Indices]](dict)
    to_read = []
    for (name, file), addresses in named.items():
        for source in _owners(sources, name, file):
            offsets = source.fetcher.offsets(file, addresses)
            if None in offsets:
                raise no_row(addresses[offsets.index(None)], source)
            found[source][file] = np.array([*found[source].get(file, ()), *offsets], np.int64)
        if source.fetcher.is_cheap(file):
            to_read.append((file, addresses[-1]))
    for file, address in to_read[:: 1 + len(to_read) // _MOST_READ]:
        rows_of(owners_of(sources, file), [address])
    return _with_exclusions(root, (found[source] for source in sources))


def _collect(origins: object, named: _Named, name: str | None) -> None:
    if isinstance(origins, Document):
        _collect(origins.origin, named, origins.source)
    elif isinstance(origins, Iterable) and not isinstance(origins, (Mapping, str, bytes)):
        for each in origins:
            file, offset = (each.get("file"), each.get("offset")) if type(each) is dict else (None, None)
            if type(file) is str and type(offset) is int and offset >= 0 and len(each) == 2:  # far faster than `mapped`
                named[name, file].append(Address(file, offset))
            else:
                _collect(each, named, name)
    else:
        mapped(origins, lambda address: named[name, address.file].append(address))


def _owners(sources: list[NamedSource], name: str | None, file: str) -> list[NamedSource]:
    """A file's row is the same in each source that has the file. Map-style data and generators have no such name."""
    owners = owners_of(sources, file)
    if len(owners) > 1 and not all(source.fetcher.has_path(file) for source in owners):
        owners = owners_of(called(owners, name), file)
        if len(owners) > 1:
            raise ResumableError(
                f"An origin in {file or 'map-style data'} fits several sources. Call exclude on its own source before "
                "the sources are joined, or pass what stream.documents gives."
            )
    if any(source.fetcher.is_ambiguous(file) for source in owners):
        raise ResumableError(
            f"An origin in {file} fits several rows, as those in an archive do. Leave them out with a filter."
        )
    return owners


def _with_exclusions(node: Node, of_sources: Iterator[Mapping[str, Indices]]) -> Node:
    if isinstance(node, Source):
        return replace(node, exclusions=node.exclusions.with_more(next(of_sources)))
    return replace(node, parents=tuple(_with_exclusions(parent, of_sources) for parent in node.parents))
