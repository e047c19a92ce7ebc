"""The base of every source and stage."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

from ..errors import StateMismatchError, warn
from .block import START, Block, Cursor, Lane, Position, resume
from .randomness import key_of

Description = dict[str, Any]
Move = Callable[[Position], Position]


@dataclass
class RestoreContext:
    """The context on which a saved plan is fitted to the present one, and what the fitting found."""

    allow: frozenset[str]
    lanes: int
    epoch: int
    manifest: Mapping[str, str]
    """File lists by their digest."""
    open_files: list[dict[str, Any]]
    """The anchors of the files that the state has open."""
    whole: bool
    """Whether the state has every lane of the job."""
    additions: int = 0
    removals: int = 0


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    kind: ClassVar[str]

    parents: tuple["Node", ...] = ()
    facts: dict[str, Any] | None = field(default=None, repr=False)
    """What had to be read to be known. `resolve` finds them once, and states carry them from then on."""

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        """The lane's rows after `position`. Starting and restoring are this one path."""
        return resume(self.blocks(lane, position["at"]), position, lane)

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        raise NotImplementedError

    def cursor(self, lane: Lane, position: Position = START) -> Cursor:
        return Cursor(self.open(lane, position), position)

    def advance(self, lane: Lane, position: Position, count: int) -> tuple[Position, int]:
        """The position `count` rows on, and how many rows there were, by the cheapest way."""
        cursor = self.cursor(lane, position)
        passed = cursor.discard(count)
        return cursor.position(), passed

    def walk(self) -> Iterator["Node"]:
        yield self
        for parent in self.parents:
            yield from parent.walk()

    @property
    def random(self) -> bool:
        """Whether the order depends on a seed."""
        return any("seed" in node.arguments() for node in self.walk())

    @property
    def length(self) -> int | None:
        """The number of rows, where it is known without reading."""
        return None

    @cached_property
    def salt(self) -> int:
        """Tells this stage's randomness from the others', and does not change when a source joins a mix."""
        below = self.parents[0].salt if isinstance(self, Stage) else 0
        return key_of(self.kind, self.arguments().get("seed"), below)

    def key(self, lane: Lane, *parts: int) -> int:
        """A key for this node's randomness. It is the same in all lanes unless `parts` tell them apart."""
        seed = getattr(self, "seed", None)
        return key_of(lane.seed if seed is None else seed, lane.epoch, lane.lap, self.salt, *parts)

    def shuffled(self, seed: int | None, streams: int) -> "Node":
        """This node with its shards in a random order, `streams` of them open at a time."""
        return replace(self, parents=tuple(parent.shuffled(seed, streams) for parent in self.parents))

    def narrowed(self, start: int, stop: int | None) -> "Node | None":
        """A node for just these rows, if the choice can be left to the source."""
        return None

    def resolve(self, lanes: int) -> "Node":
        node = replace(self, parents=tuple(parent.resolve(lanes) for parent in self.parents))
        return node if node.facts is not None else replace(node, facts=node.find_facts(lanes))

    def find_facts(self, lanes: int) -> dict[str, Any]:
        return {}

    def arguments(self) -> Description:
        """What must stay the same for a position to keep its meaning."""
        return {}

    def metadata(self) -> Description:
        """What a state records about this node without binding it."""
        return {}

    def explain(self, lanes: int) -> str | None:
        return None

    def describe(self) -> Description:
        extras = {"facts": self.facts, "from": [parent.describe() for parent in self.parents]}
        return {"kind": self.kind, **self.arguments(), **self.metadata(), **{k: v for k, v in extras.items() if v}}

    def fit(self, saved: Description, context: RestoreContext) -> tuple["Node", Move]:
        """This node with the saved facts, and the way from a saved position to one of its own. Or a refusal."""
        self.compare(saved)
        fitted = [parent.fit(old, context) for parent, old in zip(self.parents, saved.get("from", []))]
        node = replace(self, parents=tuple(parent for parent, _ in fitted), facts=saved.get("facts", {}))

        def move(position: Position) -> Position:
            anchor = position["at"]
            if not anchor or not isinstance(self, Stage):
                return position
            return {**position, "at": {**anchor, "parent": fitted[0][1](anchor["parent"])}}

        return node, move

    def likeness(self, saved: Description, context: RestoreContext) -> float:
        """For a source, how much of its data a saved source had, from 0 to 1."""
        return float(saved["kind"] == self.kind and all(saved.get(k) == v for k, v in self.arguments().items()))

    @property
    def weight(self) -> int:
        """The size of the data below, in a unit that only serves to compare like sources."""
        return sum(parent.weight for parent in self.parents)

    def compare(self, saved: Description, *, ignore: tuple[str, ...] = ()) -> None:
        if saved["kind"] != self.kind:
            raise another_pipeline(f"it has {chain_of(saved)} where this stream has {chain_of(self.describe())}")
        present, metadata = self.arguments(), self.metadata()
        for name in sorted({*saved, *present} - {"kind", "facts", "from", *metadata, *ignore}):
            if saved.get(name, "unset") != present.get(name, "unset"):
                values = f"{saved.get(name, 'unset')!r} and is {present.get(name, 'unset')!r} now"
                raise another_pipeline(f"{name} of {self.kind} was {values}")
        if saved.get("function") != metadata.get("function"):
            warn(f"This state was saved with the function {saved['function']} where {metadata['function']} is now.")


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage(Node):
    """A node with one parent, whose position its anchor holds under "parent"."""

    @property
    def parent(self) -> Node:
        return self.parents[0]

    def on(self, parent: Node) -> Node:
        return replace(self, parents=(parent,))


def wrap(block: Block, before: dict[str, Any], after: dict[str, Any]) -> Block:
    """A stage's block that stands for one block of its parent."""
    return block._replace(start={"at": {**before, "parent": block.start}}, end={"at": {**after, "parent": block.end}})


def within(outer: tuple[int, int | None], start: int, stop: int | None) -> tuple[int, int | None]:
    """The rows `start` to `stop` of the rows `outer`."""
    stops = [each for each in (outer[1], None if stop is None else outer[0] + stop) if each is not None]
    return min([outer[0] + start, *stops]), min(stops, default=None)


def chain_of(description: Description) -> str:
    inner = ", ".join(chain_of(parent) for parent in description.get("from", [])[:3])
    return f"{description['kind']}({inner})" if inner else str(description["kind"])


def another_pipeline(difference: str) -> StateMismatchError:
    return StateMismatchError(
        f"This state is for another pipeline: {difference}. Build the stream as it was, or start without a state."
    )
