"""Joining a saved plan, which has the facts, with the present one, which has the functions and the files."""

from dataclasses import replace

from ..core.node import Node, described, nodes_in
from ..sources.base import Divisible, Source, corpora_in
from ..sources.files.file_list import FileList
from ..sources.files.span_reader import GONE
from .matching import Matching
from .sources import Path, SavedSource


def with_saved_facts(node: Node, saved: Node) -> Node:
    """Copies what the saved run inferred (column types, the place of a `skip`) into the same plan as it is now."""
    own = described(node)
    parents = tuple(map(with_saved_facts, own.parents, saved.parents))
    return in_place_of(node, replace(own, parents=parents).with_facts_of(saved))


def with_sources_facts(node: Node, saved: Node | None, matching: Matching, path: Path, *, present_rules: bool) -> Node:
    """Like `with_saved_facts`, for a plan that has changed. `saved` is None unless its stages are the same."""
    own = described(node)
    match = next((each for each in matching.matches if each.source.path == path), None)
    if match is None:
        parents = tuple(
            with_sources_facts(parent, saved and saved.parents[i], matching, (*path, i), present_rules=present_rules)
            for i, parent in enumerate(own.parents)
        )
        own = replace(own, parents=parents)
        if saved:
            own = own.after_change(saved, present_rules=present_rules)
    elif match.saved and match.saved.is_pinned:
        own = with_saved_facts(own, match.saved.node)
    elif match.predecessor:
        own = own.after_change(match.predecessor.node, present_rules=present_rules)
    return in_place_of(node, own)


def in_place_of(node: Node, new: Node) -> Node:
    """`new`, under the stages at the top of `node` that a state leaves out."""
    return new if node.is_saved else replace(node, parents=(in_place_of(node.parents[0], new),))


class RunnablePlan:
    """A saved plan, with the present functions, files and readers wherever they are known to be the saved ones."""

    def __init__(self, saved: Node, present: Node, matching: Matching, *, same_functions: bool) -> None:
        self._matching, self.same_functions = matching, same_functions
        self._sources = {source.path: source for source in matching.in_plan}
        self._cannot_run: set[Node] = set()
        self._twins: dict[Path, Node] = {}
        for source in matching.in_plan:
            if same_functions and (match := matching.match_of(source)):
                self._add_twins(source.path, match.source.path, present)
        self.root = self._node(saved, (), None)

    def _add_twins(self, saved_path: Path, path: Path, node: Node) -> None:
        self._twins[()] = node
        for depth, index in enumerate(path, 1):
            node = self._twins[saved_path[:depth]] = described(node).parents[index]

    def can_run(self, node: Node) -> bool:
        """Whether `node` gives the rows that it gave in the saved run, as long as it meets no file that is gone."""
        if not self._cannot_run.isdisjoint(nodes_in(node)):
            return False
        # A state does not have the casts and decoders, which can skip rows too.
        skips = any(corpus.reader.skip_bad for corpus in corpora_in(node))
        return self.same_functions or isinstance(node, Divisible) or not skips

    def _node(self, saved: Node, path: Path, inside: SavedSource | None) -> Node:
        """`inside` is the pinned stage, if the node is below one that has left."""
        source, twin = self._sources.get(path), self._twins.get(path)
        match = source and self._matching.match_of(source)
        if source and source.is_pinned:
            inside = source
        if match and inside:
            node = with_saved_facts(match.source.node, saved)
        elif isinstance(saved, Source) and saved.corpus:
            node = self._with_files(saved, inside or source)
        else:
            parents = tuple(self._node(each, (*path, index), inside) for index, each in enumerate(saved.parents))
            if twin and described(twin).kind == saved.kind:
                node = replace(described(twin), config=saved.config, parents=parents, facts=saved.facts)
            else:
                node = replace(saved, parents=parents)
                if node.depends_on_values:
                    self._cannot_run.add(node)
        if not saved.parents and not match:
            self._cannot_run.add(node)
        return in_place_of(twin, node) if twin else node

    def _with_files(self, node: Source, source: SavedSource | None) -> Source:
        assert node.corpus and source
        shards = [each._replace(recipe=GONE) for each in source.shards or []]
        reader = node.corpus.given_reader
        for _, claim in reversed(self._matching.claims_on(source)):
            reader = claim.present.given_reader
            for file, place in enumerate(claim.places):
                if place is not None:
                    shards[file] = claim.present.files.shards[place]
        return node.with_files(FileList(node.corpus.files.root, shards), reader)
