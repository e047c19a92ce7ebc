"""A route: which source of a plan, and which pass over it."""

from functools import lru_cache
from typing import NamedTuple


class Route(NamedTuple):
    """The way down from the top of a plan. This is source 2 of a mix, on its lap 5:

    >>> Route().into(2).on_lap(5).name
    '2/5'
    """

    branches: tuple[int, ...] = ()
    """The parent that is taken at each mix and concatenation, and a 0 for each stage that numbers its rows."""
    laps: tuple[int, ...] = ()
    """The lap of each mix and repeat."""

    def into(self, branch: int) -> "Route":
        return Route((*self.branches, branch), self.laps)

    def on_lap(self, lap: int) -> "Route":
        return Route(self.branches, (*self.laps, lap))

    @property
    def name(self) -> str:
        return _name(self)


@lru_cache(maxsize=4096)
def _name(route: Route) -> str:
    return "/".join(".".join(map(str, part)) for part in route)


@lru_cache(maxsize=4096)
def route_named(name: str) -> Route:
    return Route(*(tuple(map(int, part.split("."))) if part else () for part in name.split("/")))
