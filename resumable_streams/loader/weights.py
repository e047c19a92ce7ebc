"""The ranks' agreement on new weights, and the calls that an earlier snapshot lacks."""

from collections import deque
from collections.abc import Mapping
from typing import NamedTuple

from ..errors import ResumableError
from ..stages.mix.schedule import Weights
from ..stages.mix.steered import checked_weights
from ..state.snapshot import Snapshot
from ..state.steering import with_weights
from .missed_calls import announce
from .peers import NoPeers, Tag

_MOST_CALLS = 256  # within one optimizer step


def agreed_weights(snapshot: Snapshot, given: object, peers: NoPeers, tag: Tag) -> Weights | Exception:
    """If any rank has bad or other weights, all get an error, and can still talk."""
    own: Weights | Exception
    try:
        own = checked_weights(snapshot.plan.root, given)
    except (ValueError, ResumableError) as error:
        own = error
    announce(peers, snapshot.rows, "weights")
    of_ranks = peers.gather(tag, str(own) if isinstance(own, Exception) else own)
    if isinstance(own, Exception):
        return own
    for rank, theirs in enumerate(of_ranks):
        if isinstance(theirs, str):
            return ResumableError(f"Rank {rank} cannot set its weights. {theirs}")
    for rank, theirs in enumerate(of_ranks):
        if theirs != of_ranks[0]:
            return ResumableError(
                f"Rank 0 sets the weights {of_ranks[0]}, and rank {rank} {theirs}. Work them out from values that all "
                "ranks share, or broadcast them. The weights stay as they were."
            )
    return own


class _Call(NamedTuple):
    number: int
    epoch: int
    rows: Mapping[int, int]
    """Of each lane."""
    weights: Weights


class Calls:
    """A framework may save a place from before a call, if it holds batches that it has not trained on."""

    def __init__(self) -> None:
        self._calls: deque[_Call] = deque(maxlen=_MOST_CALLS)

    def make(self, snapshot: Snapshot, weights: Weights) -> Snapshot:
        while self._calls and self._calls[-1].number >= snapshot.plan.calls:  # they are from before a load
            self._calls.pop()
        rows = {number: lane.rows for number, lane in snapshot.lanes.items()}
        self._calls.append(_Call(snapshot.plan.calls, snapshot.epoch, rows, weights))
        return with_weights(snapshot, weights)

    def noted_in(self, earlier: Snapshot, count: int) -> Snapshot:
        """`count` is the `Plan.calls` of the present."""
        for number, epoch, rows, weights in self._calls:
            if earlier.plan.calls <= number < count:
                earlier = with_weights(earlier, weights, rows if epoch == earlier.epoch else None)
        return earlier
