"""What the configs of all sources have."""

from typing import TypedDict, TypeVar

import msgspec

from ..core.config import Config, Difference

Rows = tuple[int, int | None]
"""The first row that `take` and `skip` select, and the one after the last."""
ALL_ROWS: Rows = (0, None)

_C = TypeVar("_C", bound="SourceConfig")


class ContentSample(TypedDict, total=False):
    """Hashes that tell map-style data from other data of its length."""

    content: str
    """Of a few items."""
    order: str
    """Of their places in the stored table, if `Dataset.shuffle`, `random_split` or their like has moved them."""
    blind: bool
    """Whether the items have no value that counts, so that only `order` tells anything."""
    varies: bool
    """Whether an item had other values when it was loaded again under the same seed."""


class SourceConfig(Config, frozen=True, kw_only=True):
    rows: Rows = ALL_ROWS
    seed: int | msgspec.UnsetType | None = msgspec.UNSET
    """It is set if the source is shuffled."""
    content_sample: ContentSample | None = msgspec.field(name="glimpse", default=None)

    @property
    def is_shuffled(self) -> bool:
        return self.seed is not msgspec.UNSET

    @property
    def most_open(self) -> int:
        """How many files a lane may have open at a time."""
        return 1

    @property
    def is_known(self) -> bool:
        """Whether another source with this config must have the same rows."""
        return self.content_sample is not None

    @property
    def title(self) -> str:
        """The data in words, for messages."""
        raise NotImplementedError

    @property
    def selection(self) -> str:
        """What `take`, `skip` and `split` have chosen, in words that differ if the choice does. Empty for all rows."""
        start, stop = self.rows
        return "" if self.rows == ALL_ROWS else f"rows {start:,} to {'the end' if stop is None else format(stop, ',')}"

    @property
    def call(self) -> str:
        return ", ".join(filter(None, [self.title, self.selection]))

    def refuse_other_records(self: _C, saved: _C, title: str) -> None:
        """Raise if it would number other records than the `saved` source did, which goes by `title`."""
        raise NotImplementedError

    def content_differences(self, saved: "SourceConfig", title: str) -> list[Difference]:
        before, now = saved.content_sample, self.content_sample
        if before and now and "varies" in now:
            hint = "For exact resumes, let it draw from the global generators of random, NumPy or torch. "
            return [Difference(f"{title} has a generator or a memory of its own, so its values differ", hint=hint)]
        if not before or not now or before["content"] == now["content"]:
            return []
        hint = "Allow that only for the same rows in the same order, which a map has changed. "
        return [Difference(f"{title} holds other values", hint=hint)]
