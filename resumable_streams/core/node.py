"""The base of every source and stage."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import ClassVar, cast

from ..randomness import key_of
from .block import Block
from .cursor import Cursor
from .defaults import Defaults
from .description import Description, Settings
from .inputs import Input, Link
from .lane import Lane
from .meter import metered
from .position import START, Position, StageAnchor


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    """One step of a pipeline. It never changes and holds no position, so any lane can open it anywhere."""

    kind: ClassVar[str]
    counts: ClassVar[bool] = False
    """Whether it marks origins as `Counted`."""

    parents: tuple["Node", ...] = ()
    resolved: Settings | None = field(default=None, repr=False)
    """What only reading could tell, such as inferred types. `resolve` finds it once, and states keep it as "facts"."""

    def __init_subclass__(cls) -> None:
        if "open" in vars(cls):  # so every node is timed, whoever opens it
            cls.open = metered(cls.open)  # type: ignore[method-assign, assignment]

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        """The lane's rows after `position`. Starting and resuming are both this call."""
        raise NotImplementedError

    def cursor(self, lane: Lane, position: Position = START) -> Cursor:
        return Cursor(self.open(lane, position), position)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        """The position `count` rows on, and how many rows there were. A node overrides this if it need not read."""
        cursor = self.cursor(lane, position)
        passed = cursor.discard(count, lane.ledger_writer)
        return cursor.position(), passed

    @property
    def expansion(self) -> "Node":
        """The node whose positions this one has. A cast has those of its parent. Ask that node for the next two."""
        return self

    def link(self, index: int) -> Link:
        """How it reads the parent with this `index`."""
        return Link()

    def inputs(self, lane: Lane, position: Position) -> list[Input]:
        """Where the lane stands in each parent, when it stands at `position` here."""
        return []

    @property
    def length(self) -> int | None:
        """The number of rows, where it is known without reading."""
        return None

    @property
    def is_endless(self) -> bool:
        """Whether a pass over it never ends."""
        return any(parent.is_endless for parent in self.parents)

    @cached_property
    def source_name(self) -> str:
        """What a profile calls a source that has no name in a mix."""
        return f"{self.kind} data"

    @cached_property
    def parent_names(self) -> Sequence[str]:
        """Only a mix has names for its parents."""
        return cast(Sequence[str], self.metadata().get("names", ()))

    def estimate_length(self) -> float:
        """About how many rows one epoch has, from a bounded sample."""
        return sum(parent.estimate_length() for parent in self.parents)

    def shuffled(self, seed: int | None, streams: int) -> "Node":
        """This node with its shards in a random order, `streams` of them open at a time."""
        return replace(self, parents=tuple(parent.shuffled(seed, streams) for parent in self.parents))

    def narrowed(self, start: int, stop: int | None) -> "Node | None":
        """A node for just these rows, if the source can choose them without running the stages above it."""
        return None

    def resolve(self, lanes: int) -> "Node":
        """This node with `resolved` filled in, here and below."""
        return replace(self, parents=tuple(parent.resolve(lanes) for parent in self.parents))

    def arguments(self) -> Settings:
        """What must stay the same for a position to keep its meaning."""
        return {}

    def metadata(self) -> Settings:
        """What a state records about this node, and a load does not require to be the same."""
        return {}

    def defaults(self) -> Defaults | None:
        """None unless it has arguments or rules that a release has changed. Then it has the next three methods too."""
        return None

    def defaults_in(self, saved: Description) -> Defaults | None:
        """Those of a saved stage of the same kind. None if they do not apply here, as for another tokenizer."""
        raise NotImplementedError

    def defaults_of_format_2(self) -> Defaults:
        raise NotImplementedError

    def with_defaults(self, defaults: Defaults) -> "Node":
        """An argument that the user has given stays as it is."""
        raise NotImplementedError

    def explain(self, lanes: int) -> str | None:
        """What a resume costs here, for `stream.explain()`."""
        return None

    def describe(self) -> Description:
        extras = {"facts": self.resolved, "from": [parent.describe() for parent in self.parents]}
        present = {name: value for name, value in extras.items() if value}
        return cast(Description, {"kind": self.kind, **self.arguments(), **self.metadata(), **present})

    @cached_property
    def salt(self) -> int:
        """Makes this node's random numbers differ from those of the stages below it."""
        below = self.parent.salt if isinstance(self, Stage) else 0
        return key_of(self.kind, str(self.arguments().get("seed")), below)

    def key(self, lane: Lane, *parts: int) -> int:
        """A key for this node's randomness. It is the same in all lanes unless `parts` tell them apart."""
        seed = getattr(self, "seed", None)
        return key_of(lane.seed if seed is None else seed, lane.epoch, lane.lap, self.salt, *parts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage(Node):
    """A node with one parent."""

    @property
    def parent(self) -> Node:
        return self.parents[0]

    def on(self, parent: Node) -> Node:
        return replace(self, parents=(parent,))

    def parent_position(self, position: Position) -> Position:
        if not position["at"]:
            return START
        return cast(StageAnchor, position["at"])["parent"]

    def inputs(self, lane: Lane, position: Position) -> list[Input]:
        return [Input(lane, self.parent_position(position))]


def walk(node: Node) -> Iterator[Node]:
    """`node`, and then all that are below it."""
    yield node
    for parent in node.parents:
        yield from walk(parent)


def is_random(node: Node) -> bool:
    """Whether the order of its rows depends on a seed."""
    return any("seed" in each.arguments() for each in walk(node))


def within(outer: tuple[int, int | None], start: int, stop: int | None) -> tuple[int, int | None]:
    """The rows `start` to `stop` of the rows `outer`. Rows 2 to 5 of the rows 10 to 20 are the rows 12 to 15."""
    stops = [each for each in (outer[1], None if stop is None else outer[0] + stop) if each is not None]
    return min([outer[0] + start, *stops]), min(stops, default=None)
