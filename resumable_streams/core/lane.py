"""A lane: one of the fixed parts that the data is divided into, with all that its nodes need to know about it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from weakref import WeakSet

from ..ledger.assignments import NOTHING, Assignment, Carryover
from ..ledger.origins import Origin
from ..ledger.route import Route, route_named
from ..ledger.writer import LedgerWriter
from ..randomness import key_of
from ..storage.file import ReadAhead
from .rebuilding import Rebuilding
from .rules import Rules
from .steering import Probe, Switch
from .tapes import Tapes

_EMPTY_CYCLES = 20  # a filter that draws random numbers can empty a few cycles by chance


@dataclass(frozen=True)
class Lane:
    """Lane `index` of `count`. A node that passes it to a parent may change it, as `repeat` does for each lap.

    >>> [Lane(index=1, count=4).on_lap(lap).share for lap in range(4)]
    [1, 2, 3, 0]
    """

    index: int = 0
    count: int = 1
    epoch: int = 0
    seed: int = 0
    """For stages that were given none, and for users' functions."""
    rules: Rules = field(default_factory=Rules)
    lap: int = 0
    """A key that tells apart the passes which `repeat` and a mix make over their sources within an epoch."""
    cycle: int = 0
    """Like `lap`, but the same for `count` laps in a row. Those laps use one partition of the source."""
    rotation: int = 0
    branch: int = 0
    """A key that tells apart the sources of a mix or a concatenation."""
    even: bool = False
    """Whether every lane needs an equal share of each source, even at the price of reading some bytes twice."""
    stripes: bool = False
    """Whether the shares should have equally many rows too, and so be made of stripes from all over a source."""
    has_fixed_order: bool = False
    """Whether a stage above numbers the rows, so that they must come alike in every epoch, lap and branch."""
    route: Route = field(default=Route(), compare=False)
    carryover: Carryover = field(default=NOTHING, compare=False)
    ledger_writer: LedgerWriter = field(default_factory=LedgerWriter, compare=False)
    rebuilding: Rebuilding = field(default_factory=Rebuilding, compare=False)
    open_files: WeakSet[ReadAhead] = field(default_factory=WeakSet, compare=False)
    """Sources add their files here, so that closing the lane closes them at once."""
    logged: set[Route] = field(default_factory=set, compare=False)
    """The laps whose end is in the log. New weights make a lane come there again."""
    switches: Sequence[Switch] = field(default=(), compare=False)
    probe: Probe | None = field(default=None, compare=False)
    tapes: Tapes | None = field(default=None, compare=False)
    """These three are for the outermost mix, which does not pass them on."""

    @property
    def share(self) -> int:
        """Which of the `count` shares of a source this lane reads on this lap."""
        return (self.index + self.rotation) % self.count

    @property
    def identity(self) -> int:
        """For random numbers that differ from lane to lane. Row counts start again at a change, so this must differ."""
        return key_of(self.index, self.carryover.changes) if self.carryover.changes else self.index

    @property
    def assignment(self) -> Assignment | None:
        return self.carryover.assignments.get(self.route.name)

    @property
    def assignments_below(self) -> list[Assignment]:
        """The passes that it was dealt of all the sources below this place in the plan."""
        branches, laps = self.route
        routes = ((route_named(name), each) for name, each in self.carryover.assignments.items())
        return [each for (path, on), each in routes if path[: len(branches)] == branches and on[: len(laps)] == laps]

    @property
    def laps_under_way(self) -> range:
        """The laps that were under way at the last change. The lane starts at the first."""
        first, last = self.carryover.laps.get(self.route.name, (0, -1))
        return range(first, last + 1)

    def on_lap(self, lap: int) -> "Lane":
        """In as many laps as there are lanes, a lane reads each share once, and so sees every row."""
        route = self.route.on_lap(lap)
        if not lap:
            return replace(self, route=route)
        key = key_of(self.lap, lap)
        if not self.rules.rotates_shares:
            return replace(self, route=route, lap=key, cycle=key)
        cycle = key_of(self.cycle, lap // self.count) if lap >= self.count else self.cycle
        return replace(self, route=route, lap=key, cycle=cycle, rotation=self.rotation + lap)

    def at_cycle_start(self) -> "Lane":
        """For the keys that must stay the same while the shares rotate."""
        return replace(self, lap=self.cycle)

    def is_source_empty(self, lap: int, empty_laps: int) -> bool:
        """Whether to give up on a source, when the last `empty_laps` laps up to `lap` have given no row."""
        empty_laps = min(empty_laps, lap + 1 - self.laps_under_way.stop)  # others may have read an inherited lap's rows
        if not self.rules.rotates_shares:
            return empty_laps > 0
        never_gave_a_row = empty_laps > lap
        return empty_laps >= self.count * (1 if never_gave_a_row else _EMPTY_CYCLES)

    def on_branch(self, index: int, number: int) -> "Lane":
        """For the source with this `index` in its mix. Its `number` decides its random numbers."""
        branch = key_of(self.branch, number) if self.rules.separates_random_numbers else self.branch
        return replace(self, branch=branch, route=self.route.into(index))

    def rebuilt(self, origins: Sequence[Origin], anchor: object = None) -> None:
        """The node that stands at `anchor` passes over these rows, which it had handed on before the save."""
        self.ledger_writer.rebuilt(origins)
        if self.rebuilding.check:
            self.rebuilding.check.note(origins, anchor)

    def close(self) -> None:
        for files in list(self.open_files):
            files.close()
