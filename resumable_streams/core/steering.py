"""The weights that `loader.set_weights` has given one lane. `stages/mix/steered.py` explains when they take effect."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypedDict

SetWeights = Sequence[float]
"""In the order of the mix's names. Empty for those of the schedule."""
Switch = tuple[float, SetWeights]
"""With the lane's count in the mix from which they hold."""


class SavedSteering(TypedDict):
    switches: Sequence[Switch]
    calls: Sequence[tuple[int, SetWeights]]
    """Those that have no count yet. Each comes after so many more rows of the lane, which is nearly always 0."""


@dataclass
class Probe:
    """A mix that is given one hands on its rows singly, and notes its count after each."""

    count: float = 0.0
