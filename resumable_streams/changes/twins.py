"""Sources that look alike, such as two filters over the same files. A change must not guess which is which."""

from dataclasses import replace

from ..core.node import Node
from ..errors import StateMismatchError
from ..state.snapshot import Snapshot
from .matching import Match, Matching
from .saved_plan import RunnablePlan
from .verification import still_fits


def refuse_doubtful_twins(saved: Snapshot, present: Node, matching: Matching) -> None:
    """Twins go on if the plan has its old shape, and they give the saved blocks at their old places."""
    if not (match := next((each for each in matching.matches if each.twin), None)):
        return
    if len(matching.matches) == len(matching.in_plan) and all(map(_is_in_its_place, matching.matches)):
        root = RunnablePlan(saved.plan.root, present, matching, same_functions=True).root
        runnable = replace(saved, plan=replace(saved.plan, root=root))
        if all(still_fits(runnable, number) for number, lane in saved.lanes.items() if lane.lazy_ledger):
            return
    raise StateMismatchError(
        f"Two sources of {match.source.title} look alike, so it is not known which of them had read which rows. Name "
        "them in a resume that changes nothing else: give their functions different names (def is_english), or wrap a "
        "lone source in rs.mix. Save, and then make this change."
    )


def _is_in_its_place(match: Match) -> bool:
    saved, present = match.saved, match.source
    if saved is None or saved.absent or saved.path != present.path:
        return False
    return [stage.kind for stage in saved.above] == [stage.kind for stage in present.above]
