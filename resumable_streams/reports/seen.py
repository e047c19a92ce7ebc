"""`stream.seen` and `stream.unseen`: the remainder that a change would work out, as rows."""

from collections.abc import Iterator
from dataclasses import replace

from ..changes.leaves import leaves_of
from ..changes.recovery import Recovery
from ..changes.remainder import Remainder, RemainderFinder, SavedLane
from ..changes.restore import Wanted, restore
from ..core.block import Row
from ..core.plan import Plan
from ..errors import ResumableError, StateMismatchError
from ..hf.map_style import as_trainer_had_it
from ..ledger.bits import Bits
from ..ledger.origins import Address
from ..ledger.slices import Slice
from ..sources.base import Source, UnreadPass
from ..state import checkpoint
from ..state.snapshot import Snapshot
from ..state.upgrade import saved_plan
from .fetch.origins import called, named_sources
from .fetch.saves import read_save


def rows_by_use(plan: Plan, saved: object, name: str | None, *, seen: bool) -> Iterator[Row]:
    """Any refusal comes at the call, and not at the first row."""
    if not all(isinstance(leaf.node, Source) for leaf in leaves_of(plan.root)):
        raise ResumableError(
            "seen and unseen cannot tell the source rows below a stage that numbers its rows: a map or filter with "
            "indices, or a take or skip after a filter. For a hold-out, use split on each source."
        )
    snapshot = _restored(plan, saved)
    root, parts = snapshot.plan.root, []
    remainders, sources = _finder(snapshot).remainders, list(named_sources(root))
    wanted = called(sources, name)
    for leaf, source in zip(leaves_of(root), sources):
        if source in wanted and isinstance(leaf.node, Source):
            parts.append(leaf.node.rows_by_use(list(map(_unread, remainders[leaf.branches])), seen=seen))
    return (_shown(row, address, plan.origin_column) for part in parts for address, row in part)


def _restored(plan: Plan, saved: object) -> Snapshot:
    state, manifest, _, folder = read_save(saved, needs_steps=False)
    plan = as_trainer_had_it(plan, saved_plan(state), state["features"], state["seed"])
    windows = checkpoint.windows_of(folder) if folder else None
    try:
        return restore(replace(plan, excluded=state.get("excluded")), Wanted(None), state, (), manifest, windows)
    except StateMismatchError as error:
        problem = str(error).partition(" Build the stream as it was")[0]
        raise type(error)(f"{problem} seen and unseen need the stream as it was at this checkpoint.") from error


def _finder(snapshot: Snapshot) -> RemainderFinder:
    """A row of which the model has had a part counts as done."""
    root, recovery, lanes = snapshot.plan.root, Recovery(can_run=lambda node: True), []
    for number, (_, position, lazy_ledger, *_) in snapshot.lanes.items():
        lane = snapshot.lane(number)
        ledger = lazy_ledger.whole() if lazy_ledger else recovery.ledger(root, lane, position)
        ledger = {name: entry._replace(done=entry.done.union(entry.begun)) for name, entry in ledger.items()}
        lanes.append(SavedLane(lane, position, ledger))
    return RemainderFinder(root, lanes, recovery, same_functions=True)


def _unread(remainder: Remainder) -> UnreadPass:
    return UnreadPass(list(map(_without_begun_documents, remainder.slices)), remainder.hands, remainder.unmet)


def _without_begun_documents(slice_: Slice) -> Slice:
    if not slice_.tokens:
        return slice_
    return slice_.but(done=Bits.parse(slice_.done).union(Bits.of([row for row, _ in slice_.tokens])).text(), tokens=())


def _shown(row: Row, address: Address, column: str | None) -> Row:
    return {**row, column: address.shown()} if column and isinstance(row, dict) else row
