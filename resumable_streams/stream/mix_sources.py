"""Reaching the sources of a mix from the top of a plan, for frameworks that treat each by itself."""

from collections.abc import Callable
from dataclasses import replace

from ..core.node import Node, nodes_in
from ..stages.repeat import Repeat
from ..stages.select import Select, SelectConfig
from ..stages.shuffle import Shuffle


def has_mix(root: Node) -> bool:
    return any(node.parent_names for node in nodes_in(root))


def each_source(node: Node, change: Callable[[Node], Node]) -> Node:
    """`node`, with `change` applied to each source of its mix, or to a stage above the mix that may change rows."""
    if has_mix(node) and (node.parent_names or isinstance(node, (Shuffle, Repeat))):
        return replace(node, parents=tuple(each_source(parent, change) for parent in node.parents))
    return change(node)


def heads_of_sources(node: Node, rows: int) -> dict[str, Node]:
    """The first `rows` of each source of a mix, under the stages that come after the mix."""
    found: dict[str, Node] = {}
    for name, parent in zip(node.parent_names, node.parents):
        found |= heads_of_sources(parent, rows) or {name: Select(config=SelectConfig((0, rows)), parents=(parent,))}
    if found or len(node.parents) != 1:
        return found
    below = heads_of_sources(node.parents[0], rows)
    if isinstance(node, (Shuffle, Repeat, Select)):  # they change no row
        return below
    return {name: replace(node, parents=(source,)) for name, source in below.items()}


def names_of_sources(node: Node) -> list[str]:
    """Of the outermost mix, if all rows come through it."""
    while len(node.parents) == 1 and not node.parent_names:
        (node,) = node.parents
    return list(node.parent_names)
