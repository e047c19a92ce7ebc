"""The sources of a plan, each with its place in the plan."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

from ..core.config import Config
from ..core.node import Node, described
from ..ledger.assignments import Absent
from ..sources.base import Pinned, Source, sources_in
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import FileList, FileSummary
from ..stages.mix.config import MixConfig
from ..storage.settings import Shard

Path = tuple[int, ...]
"""The parent that is taken at each node, from the top. Stages that a state leaves out do not count."""


@dataclass(eq=False)
class PlacedSource:
    """A change treats a pinned stage, with all that is below it, as one source."""

    node: Source | Pinned
    above: tuple[Config, ...] = ()
    """The stages that its rows go through, in that order."""
    path: Path = ()
    branches: tuple[int, ...] = ()
    """As in `Route`."""
    name: str = ""
    """Its name in the nearest `rs.mix` above it."""

    @property
    def is_pinned(self) -> bool:
        return isinstance(self.node, Pinned)

    @property
    def corpus(self) -> Corpus | None:
        return None if isinstance(self.node, Pinned) else self.node.corpus

    @property
    def title(self) -> str:
        """For messages."""
        title = " and ".join(source.config.title for source in sources_in(self.node))
        return f"{self.name!r} ({title})" if self.name else title

    @property
    def mixes(self) -> list[tuple[MixConfig, str]]:
        """Each `rs.mix` that its rows go through, with their name there."""
        places = zip(self.above, reversed(self.path))
        return [(stage, stage.names[index]) for stage, index in places if isinstance(stage, MixConfig)]


@dataclass(eq=False)
class SavedSource(PlacedSource):
    absent: dict[int, Absent] = field(default_factory=dict)
    """By lane, if it had left the plan before the state was saved."""
    shards: list[Shard] | None = None
    """The list that `divided_files` sums up, if it is known."""

    @property
    def divided_files(self) -> FileSummary | None:
        """The files that its lanes divide among them."""
        source = self.node.divided_source if isinstance(self.node, Pinned) else self.node
        return source.corpus.config.summary if source and source.corpus else None

    @cached_property
    def listed_corpus(self) -> Corpus:
        """Its corpus, with the names and sizes of its files."""
        assert self.corpus
        return replace(self.corpus, files=FileList(self.corpus.files.root, self.shards or []))

    @property
    def is_listed(self) -> bool:
        """Whether all that is needed to work out its remainder is known."""
        return self.shards is not None or not self.divided_files

    @property
    def is_part(self) -> bool:
        """Whether it is only some files that have left a source."""
        return bool(self.corpus and self.corpus.config.is_part)


def placed_sources(root: Node) -> list[PlacedSource]:
    return list(_placed(root, (), (), (), ""))


def _placed(
    node: Node, above: tuple[Config, ...], path: Path, branches: tuple[int, ...], name: str
) -> Iterator[PlacedSource]:
    node = described(node)
    if isinstance(node, (Source, Pinned)):
        yield PlacedSource(node, above, path, branches, name)
        return
    for index, parent in enumerate(node.parents):
        below = (*branches, index) if node.links[index].is_branch else branches
        own_name = node.parent_names[index] if node.parent_names else name
        yield from _placed(parent, (node.config, *above), (*path, index), below, own_name)


def outermost_mix(root: Node) -> MixConfig | None:
    return next((source.mixes[-1][0] for source in placed_sources(root) if source.mixes), None)
