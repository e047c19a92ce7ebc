"""`stream.fetch`."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ...core.block import Row
from ...core.equality import same
from ...core.node import Node
from ...errors import ResumableError
from ...ledger.origins import Address
from ...sources.base import Source
from ...sources.fetching import Fetcher
from .addresses import mapped


class NamedSource(NamedTuple):
    fetcher: Fetcher
    names: tuple[str, ...]
    """In the mixes above it, the outermost first."""


def named_sources(node: Node, names: tuple[str, ...] = ()) -> Iterator[NamedSource]:
    """In the order of `sources_in`."""
    if isinstance(node, Source):
        yield NamedSource(node.fetcher(), names)
    for index, parent in enumerate(node.parents):
        yield from named_sources(parent, (*names, *node.parent_names[index : index + 1]))


def called(sources: list[NamedSource], name: str | None) -> list[NamedSource]:
    """All of them, without a name."""
    names = sorted({each for source in sources for each in source.names})
    if name is not None and name not in names:
        raise ValueError(f"source is {name!r}, and the stream's mix has the sources {names}.")
    return [source for source in sources if name is None or name in source.names]


def fetch(root: Node, origins: object, name: str | None) -> object:
    sources = called(list(named_sources(root)), name)
    addresses: list[Address] = []
    mapped(origins, addresses.append)
    rows = rows_of(sources, addresses)
    return mapped(origins, lambda address: own_copy(rows[address]))


def own_copy(row: Row) -> Row:
    """A row may be asked for twice, and map-style data may store the very dict that it gives."""
    return copy.copy(row) if isinstance(row, dict) else row


def rows_of(sources: Sequence[NamedSource], addresses: Iterable[Address]) -> dict[Address, Row]:
    """Where several sources have a file, each is asked, and those that have a row at an address must agree."""
    by_file: dict[str, set[Address]] = {}
    for address in addresses:
        by_file.setdefault(address.file, set()).add(address)
    owners = {file: owners_of(sources, file) for file in by_file}
    rows: dict[Address, Row] = {}
    for file, wanted in by_file.items():
        for source in owners[file]:
            for address, row in source.fetcher.rows(file, wanted):
                if address in rows and not same(rows[address], row):
                    raise _ambiguous(address, owners[file])
                rows[address] = row
        if missing := next((address for address in wanted if address not in rows), None):
            raise no_row(missing, owners[file][0])
    return rows


def no_row(address: Address, source: NamedSource) -> ResumableError:
    return ResumableError(
        f"The origin {address} is not a row's: {source.fetcher.lacks(address)}. If the file has changed since "
        "the run read it, restore it. Otherwise pass origins unchanged, to a stream with the run's options."
    )


def owners_of(sources: Sequence[NamedSource], file: str) -> list[NamedSource]:
    if owners := [source for source in sources if file in source.fetcher.files]:
        return owners
    if not file:
        raise ResumableError('An origin with an empty "file" is one of map-style data, and this stream has none.')
    files = [each for source in sources for each in source.fetcher.files]
    alike = [each for each in files if each.rpartition("/")[2] == file.rpartition("/")[2]]
    hint = f' It has {alike[0]}: if the data has moved, put that in the origin\'s "file".' if alike else ""
    raise ResumableError(f"An origin names {file}, which is not among this stream's files.{hint}")


def _ambiguous(address: Address, owners: Sequence[NamedSource]) -> ResumableError:
    names = sorted({source.names[-1] for source in owners if source.names})
    if len(owners) == 1:
        remedy = "Several parts of one source have this name, as the files in an archive do. Use stream.documents"
    elif len(names) > 1:
        remedy = f"Pass source= with one of {names}, or use stream.documents"
    else:
        remedy = "Fetch from a stream of just one source, or use stream.documents"
    return ResumableError(
        f"The origin {address} fits several different rows. {remedy}, which knows where each is from."
    )
