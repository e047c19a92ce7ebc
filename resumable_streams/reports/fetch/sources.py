"""The whole rows of one source of a plan, by their addresses."""

import warnings
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property
from weakref import WeakKeyDictionary

from ...core.block import Row
from ...core.equality import same
from ...core.node import Node
from ...core.position import Position
from ...errors import BadDataError, DataChangedError, ResumableError, ResumableWarning, bad_data, warn
from ...formats.base import Anchor, Extent, InferredFormat, Reader
from ...formats.columns import ALL_COLUMNS
from ...formats.values import MisfitError
from ...randomness import seeded
from ...sources.files.node import Files
from ...sources.indexed import Indexed
from ...stages.mix.node import Mix
from ...storage.settings import Shard, redact
from .addresses import Address
from .shards import Found, rows_at

_ROWS_COMPARED = 64  # one row alone may be the same by chance
_inferred: WeakKeyDictionary[Files, InferredFormat] = WeakKeyDictionary()


class IndexedSource:
    def __init__(self, node: Indexed, names: tuple[str, ...]) -> None:
        self.node, self.names = node, names
        """Its names in the mixes above it, the outermost first."""
        self.files: Collection[str] = ("",)

    def rows(self, file: str, addresses: Collection[Address]) -> Iterator[tuple[Address, Row]]:
        for address in addresses:
            if address.batch is None and address.offset < self.node.config.items:
                with seeded(address.offset, mersenne=True):  # the training's own generators must not move
                    item = self.node.dataset[address.offset]
                yield address, item

    def lacks(self, address: Address) -> str:
        return f"the map-style data has {self.node.config.items:,} items"


class FileSource:
    def __init__(self, node: Files, names: tuple[str, ...]) -> None:
        self.node, self.names = node, names
        self.files: dict[str, list[Shard]] = {}
        """By the "file" of their origins. All that is read from one archive has the same."""
        for shard in node.files.shards:
            self.files.setdefault(redact(shard.url) or shard.name, []).append(shard)
        self._restarts: dict[str, list[Anchor]] = {}
        """By the names that positions give to files."""

    def note_restarts(self, position: Position) -> None:
        """Remember where a lane at `position` stands in compressed files, so that `rows` can enter them there."""
        for opened in self.node.open_files(position):
            if "restart" in opened["place"]:
                self._restarts.setdefault(opened["file"], []).append(opened["place"])

    @cached_property
    def is_addressable(self) -> bool:
        """Whether an origin is sure to lead back to its row."""
        shards = self.node.files.shards
        return self.node.reader.seeks or (len(self.files) == len(shards) and all(shard.url for shard in shards))

    def rows(self, file: str, addresses: Collection[Address]) -> Iterator[tuple[Address, Row]]:
        """An address comes once for each shard that has a row there."""
        offsets = {self.node.reader.offset_of(each.offset, each.batch): each for each in addresses}
        wanted = sorted(offset for offset in offsets if offset is not None)
        for shard in self.files[file] if wanted else ():
            rows = self._of_file(file, shard, wanted) if shard.url else self._of_code(shard, wanted)
            yield from ((offsets[offset], self.decoded(row, offsets[offset])) for offset, row in rows.items())

    def _of_file(self, file: str, shard: Shard, offsets: list[int]) -> dict[int, Row]:
        """Columns that the stream never reads may be damaged, where the others are sound."""
        extent, is_pruned = Extent(shard, 0, shard.size), self.node.reader.wanted != ALL_COLUMNS
        restarts = self._restarts.get(self.node.files.summary["root"] + shard.name, [])
        try:
            found = rows_at(self._reader, extent, offsets, restarts)
        except DataChangedError as error:  # its own remedy is for a resume
            raise DataChangedError(
                f"{file} has changed or is gone, so its origins no longer lead to their rows. Restore the file as the "
                "run read it."
            ) from error
        except BadDataError:
            if not is_pruned:
                raise
            found = Found({}, set(offsets))
        rows, bad = found
        if bad and is_pruned:
            narrow = replace(self._reader, wanted=self.node.reader.wanted)
            pruned, bad = rows_at(narrow, extent, sorted(bad), restarts)
            if pruned:
                warn(
                    f"{len(pruned)} rows of {file} are damaged in a column that the stream drops. In those rows, the "
                    "dropped columns are missing or None."
                )
            rows |= pruned
        if bad:
            problem = "the record is damaged, so the stream gives no row for it. The log has the cause."
            raise bad_data(file, min(bad), problem, place=self._reader.place(min(bad)))
        return rows

    def _of_code(self, shard: Shard, offsets: list[int]) -> dict[int, Row]:
        """A generator gets other random numbers on each pass, and an iterable gets the epoch. An origin has neither."""
        extent = Extent(shard, 0, shard.size, random_key=0)
        if self.node.config.rows != (0, None):  # under `take` and `skip`, every pass is this one
            return rows_at(self._reader, extent, offsets).rows
        compared = sorted({*offsets, *range(_ROWS_COMPARED)})
        one, other = (
            rows_at(self._reader, each, compared).rows for each in (extent, extent._replace(random_key=1, epoch=1))
        )
        if not same(one, other, if_unknown=True):
            raise ResumableError(
                f"{shard.name} gives other rows with other random numbers or in another epoch, so an origin does not "
                "tell which row it was. Use stream.documents, which runs the step again."
            )
        return {offset: one[offset] for offset in offsets if offset in one}

    @cached_property
    def _reader(self) -> Reader:
        node = self.node
        reader = replace(node.reader.with_all_columns(), skip_bad=True)
        if node.facts is not None and (node.reader.wanted == ALL_COLUMNS or node.found.get("rules", 1) == 1):
            return reader.with_inferred(node.found.get("format", {})).following(node.found.get("rules", 1))
        if node not in _inferred:
            first = next((shard for shard in node.files.shards if shard.size), None)
            with warnings.catch_warnings():  # they are about resuming, and the stream gives them
                warnings.simplefilter("ignore", ResumableWarning)
                _inferred[node] = reader.infer(first) if first and reader.seeks else {}
        return reader.with_inferred(_inferred[node])

    def decoded(self, row: Row, address: Address) -> Row:
        try:
            return self.node.decoding([row])[0] if self.node.decoding else row
        except MisfitError as misfit:
            place = self._place(address)
            raise bad_data(address.file, address.offset, misfit.problem, column=misfit.column, place=place) from misfit

    def lacks(self, address: Address) -> str:
        if not (place := self._place(address)):
            return f'{self.node.reader.name} has origins {"with" if address.batch is None else "without"} a "batch"'
        return f"no row starts at {place}, which is inside a row, left out by the source's options, or past the end"

    def _place(self, address: Address) -> str | None:
        offset = self.node.reader.offset_of(address.offset, address.batch)
        return None if offset is None else self.node.reader.place(offset)


Source = IndexedSource | FileSource


def sources_below(node: Node, names: tuple[str, ...] = ()) -> Iterator[Source]:
    """In the order of `nodes_in`."""
    if isinstance(node, Files):
        yield FileSource(node, names)
    elif isinstance(node, Indexed):
        yield IndexedSource(node, names)
    for index, parent in enumerate(node.parents):
        yield from sources_below(parent, (*names, node.config.names[index]) if isinstance(node, Mix) else names)
