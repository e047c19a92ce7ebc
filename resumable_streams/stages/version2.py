"""The order of format 2, which a run that began with it keeps until its pipeline is changed."""

from dataclasses import replace

from ..core.node import Node, nodes_in
from ..core.plan import Plan
from ..core.rules import Rules
from ..sources.base import Pinned
from ..sources.files.node import Files
from .interleave.node import Interleave
from .mix.node import Mix
from .repeat import Repeat
from .shard_by_row import ShardByRow, ShardByRowConfig
from .take_in_order import Subset, TakeInOrder

RULES = Rules(version=2)


def as_released(plan: Plan, *, shuffles_pass_indices: bool = True) -> Plan:
    return replace(plan, root=_as_released(plan.root, shuffles_pass_indices), rules=RULES)


def _as_released(node: Node, shuffles_pass_indices: bool) -> Node:
    if isinstance(node, Subset):
        node = node.as_in_format_2()
    if isinstance(node, ShardByRow) and node.was_free:
        parent = node.parent
        for shuffling in node.shuffles if shuffles_pass_indices else ():
            parent = parent.shuffled(shuffling)
        node = ShardByRow(parents=(parent,), reason=node.reason)
    node = replace(node, parents=tuple(_as_released(parent, shuffles_pass_indices) for parent in node.parents))
    if isinstance(node, ShardByRow):
        return replace(node, config=ShardByRowConfig())
    if isinstance(node, Repeat):
        return replace(node, rounds_up=True)
    if isinstance(node, Files):
        return replace(node, shuffling=None)
    if isinstance(node, (Mix, TakeInOrder)) or (isinstance(node, Interleave) and not node.config.by_size):
        return replace(node, facts={})  # these found nothing out before they began
    return node


def can_take_present_order(plan: Plan) -> bool:
    """Not if some stage has chosen rows by their numbers, since it would then choose others."""
    return not any(isinstance(node, (Pinned, Subset)) for node in nodes_in(plan.root))
