"""Finding out whether functions have changed in a way that matters, when nothing in a description shows it."""

from contextlib import closing, suppress
from dataclasses import replace

from ..core.node import nodes_in
from ..errors import BadDataError, DataChangedError, StateMismatchError
from ..ledger.check import is_within
from ..ledger.writer import NO_ENTRY, LedgerWriter
from ..stages.filter import FilterConfig
from ..state.snapshot import Snapshot


def still_fits(snapshot: Snapshot, number: int, *, strictly: bool = False) -> bool:
    """Whether the lane's blocks in hand come out as they did, and pass over the rows that its ledger has.

    `strictly` is for rows that may come in another order: a done row must then be done again, and not just begun.
    """
    _, position, lazy_ledger, *_ = snapshot.lanes[number]
    if not position["at"]:
        return True
    if lazy_ledger is None and any(isinstance(node.config, FilterConfig) for node in nodes_in(snapshot.plan.root)):
        return False  # without a ledger, a filter that keeps as many other rows would go unnoticed
    lane = replace(snapshot.lane(number), ledger_writer=LedgerWriter(recovering=True, for_all_lanes=True))
    check = lane.rebuilding.check = snapshot.ledger_check(number)
    with closing(lane), suppress(BadDataError):  # reading will reach the damage and report it
        try:
            snapshot.plan.root.on_scratch().cursor(lane, position).ready()
        except DataChangedError:
            raise
        except StateMismatchError:
            return False
    saved, found = lazy_ledger.whole() if lazy_ledger else {}, lane.ledger_writer.pending
    if strictly and any(entry.done.without(found.get(name, NO_ENTRY).done).value for name, entry in saved.items()):
        return False
    return is_within(saved, found) and (check is None or check.holds())
