"""`stream.fetch`."""

import copy
from collections.abc import Iterable, Sequence

from ...core.block import Row
from ...core.equality import same
from ...core.node import Node
from ...errors import ResumableError
from .addresses import Address, mapped
from .sources import Source, sources_below


def fetch(root: Node, origins: object, name: str | None) -> object:
    sources = list(sources_below(root))
    if name is not None:
        names = sorted({each for source in sources for each in source.names})
        if name not in names:
            raise ValueError(f"source is {name!r}, and the stream's mix has the sources {names}.")
        sources = [source for source in sources if name in source.names]
    addresses: list[Address] = []
    mapped(origins, addresses.append)
    rows = rows_of(sources, addresses)
    return mapped(origins, lambda address: own_copy(rows[address]))


def own_copy(row: Row) -> Row:
    """A row may be asked for twice, and map-style data may store the very dict that it gives."""
    return copy.copy(row) if isinstance(row, dict) else row


def rows_of(sources: Sequence[Source], addresses: Iterable[Address]) -> dict[Address, Row]:
    """Where several sources have a file, each is asked, and those that have a row at an address must agree."""
    by_file: dict[str, set[Address]] = {}
    for address in addresses:
        by_file.setdefault(address.file, set()).add(address)
    owners = {file: _owners(sources, file) for file in by_file}
    rows: dict[Address, Row] = {}
    for file, wanted in by_file.items():
        for source in owners[file]:
            for address, row in source.rows(file, wanted):
                if address in rows and not same(rows[address], row):
                    raise _ambiguous(address, owners[file])
                rows[address] = row
        if missing := next((address for address in wanted if address not in rows), None):
            raise ResumableError(
                f"The origin {missing} is not a row's: {owners[file][0].lacks(missing)}. If the file has changed since "
                "the run read it, restore it. Otherwise pass origins unchanged, to a stream with the run's options."
            )
    return rows


def _owners(sources: Sequence[Source], file: str) -> list[Source]:
    if owners := [source for source in sources if file in source.files]:
        return owners
    if not file:
        raise ResumableError('An origin with an empty "file" is one of map-style data, and this stream has none.')
    files = [each for source in sources for each in source.files]
    alike = [each for each in files if each.rpartition("/")[2] == file.rpartition("/")[2]]
    hint = f' It has {alike[0]}: if the data has moved, put that in the origin\'s "file".' if alike else ""
    raise ResumableError(f"An origin names {file}, which is not among this stream's files.{hint}")


def _ambiguous(address: Address, owners: Sequence[Source]) -> ResumableError:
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
