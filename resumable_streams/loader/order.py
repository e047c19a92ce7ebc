"""The global order, as arithmetic that every rank does alike from the same agreement."""

import numpy as np
import numpy.typing as npt

from ..core.round_robin import ENDLESS
from ..randomness import Indices

LIVE, ENDED, FAILED = range(3)
_STATUSES = 4


def report(ready: int, status: int) -> int:
    """What a lane's owner tells the other ranks: its rows at hand, and what comes after them."""
    return ready * _STATUSES + status


def sequence(reports: Indices, turn: int) -> tuple[Indices, int | None]:
    """The lanes of the next rows, as far as they are at hand, and the lane that holds up the rest (None at the end)."""
    lanes = np.roll(np.arange(len(reports)), -turn)
    lanes = lanes[reports[lanes] != report(0, ENDED)]
    ready, status = np.divmod(reports[lanes], _STATUSES)
    has_row = np.arange(ready.max(initial=0) + 1)[:, None] < ready
    waits = np.flatnonzero(~has_row & (status != ENDED))
    places = np.flatnonzero(has_row.ravel()[: waits[0] if len(waits) else None])
    return lanes[places % max(1, len(lanes))], int(lanes[waits[0] % len(lanes)]) if len(waits) else None


def live_lanes(reports: Indices) -> int:
    return int(np.count_nonzero(reports % _STATUSES != ENDED))


def sizes(reports: Indices) -> Indices:
    """How many rows each lane has left. That is known only of those that have ended."""
    return np.where(reports % _STATUSES == ENDED, reports // _STATUSES, ENDLESS)


def has_failed(reports: Indices, lane: int) -> bool:
    return bool(reports[lane] % _STATUSES == FAILED)


def destinations(owners: npt.NDArray[np.int64], world_size: int) -> npt.NDArray[np.int64]:
    """The rank that gets each row, for `owners` of shape (steps, rows). Only an owner's surplus moves.

    A short step is divided evenly too, and its odd rows go to the first ranks.
    """
    result, sizes = owners.copy(), np.bincount(np.arange(owners.shape[1]) % world_size, minlength=world_size)
    for step, of_step in enumerate(owners if world_size > 1 else ()):
        counts = np.bincount(of_step, minlength=world_size)
        if (counts > sizes).any():
            by_owner = np.argsort(of_step, kind="stable")
            place = np.arange(len(of_step)) - np.repeat(np.cumsum(counts) - counts, counts)
            surplus = by_owner[place >= np.repeat(sizes, counts)]
            result[step, surplus] = np.repeat(np.arange(world_size), np.maximum(0, sizes - counts))
    return result
