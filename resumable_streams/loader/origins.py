"""Taking the origin column out of a step's rows, and putting it into their batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..core.block import Row
from ..ledger.origins import RowOrigin


class OriginColumn(NamedTuple):
    name: str
    in_batch: bool

    def of(self, rows: Sequence[Row]) -> list[RowOrigin]:
        return [row[self.name] for row in rows]

    def removed_from(self, rows: Sequence[Row]) -> list[Row]:
        """Copies, since the same rows may be dealt again for another batch size."""
        copies = list(map(dict, rows))
        for row in copies:
            del row[self.name]
        return copies

    def added_to(self, batch: Any, rows: Sequence[Row]) -> object:
        if not self.in_batch:
            return batch
        if not hasattr(batch, "keys"):
            return batch, self.of(rows)
        batch[self.name] = self.of(rows)
        return batch
