"""The rows of one source that `stream.exclude` names. The source only marks them: see `stages/exclude.py`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import xxhash

from ..ledger.origins import Place
from ..randomness import Indices


@dataclass(frozen=True, eq=False)
class Exclusions:
    offsets: Mapping[str, Indices] = field(default_factory=dict)
    """Sorted, by `Place.file`. They take 8 bytes each."""
    was_given: bool = False
    """Whether `exclude` was called, if only with an empty list."""

    def __len__(self) -> int:
        return sum(map(len, self.offsets.values()))

    def __bool__(self) -> bool:
        return bool(self.offsets)

    def with_more(self, more: Mapping[str, Indices]) -> "Exclusions":
        joined = {file: np.union1d(self.offsets.get(file, own), own) for file, own in more.items()}
        return Exclusions({**self.offsets, **joined}, was_given=True)

    def mark(self, place: Place) -> None:
        if (named := self.offsets.get(place.file)) is not None:
            offsets = np.asarray(place.offsets())
            nearest = named[named.searchsorted(offsets).clip(max=len(named) - 1)]
            place.excluded = frozenset(np.flatnonzero(nearest == offsets).tolist())

    @property
    def digests(self) -> list[str]:
        """They stay the same when the files move."""
        return sorted(xxhash.xxh3_64_hexdigest(offsets.tobytes()) for offsets in self.offsets.values())
