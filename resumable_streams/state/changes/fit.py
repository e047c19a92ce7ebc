"""Fitting a saved plan to the present one, node by node."""

from dataclasses import replace
from typing import cast

from ...core.description import Description
from ...core.node import Node, Stage
from ...core.position import Position, StageAnchor
from ...errors import StateMismatchError
from ...sources.files import Files
from ...stages.concat import Concat
from ...stages.convert import Convert
from ...stages.mix import Mix
from ...stages.select import Select
from ...stages.shard_by_row import ShardByRow
from ...stages.zip import Zip
from .context import Fitted, RestoreContext, another_pipeline, compare, unmoved
from .files import fit_files
from .mixes import fit_concat, fit_mix
from .sources import match_sources


def fit(node: Node, saved: Description, context: RestoreContext) -> Fitted:
    """`node` with what the saved one had resolved, and the way from a saved position to its own. Or a refusal."""
    if isinstance(node, Convert):
        if node.columns:
            compare(node, saved)
        parent, move = fit(node.parent, saved["from"][0] if node.columns else saved, context)
        return node.on(parent), move
    compare(node, saved)
    if isinstance(node, Files):
        return fit_files(node, saved, context)
    if isinstance(node, Mix):
        return fit_mix(node, saved, match_sources(node, saved, context, fit), context)
    if isinstance(node, Concat):
        return fit_concat(node, match_sources(node, saved, context, fit))
    if len(saved.get("from", [])) != len(node.parents):
        raise another_pipeline(f"it joins the columns of {len(saved['from'])} sources, not {len(node.parents)}")

    additions, removals = context.additions, context.removals
    fitted = [fit(parent, old, context) for parent, old in zip(node.parents, saved.get("from", []))]
    _refuse_renumbering(node, context.additions > additions, context.removals > removals, context.lanes)
    node = replace(node, parents=tuple(parent for parent, _ in fitted), resolved=saved.get("facts", {}))

    def move_parent(position: Position) -> Position:
        anchor = cast(StageAnchor | None, position["at"])
        return {**position, "at": {**anchor, "parent": fitted[0][1](anchor["parent"])}} if anchor else position

    return node, move_parent if isinstance(node, Stage) and not isinstance(node, Select) else unmoved


def _refuse_renumbering(node: Node, added: bool, removed: bool, lanes: int) -> None:
    remedy = "Restore the files, or start without a state."
    if isinstance(node, Select) and (added or removed):
        raise StateMismatchError(
            f"Files have changed below a take or skip, which would now select other rows. {remedy}"
        )
    if isinstance(node, Zip) and (added or removed):
        raise StateMismatchError(
            f"Files have changed below concatenate(axis=1), whose rows would not line up. {remedy}"
        )
    if isinstance(node, ShardByRow) and removed and lanes > 1:
        raise StateMismatchError(
            f"Files were removed or changed below {node.reason}, which numbers the rows. The lanes would disagree "
            f"about the numbers. {remedy}"
        )
