"""The settings of `interleave_datasets`, and of `concatenate_datasets`, which a shuffle turns into the first."""

from collections.abc import Sequence

import msgspec

from ...core.config import Config, Difference

FIRST_EXHAUSTED, ALL_EXHAUSTED = "first_exhausted", "all_exhausted"
EACH_ROW_ONCE = "all_exhausted_without_replacement"


class ConcatConfig(Config, frozen=True, tag="concatenate"):
    @property
    def name(self) -> str:
        return "concatenate_datasets"


class InterleaveConfig(Config, frozen=True, tag="interleave"):
    notes = ("weights",)

    stopping_strategy: str
    weights: list[float]
    seed: int | msgspec.UnsetType | None = msgspec.UNSET
    """Without it, the sources take turns."""
    by_size: bool = False
    """For a shuffled concatenation. Once the plan is resolved, the weights are the sources' estimated rows."""

    @classmethod
    def by_sizes(cls, sources: int, seed: int | None) -> "InterleaveConfig":
        return cls(EACH_ROW_ONCE, [1.0] * sources, seed, by_size=True)

    @property
    def in_turn(self) -> bool:
        return self.seed is msgspec.UNSET

    @property
    def mixture(self) -> object:
        return None if self.by_size else self.weights

    @property
    def name(self) -> str:
        return "concatenate_datasets" if self.by_size else "interleave_datasets"

    def as_written(self, above: Sequence[Config]) -> Config:
        if self.by_size:
            return ConcatConfig()
        if not self.in_turn and any(each.reseeds_below for each in above):
            return self.but(seed="that of the shuffle")
        return self

    def weight_differences(self, saved: "InterleaveConfig") -> list[Difference]:
        if saved.by_size or saved.weights == self.weights:
            return []
        return [Difference(f"the mixture's weights were {saved.weights} and are {self.weights} now", ("weights",))]
