"""Comparing the rows that a resume passes over with those that the ledger says were handed on."""

from collections.abc import Iterable, Iterator, Sequence

from .origins import Counted, Numbered, Origin, OriginsInPlace, SourceRow, recorded_row
from .writer import NO_ENTRY, Ledger, enter, recorded_rows


class LedgerCheck:
    """A row of the ledger that is not passed over would come twice, and one that is only passed over would be lost.

    The second holds only at the top of the lane. Below that, a stage also passes over what a later filter has dropped.
    """

    def __init__(self, saved: Ledger, top: object) -> None:
        """`top` is the anchor of the lane's position."""
        self._saved, self._top = saved, top
        self._passed: Ledger = {}
        self._passed_at_top: Ledger = {}

    def note(self, origins: Sequence[Origin], anchor: object) -> None:
        """The node that stands at `anchor` passes over these rows."""
        enter(self._passed, origins if isinstance(origins, OriginsInPlace) else recorded_rows(origins))
        if anchor and anchor is self._top:
            enter(self._passed_at_top, list(_one_row_each(origins)))

    def holds(self) -> bool:
        """For when the lane has built its first block. A source that is closed, as at weight 0, does not count."""
        opened = {slice_id.route for slice_id in self._passed}
        handed_on = {slice_id: entry for slice_id, entry in self._saved.items() if slice_id.route in opened}
        return is_within(handed_on, self._passed) and is_within(self._passed_at_top, self._saved)


def is_within(part: Ledger, whole: Ledger) -> bool:
    """Whether each row that is done or begun in `part` is one of the two in `whole`."""
    for slice_id, entry in part.items():
        other = whole.get(slice_id, NO_ENTRY)
        if entry.done.union(entry.begun).without(other.done.union(other.begun)).value:
            return False
    return True


def _one_row_each(origins: Iterable[Origin]) -> Iterator[SourceRow]:
    """Of a batch that counts as a whole only the first row, since format 2 has traced more batches than we do."""
    for origin in origins:
        if isinstance(origin, list):
            yield from _one_row_each(origin)
        elif isinstance(origin, Counted) or (isinstance(origin, Numbered) and origin.counts_inner):
            yield from _one_row_each([origin.inner])
        else:
            yield recorded_row(origin)
