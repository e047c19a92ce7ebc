"""The order of the first release, which a run that began with it keeps.

Readers have rules of their own for which records are rows: see `RULES` in `formats/base.py`.
"""

from dataclasses import replace

from ..core.node import Node, walk
from ..core.rules import Rules
from ..sources.files import Files
from ..sources.indexed import Indexed
from ..stages.shard_by_row import ShardByRow

RULES = Rules(
    version=1,
    separates_equal_names=False,
    shares_few_files=False,
    rotates_shares=False,
    draws_by_rows_left=False,
    separates_random_numbers=False,
    numpy_as_usual=False,
)


def as_released(node: Node) -> Node:
    """The pipeline as that release built it: a shuffle never reached the shards below a map with indices."""
    parents = (node.unshuffled,) if isinstance(node, ShardByRow) and node.unshuffled else node.parents
    return replace(node, parents=tuple(map(as_released, parents)))


def size_of(source: Node) -> float:
    """Its weight in a shuffled concatenation: the bytes of its files, and the items of its map-style data."""
    size = sum(each.files.summary["bytes"] for each in walk(source) if isinstance(each, Files))
    return float(size + sum(each.length for each in walk(source) if isinstance(each, Indexed)))
