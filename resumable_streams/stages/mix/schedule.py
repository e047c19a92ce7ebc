"""The weights of a mix, as a function of the job's count of rows or tokens."""

import math
from bisect import bisect_right
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import pairwise
from numbers import Real
from typing import NamedTuple, TypedDict

from ...core.steering import Switch

Weights = Mapping[str, float]
_RAMP_STEPS = 256


class SavedSchedule(TypedDict):
    points: list[tuple[float, Weights]]
    ramp: bool


class Phase(NamedTuple):
    """Weights that add up to 1, and the count up to which they hold. A source without weight is not among them."""

    weights: Weights
    stop: float


class Schedule:
    """Weights for `mix` that change during the run.

    `Schedule({0: {"web": 1}, 900e9: {"web": 3, "math": 1}})` gives math a quarter from 900 billion tokens on.

    Args:
        points: Weights by the job's count of rows or tokens, from 0. A source that a point does not name has none.
        ramp: Move linearly from each point to the next. After the last point its weights hold.
    """

    def __init__(self, points: Mapping[float, Weights], ramp: bool = False) -> None:
        if not isinstance(points, Mapping) or not all(map(_is_amount, points)) or 0 not in points:
            raise ValueError(
                "A Schedule takes weights by counts of rows or tokens, the first of which is 0, as in "
                f"{{0: {{'web': 1}}, 1e9: {{'web': 3, 'math': 1}}}}. Got {points!r:.200}."
            )
        if fractions := [count for count in points if 0 < count < 1]:
            raise ValueError(f"A Schedule counts rows or tokens, and {fractions[0]} looks like a share of the run.")
        self.points = {float(count): _checked(points[count], count) for count in sorted(points)}
        self.ramp = bool(ramp)
        self._counts = list(self.points)
        self._shares = [_shares(weights) for weights in self.points.values()]

    @property
    def names(self) -> set[str]:
        return {name for weights in self.points.values() for name in weights}

    @property
    def last_shares(self) -> dict[str, float]:
        """Each source's share from the last point on."""
        return self.at(max(self.points))

    def at(self, count: float) -> dict[str, float]:
        """Each source's share of the rows or tokens at this count."""
        point = bisect_right(self._counts, count) - 1
        if not self.ramp or point + 1 == len(self._counts):
            return dict(self._shares[point])
        (start, stop), (old, new) = self._counts[point : point + 2], self._shares[point : point + 2]
        part = (count - start) / (stop - start)
        return {name: (1 - part) * old.get(name, 0) + part * new.get(name, 0) for name in sorted({*old, *new})}

    def phase(self, count: float, names: Collection[str]) -> Phase:
        """The phase at `count`, when only these sources are left. A ramp goes in 256 equal steps.

        If none of them has weight there, the first later point that gives them some is brought forward.
        """
        point = bisect_right(self._counts, count) - 1
        start, stop = [*self._counts, math.inf][point : point + 2]
        if self.ramp and stop < math.inf and self._shares[point] != self._shares[point + 1]:
            step = (stop - start) / _RAMP_STEPS
            number = int((count - start) / step)
            number += start + (number + 1) * step <= count  # the division can round down
            count, stop = start + (number + 0.5) * step, min(stop, start + (number + 1) * step)
        for weights in (self.at(count), *self._shares[point + 1 :]):
            if shares := _shares({name: weight for name, weight in weights.items() if name in names}):
                return Phase(shares, stop)
        return Phase({}, math.inf)

    def stretches(self, limits: Mapping[str, float]) -> Iterator[tuple[Weights, float]]:
        """The weights, and for how long they hold, if each source leaves at its limit. Limits may be infinite."""
        left, count = dict(limits), 0.0
        while (phase := self.phase(count, left)).weights:
            lasts = {name: left[name] / weight for name, weight in phase.weights.items()}
            length = min(phase.stop - count, *lasts.values())
            yield phase.weights, length
            if length == math.inf:
                return
            for name, weight in phase.weights.items():
                left[name] -= weight * length
                if lasts[name] == length:
                    del left[name]
            count = phase.stop if length == phase.stop - count else count + length

    def drawn(self, limits: Mapping[str, float]) -> dict[str, float]:
        """How much each source gives until the mix ends."""
        drawn = dict.fromkeys(limits, 0.0)
        for weights, length in self.stretches(limits):
            for name, weight in weights.items():
                drawn[name] += weight * length
        return drawn

    def first_difference(self, other: "Schedule") -> float:
        """The count up to which the two give the same weights."""
        counts = sorted({*self._counts, *other._counts})
        for start, stop in pairwise([*counts, 2 * counts[-1] + 1]):
            for count in (start, (start + stop) / 2):  # both are linear here
                one, two = self.at(count), other.at(count)
                if any(abs(one.get(name, 0) - two.get(name, 0)) > 1e-9 for name in {*one, *two}):
                    return start
        return math.inf

    def saved(self) -> SavedSchedule:
        return SavedSchedule(points=list(self.points.items()), ramp=self.ramp)

    @classmethod
    def of(cls, saved: SavedSchedule) -> "Schedule":
        return cls(dict(saved["points"]), saved["ramp"])

    def __repr__(self) -> str:
        return f"Schedule({self.points}, ramp={self.ramp})"


class SteeredSchedule(NamedTuple):
    """A schedule, but for the stretches in which a lane has weights that were set."""

    schedule: Schedule
    names: Sequence[str]
    switches: Sequence[Switch]

    def phase(self, count: float, names: Collection[str]) -> Phase:
        passed = bisect_right(self.switches, count, key=lambda switch: switch[0])
        weights = dict(zip(self.names, self.switches[passed - 1][1])) if passed else {}
        phase = (Schedule({0: weights}) if weights else self.schedule).phase(count, names)
        return phase._replace(stop=min([phase.stop, *(start for start, _ in self.switches[passed:])]))


def _is_amount(value: object) -> bool:
    return isinstance(value, Real) and 0 <= float(value) < math.inf


def _checked(weights: Weights, count: float) -> Weights:
    where = f" at {count:,.0f}" if count else ""
    if not isinstance(weights, Mapping):
        raise ValueError(f"The weights{where} must be a dict by the sources' names, and are {weights!r:.200}.")
    for name, weight in weights.items():
        if isinstance(weight, Mapping):
            raise ValueError("These weights look like a schedule. Pass rs.Schedule(points).")
        if not _is_amount(weight):
            raise ValueError(f"The weight of {name!r}{where} must be a number of 0 or more, and is {weight!r}.")
    if not any(weights.values()):
        raise ValueError(f"The weights{where} are {dict(weights)}. At least one must be above 0.")
    return {name: float(weight) for name, weight in weights.items()}


def _shares(weights: Weights) -> Weights:
    total = math.fsum(weights.values())
    return {name: weights[name] / total for name in sorted(weights, key=str) if weights[name]}
