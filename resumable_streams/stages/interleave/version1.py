"""Reading on from a state in which format 1 had recorded a change of weights."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, TypedDict, cast

from ...core.block import Block
from ...core.lane import Lane
from .drawing import InterleaveAnchor, Interleaver

if TYPE_CHECKING:
    from .node import Interleave


class Era(TypedDict):
    """Earlier weights. Blocks in hand above the mix were drawn with them, so they hold until those are rebuilt."""

    weights: list[float]
    until: int | None
    """The draw at which they end; None until the rebuilding has reached it."""


class ChangedInterleaveAnchor(InterleaveAnchor, total=False):
    earlier: list[Era]
    disturbed: bool


def interleaver_for(mix: "Interleave", lane: Lane, anchor: InterleaveAnchor) -> Interleaver:
    if "earlier" in anchor or "disturbed" in anchor:
        return _ChangedInterleaver(mix, lane, cast(ChangedInterleaveAnchor, anchor))
    return Interleaver(mix, lane, anchor)


class _ChangedInterleaver(Interleaver):
    def __init__(self, mix: "Interleave", lane: Lane, anchor: ChangedInterleaveAnchor) -> None:
        super().__init__(mix, lane, anchor)
        # All positions share these records, so the draw at which they end shows in every later state.
        self._eras, self._disturbed = anchor.get("earlier", []), anchor.get("disturbed", False)
        self.use_weights(self._eras[0]["weights"] if self._eras else mix.config.weights)

    def anchor(self) -> InterleaveAnchor:
        anchor = cast(ChangedInterleaveAnchor, super().anchor())
        if self._eras:
            anchor["earlier"] = self._eras
        return anchor

    def blocks(self) -> Iterator[Block]:
        self.lane.rebuilding.disturbances += self._disturbed
        self.lane.rebuilding.when_done(self._end_eras)
        yield from super().blocks()

    def _end_eras(self) -> None:
        for era in self._eras:
            era["until"] = self.draw if era["until"] is None else era["until"]

    def next_source(self) -> int | None:
        if self._eras and self._eras[0]["until"] is not None and self._eras[0]["until"] <= self.draw:
            self._eras = [era for era in self._eras if era["until"] is None or era["until"] > self.draw]
            self.use_weights(self._eras[0]["weights"] if self._eras else self.mix.config.weights)
        return super().next_source()
