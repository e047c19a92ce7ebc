"""What nodes with several sources share: finding each saved source among the present ones."""

import copy
from dataclasses import dataclass

from ...core.node import Description, Move, Node, RestoreContext
from ...errors import DataChangedError, StateMismatchError


@dataclass
class Matching:
    parents: tuple[Node, ...]
    saved_index: list[int | None]
    """For each present source, which saved one it is. None for one that was added."""
    moves: list[Move]
    changed: list[bool]
    lost: list[int]
    """The saved sources that are gone."""

    @property
    def same_sources(self) -> bool:
        return not self.lost and self.saved_index == list(range(len(self.parents)))


def match_sources(node: Node, saved: list[Description], context: RestoreContext) -> Matching:
    if "files" in context.allow:
        indices = _pair(node, saved, context)
    elif len(saved) == len(node.parents):
        indices = list(range(len(saved)))
    else:
        raise DataChangedError(
            f"This state was saved with {len(saved)} sources in its {node.kind}, and there are {len(node.parents)} "
            'now. Restore them, or pass allow={"files"} to load_state_dict to go on with these.'
        )
    parents, moves, changed = [], [], []
    for parent, index in zip(node.parents, indices):
        before = (context.additions, context.removals)
        parent, move = (parent, dict) if index is None else parent.fit(saved[index], context)
        parents.append(parent)
        moves.append(move)
        changed.append((context.additions, context.removals) != before)
    lost = [index for index in range(len(saved)) if index not in indices]
    context.additions += indices.count(None)
    context.removals += len(lost)
    return Matching(tuple(parents), indices, moves, changed, lost)


def _pair(node: Node, saved: list[Description], context: RestoreContext) -> list[int | None]:
    """Identical data pairs first, then data that shares files."""
    scored = sorted(
        (-score, abs(new - old), new, old)
        for new, parent in enumerate(node.parents)
        for old, description in enumerate(saved)
        if (score := _likeness(parent, description, context))
    )
    indices: list[int | None] = [None] * len(node.parents)
    for *_, new, old in scored:
        if indices[new] is None and old not in indices:
            indices[new] = old
    return indices


def _likeness(node: Node, saved: Description, context: RestoreContext) -> float:
    sources = [each for each in node.walk() if not each.parents]
    score = sum(source.likeness(old, context) for source in sources for old in sources_of(saved))
    if score:  # the same files may feed two pipelines of one mix
        try:
            node.fit(saved, copy.copy(context))
        except StateMismatchError:
            return score / 1e6
    return score


def sources_of(description: Description) -> list[Description]:
    parents = description.get("from")
    return [source for parent in parents for source in sources_of(parent)] if parents else [description]
