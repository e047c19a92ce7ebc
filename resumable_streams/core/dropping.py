"""Noticing a stage that drops every row of a mix, which would otherwise start its sources again for ever."""

from collections.abc import Sequence

from ..errors import ResumableError
from ..ledger.counters import SOURCE, amounts_of
from ..ledger.origins import Origin, source_rows
from .lane import Lane

_FEWEST_ROWS = 20_000  # a filter that draws random numbers can drop several laps of a small source by chance


class DropWatch:
    def __init__(self, lane: Lane, stage: str) -> None:
        self._lane, self._stage, self._rows = lane, stage, 0
        self._laps: dict[tuple[int, ...], tuple[int, int]] = {}
        """For each source: the first and the last lap of the rows dropped since one was kept."""

    def note(self, origins: Sequence[Origin], *, kept: bool) -> None:
        if kept:
            self._rows, self._laps = 0, {}
            return
        if not (origins and any(name.startswith(SOURCE) for name, _, _ in amounts_of(origins[0]))):
            return
        self._rows += len(origins)
        for place, _ in source_rows(list(origins)):
            branches, laps = place.slice_id.route
            lap = laps[0] if laps else 0  # the rows of a preview's sample have none
            first, last = self._laps.get(branches, (lap, lap))
            self._laps[branches] = (min(first, lap), max(last, lap))
        # In as many laps as there are lanes, this lane has had every row of a source.
        if self._rows >= _FEWEST_ROWS and all(last - first > self._lane.count for first, last in self._laps.values()):
            raise ResumableError(
                f"{self._stage} has dropped every row of the mix before it, over whole epochs of its sources, so no "
                "row will come. Check its function, or its length and overflow."
            )
