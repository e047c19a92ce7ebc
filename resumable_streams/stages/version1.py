"""The order of the first release, which a run that began with it keeps.

Readers have rules of their own for which records are rows: see `RULES` in `formats/base.py`.
"""

from dataclasses import replace

from ..core.branches import BranchesResolved
from ..core.node import Node, walk
from ..core.plan import Plan
from ..core.rules import Rules
from ..sources.files.node import Files
from ..sources.indexed import Indexed
from .interleave.node import Interleave
from .shard_by_row import ShardByRow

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
    return replace(plan, root=_as_released(plan.root), rules=RULES)


def _as_released(node: Node) -> Node:
    """A shuffle never reached the shards below a map with indices, and a shuffled concatenation went by bytes."""
    parents = (node.unshuffled,) if isinstance(node, ShardByRow) and node.unshuffled else node.parents
    node = replace(node, parents=tuple(map(_as_released, parents)))
    if isinstance(node, Interleave) and node.by_size:
        return replace(node, resolved=BranchesResolved(rows=list(map(size_of, node.parents))))
    return node


def size_of(source: Node) -> float:
    """Its weight in a shuffled concatenation: the bytes of its files, and the items of its map-style data."""
    size = sum(each.files.summary["bytes"] for each in walk(source) if isinstance(each, Files))
    return float(size + sum(each.length for each in walk(source) if isinstance(each, Indexed)))
