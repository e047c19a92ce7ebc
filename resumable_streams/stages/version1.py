"""The order of format 1, which a run that began with it keeps.

Readers have rules of their own for which records are rows: see `RULES` in `formats/base.py`.
"""

from dataclasses import replace

from ..core.node import Node
from ..core.plan import Plan
from ..core.rules import Rules
from ..sources.base import Source, sources_in
from . import version2
from .interleave.config import EACH_ROW_ONCE
from .interleave.node import Interleave

RULES = Rules(
    version=1,
    separates_equal_names=False,
    shares_few_files=False,
    rotates_shares=False,
    draws_by_rows_left=False,
    separates_random_numbers=False,
    loads_items_together=False,
    numpy_as_usual=False,
)


def as_released(plan: Plan) -> Plan:
    return replace(plan, root=_as_released(version2.as_released(plan, shuffles_pass_indices=False).root), rules=RULES)


def _as_released(node: Node) -> Node:
    """A shuffled concatenation went by bytes."""
    node = replace(node, parents=tuple(map(_as_released, node.parents)))
    if isinstance(node, Interleave) and node.config.by_size:
        return node.with_sizes(_sizes_of(node))
    return node


def with_sizes_marked(saved: Node) -> Node:
    """Format 1 shows a shuffled concatenation only by weights that are the sizes of its sources."""
    saved = replace(saved, parents=tuple(map(with_sizes_marked, saved.parents)))
    if isinstance(saved, Interleave) and not saved.config.in_turn:
        by_size = saved.config.stopping_strategy == EACH_ROW_ONCE and saved.config.weights == _sizes_of(saved)
        return replace(saved, config=saved.config.but(by_size=by_size))
    return saved


def _sizes_of(node: Node) -> list[float]:
    """The bytes of each parent's files, whatever `take` and `skip` select, and the items of its map-style data."""
    return [float(sum(map(_size_of, sources_in(parent)))) for parent in node.parents]


def _size_of(source: Source) -> int:
    return source.corpus.config.summary["bytes"] if source.corpus else source.data_size
