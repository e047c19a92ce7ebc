"""Finding each saved source of a mix or a concatenation among the present ones."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import count
from typing import TypeVar, cast

from ...core.branches import BranchesResolved
from ...core.description import Description, sources_of
from ...core.node import Node, walk
from ...errors import DataChangedError, StateMismatchError
from ...sources.files import Files
from .context import Fitted, Move, RestoreContext, unmoved
from .files import shared_files

T = TypeVar("T")
Fit = Callable[[Node, Description, RestoreContext], Fitted]


@dataclass
class Matching:
    parents: tuple[Node, ...]
    saved_index: list[int | None]
    """For each present source, which saved one it is. None for one that was added."""
    moves: list[Move]
    changed: list[bool]
    lost: list[int]
    """The saved sources that are gone."""
    saved_branches: list[int]

    @property
    def same_sources(self) -> bool:
        return not self.lost and self.saved_index == list(range(len(self.parents)))

    @property
    def reordered(self) -> bool:
        kept = [old for old in self.saved_index if old is not None]
        return bool(self.lost) or kept != sorted(kept)

    @property
    def resolved(self) -> BranchesResolved:
        """Each source keeps its branch number, and so its random numbers."""
        unused = count(max(self.saved_branches, default=-1) + 1)
        branches = [next(unused) if old is None else self.saved_branches[old] for old in self.saved_index]
        return {} if branches == list(range(len(branches))) else {"branches": branches}

    def in_new_order(self, values: Sequence[T], for_added: T) -> list[T]:
        return [for_added if old is None else values[old] for old in self.saved_index]


def match_sources(node: Node, description: Description, context: RestoreContext, fit: Fit) -> Matching:
    saved = description.get("from", [])
    if "files" in context.allow:
        indices = _pair(node, saved, context, fit)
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
        parent, move = (parent, unmoved) if index is None else fit(parent, saved[index], context)
        parents.append(parent)
        moves.append(move)
        changed.append((context.additions, context.removals) != before)
    lost = [index for index in range(len(saved)) if index not in indices]
    context.additions += indices.count(None)
    context.removals += len(lost)
    branches = cast(BranchesResolved, description.get("facts", {})).get("branches", list(range(len(saved))))
    return Matching(tuple(parents), indices, moves, changed, lost, branches)


def _pair(node: Node, saved: list[Description], context: RestoreContext, fit: Fit) -> list[int | None]:
    """Identical data pairs first, then data that shares files."""
    scored = sorted(
        (-score, abs(new - old), new, old)
        for new, parent in enumerate(node.parents)
        for old, description in enumerate(saved)
        if (score := _likeness(parent, description, context, fit))
    )
    indices: list[int | None] = [None] * len(node.parents)
    for *_, new, old in scored:
        if indices[new] is None and old not in indices:
            indices[new] = old
    return indices


def _likeness(node: Node, saved: Description, context: RestoreContext, fit: Fit) -> float:
    sources = [each for each in walk(node) if not each.parents]
    score = sum(_shared_data(source, old, context) for source in sources for old in sources_of(saved))
    if score:  # the same files may feed two pipelines of one mix, so one that fits wins
        try:
            fit(node, saved, copy.copy(context))
        except StateMismatchError:
            return score / 1e6
    return score


def _shared_data(source: Node, saved: Description, context: RestoreContext) -> float:
    if saved["kind"] != source.kind:
        return 0
    if isinstance(source, Files):
        return shared_files(source.files, saved["files"], context)
    return float(all(saved.get(name) == value for name, value in source.arguments().items()))
