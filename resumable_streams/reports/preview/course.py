"""Following a recipe's schedule until a budget is used up."""

import math
from collections.abc import Mapping
from itertools import count
from typing import NamedTuple

from .recipe import Recipe

_MOST_LAPS = 100  # of a `repeat`, that are followed one by one


class Pass(NamedTuple):
    """One pass over a source."""

    units: float
    """The rows or tokens that the mix counts."""
    tokens: float
    cost: float
    """What it takes of the budget."""
    is_endless: bool = False

    def times(self, factor: float) -> "Pass":
        return Pass(self.units * factor, self.tokens * factor, self.cost * factor, self.is_endless)


class Stretch(NamedTuple):
    """A part of the run, as the budget counts it."""

    start: float
    stop: float
    shares: Mapping[str, float]


class Course:
    def __init__(self, recipe: Recipe, passes: Mapping[str, Pass], budget: float) -> None:
        self.epochs, self.length = dict.fromkeys(passes, 0.0), 0.0
        self.stretches: list[Stretch] = []
        self.first_epoch_ends: dict[str, float] = {}
        self.leaves: dict[str, float] = {}
        self._passes, self._budget = passes, budget
        limits = {name: recipe.max_epochs[name] or math.inf for name in passes}
        self._limits = {name: math.inf if passes[name].is_endless else limit for name, limit in limits.items()}
        units = {name: self._limits[name] * each.units for name, each in passes.items() if each.units}
        stretches = list(recipe.schedule.stretches(units))
        for lap in count():
            part = min(1.0, recipe.repeats - lap)
            before = self.length
            for weights, length in stretches if part > 0 else ():
                self._add(weights, length * part, may_leave=recipe.repeats == 1)
            if self.length >= budget or self.length == before:
                return
            if lap == 0 and (laps := min(recipe.repeats, budget / self.length)) > _MOST_LAPS:
                self._scale(laps)
                return

    def _add(self, weights: Mapping[str, float], length: float, *, may_leave: bool) -> None:
        costs = {name: weight * self._passes[name].cost / self._passes[name].units for name, weight in weights.items()}
        if not (rate := sum(costs.values())) or self.length >= self._budget:
            return
        stop = min(self._budget, self.length + length * rate)
        for name, weight in weights.items():
            speed, before = weight / self._passes[name].units / rate, self.epochs[name]
            self.epochs[name] += speed * (stop - self.length)
            for ends, epochs in (
                (self.first_epoch_ends, 1),
                (self.leaves, self._limits[name] if may_leave else math.inf),
            ):
                if name not in ends and self.epochs[name] >= epochs * (1 - 1e-9):
                    ends[name] = min(stop, self.length + (epochs - before) / speed)
        self.stretches.append(Stretch(self.length, stop, {name: cost / rate for name, cost in costs.items()}))
        self.length = stop

    def _scale(self, laps: float) -> None:
        """For a small stream that is repeated very often."""
        shares = {name: epochs * self._passes[name].cost / self.length for name, epochs in self.epochs.items()}
        self.epochs = {name: epochs * laps for name, epochs in self.epochs.items()}
        self.length *= laps
        self.stretches = [Stretch(0, self.length, shares)]
