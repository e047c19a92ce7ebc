"""The sources of a plan, as a change sees them."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.description import Description, FileSummary, sources_of
from ..core.node import Node
from ..ledger.assignments import Absent
from ..sources.files.file_list import unpack
from ..stages.concat import Concat
from ..stages.convert import Convert
from ..stages.group import Group
from ..stages.interleave.node import Interleave
from ..stages.map import Map
from ..stages.mix.node import Mix
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..stages.take_in_order import TakeInOrder
from ..storage.settings import Shard

Path = tuple[int, ...]
"""The parent that is taken at each node of a description, from the top."""


@dataclass(eq=False)
class Source:
    """Files, map-style data, or a stage that counts rows together with all that is below it."""

    description: Description
    above: tuple[Description, ...] = ()
    """The stages that its rows go through, in that order."""
    path: Path = ()
    branches: tuple[int, ...] = ()
    """As in `Route`."""
    name: str = ""
    """Its name in the nearest `rs.mix` above it."""

    @property
    def kind(self) -> str:
        return self.description["kind"]

    @property
    def title(self) -> str:
        """For messages."""
        return f"{self.name!r} ({title_of(self.description)})" if self.name else title_of(self.description)


@dataclass(eq=False)
class SavedSource(Source):
    absent: dict[int, Absent] = field(default_factory=dict)
    """By lane, if it had left the plan before the state was saved."""
    shards: list[Shard] | None = None
    """Its files, if they are known. For a `skip` that reads the rest of its source as usual, those of that source."""

    @property
    def is_listed(self) -> bool:
        """Whether all that is needed to work out its remainder is known."""
        return self.shards is not None or not self.divided_files

    @property
    def divided_files(self) -> FileSummary | None:
        """The files that its lanes divide among them."""
        is_split = self.kind == Select.kind and "rows" in self.description.get("facts", {})
        return (sources_of(self.description)[0] if is_split else self.description).get("files")


def mixes_above(source: Source) -> list[tuple[Description, str]]:
    """Each `rs.mix` that its rows go through, with their name there."""
    places = zip(source.above, reversed(source.path))
    return [(stage, stage["names"][index]) for stage, index in places if stage["kind"] == Mix.kind]


def title_of(description: Description) -> str:
    if "files" in description:
        files = description["files"]
        if not files["root"]:
            return "an iterable" if description["format"] == "iterable" else "a generator"
        first = unpack(files["list"])[0].name if "list" in files and files["count"] else "*"
        return files["root"] + first + (f" ({files['count']:,} files)" if files["count"] != 1 else "")
    if "items" in description:
        return f"map-style data of {description['items']:,} items"
    return " and ".join(map(title_of, description.get("from", [])))


def counts_rows(description: Description) -> bool:
    """Whether the node chooses or pairs rows by their numbers. See `ShardByRow.keeps_numbers`."""
    if description["kind"] != ShardByRow.kind:
        return description["kind"] == Select.kind
    (parent,) = description["from"]
    return parent["kind"] not in (Map.kind, Group.kind) or parent.get("function") == "add_column_fn"


def sources_in(plan: Description) -> list[Source]:
    return list(_sources(Source(plan)))


def _sources(node: Source) -> Iterator[Source]:
    description = node.description
    if counts_rows(description) or "files" in description or "items" in description:
        yield node
        return
    branches = node.kind in (Mix.kind, Interleave.kind, Concat.kind, ShardByRow.kind, TakeInOrder.kind)
    for index, parent in enumerate(description.get("from", [])):
        below = (*node.branches, index) if branches else node.branches
        name = description["names"][index] if node.kind == Mix.kind else node.name
        yield from _sources(Source(parent, (description, *node.above), (*node.path, index), below, name))


def described(node: Node) -> tuple[Node, list[Convert]]:
    """The first node from `node` down that a description has, and the conversions above it, lowest first."""
    hidden: list[Convert] = []
    while isinstance(node, Convert) and not node.is_described:
        hidden.insert(0, node)
        node = node.parent
    return node, hidden


def node_at(root: Node, path: Path) -> tuple[Node, list[Convert]]:
    """Like `described`, for the node at `path`."""
    for index in path:
        root = described(root)[0].parents[index]
    return described(root)


def under(conversions: list[Convert], node: Node) -> Node:
    for each in conversions:
        node = each.on(node)
    return node
