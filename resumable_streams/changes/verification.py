"""Finding out whether functions have changed in a way that matters, when nothing in a description shows it."""

from contextlib import closing, suppress
from dataclasses import replace

from ..core.node import nodes_in
from ..errors import BadDataError, DataChangedError, StateMismatchError
from ..ledger.writer import NO_ENTRY, LedgerWriter
from ..stages.map import FilterConfig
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
    with closing(lane), suppress(BadDataError):  # reading will reach the damage and report it
        try:
            snapshot.plan.root.cursor(lane, position).ready()
        except DataChangedError:
            raise
        except StateMismatchError:
            return False
    for slice_id, saved in (lazy_ledger.whole() if lazy_ledger else {}).items():
        found = lane.ledger_writer.pending.get(slice_id, NO_ENTRY)
        if saved.done.union(saved.begun).without(found.done.union(found.begun)).value:
            return False
        if strictly and saved.done.without(found.done).value:
            return False
    return True
