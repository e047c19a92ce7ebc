"""The names under which a profile and a warning show the nodes of a plan."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from ..ledger.route import Route

if TYPE_CHECKING:
    from .node import Node

ALL_SOURCES = "all"


class Label(NamedTuple):
    source: str
    """Its name in a mix, or else its files. `ALL_SOURCES` above the place where several come together."""
    stage: str


def name_in_mix(node: "Node", consumer: "Node", route: Route) -> str | None:
    """The name that `consumer` has for its parent, if it is a mix. One node may be there under several names."""
    names = consumer.parent_names
    if not names or node not in consumer.parents:
        return None
    return names[route.branches[-1] if route.branches else consumer.parents.index(node)]


def label_of(node: "Node", mix_names: Sequence[str]) -> Label:
    """The second `map <lambda>` of a source is `map <lambda> #2`."""
    stage, alike = node.config.label, 1
    while len(node.parents) == 1:
        node = node.parents[0]
        alike += node.config.label == stage
    source = "/".join(mix_names) or (ALL_SOURCES if node.parents else node.source_name)
    return Label(source, stage if alike == 1 else f"{stage} #{alike}")
