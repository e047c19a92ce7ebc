"""`concatenate_datasets` along rows."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from ..core.block import START, Block, Lane, Position
from ..core.node import Description, Move, Node, RestoreContext
from ..state.changes.sources import match_sources
from .mix import Mix


@dataclass(frozen=True, kw_only=True, eq=False)
class Concat(Node):
    kind: ClassVar[str] = "concatenate"

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        # Finished sources keep their position, so that files added to them later are found.
        anchor = anchor or {"todo": list(range(len(self.parents))), "sources": [START] * len(self.parents)}
        todo, sources = anchor["todo"], anchor["sources"]
        for done, index in enumerate(todo):
            if index is None:  # a source has left or joined here since the state was saved
                lane.rebuilding.disturbances += 1
                continue
            left = todo[done:]
            for rows, origins, start, end in self.parents[index].open(lane, sources[index]):
                before, sources = ([*sources[:index], each, *sources[index + 1 :]] for each in (start, end))
                yield Block(
                    rows, origins, {"at": {"todo": left, "sources": before}}, {"at": {"todo": left, "sources": sources}}
                )

    @property
    def length(self) -> int | None:
        lengths = [parent.length for parent in self.parents if parent.length is not None]
        return sum(lengths) if len(lengths) == len(self.parents) else None

    def shuffled(self, seed: int | None, streams: int) -> Node:
        """Shards of all sources mix, so each source is drawn in proportion to its size."""
        each = max(1, streams // max(1, len(self.parents)))
        parents = [parent.shuffled(seed, each) for parent in self.parents]
        parents.sort(key=_identity)  # `datasets` has put them in an order that depends on its version
        return Mix(parents=tuple(parents), seed=seed, strategy="all_exhausted_without_replacement", by_size=True)

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        self.compare(saved)
        match = match_sources(self, saved.get("from", []), context)

        def move(position: Position) -> Position:
            if not (anchor := position["at"]):
                return position
            pairs = list(zip(match.saved_index, match.moves))
            todo = [
                None if old is None or old in match.lost else match.saved_index.index(old) for old in anchor["todo"]
            ]
            again = [new for new, old in enumerate(match.saved_index) if old is None or match.changed[new]]
            if again := [new for new in again if new not in todo]:
                todo += [None, *again]
            sources = [START if old is None else inner(anchor["sources"][old]) for old, inner in pairs]
            return {**position, "at": {"todo": todo, "sources": sources}}

        return replace(self, parents=match.parents, facts={}), move


def _identity(node: Node) -> list[str]:
    return [
        str((each.arguments(), each.metadata().get("files", {}).get("digest")))
        for each in node.walk()
        if not each.parents
    ]
