"""The base of every source and stage.

A stage with one parent needs `config` and `open`. One with several also needs `inputs`. The other methods have defaults
that suit a stage which uses each row of its parents once.
"""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar, cast

import msgspec

from ..errors import ResumableError, StateMismatchError
from ..randomness import key_of
from .block import Block
from .config import Config, Description, Facts, Fields
from .cursor import Cursor
from .inputs import Input, Link
from .lane import Lane
from .meter import metered
from .position import START, Mark, Position, StageAnchor
from .progress import Measures, Reached, mean
from .sample import Sample
from .shuffling import MemoryPart, Shuffling
from .size import Size

_KINDS: dict[object, tuple[type[Config], type["Node"]]] = {}


@dataclass(frozen=True, kw_only=True, eq=False)
class Node:
    """One step of a pipeline. It never changes and holds no position, so any lane can open it anywhere.

    >>> root = rs.resumable([{"n": 1}, {"n": 2}]).repeat(2).run.plan.root
    >>> cursor = root.cursor(Lane())
    >>> cursor.take(3).rows
    [{'n': 1}, {'n': 2}, {'n': 1}]
    >>> root.cursor(Lane(), cursor.position()).take(3).rows
    [{'n': 2}]
    """

    counts: ClassVar[bool] = False
    """Whether it marks origins as `Counted`."""

    config: Config
    """A subclass that declares the type of this field is the class for that kind of node in a saved plan."""
    parents: tuple["Node", ...] = ()
    facts: Facts | None = field(default=None, repr=False)
    """What only reading could tell, such as inferred types. `resolve` finds it once, and states keep it."""

    def __init_subclass__(cls) -> None:
        if "open" in vars(cls):  # so every node is timed, whoever opens it
            cls.open = metered(cls.open)  # type: ignore[method-assign, assignment]
        if config_type := inspect.get_annotations(cls, eval_str=True).get("config"):
            tag = config_type.__struct_config__.tag
            _, owner = _KINDS.get(tag, (config_type, cls))
            if (owner.__module__, owner.__qualname__) != (cls.__module__, cls.__qualname__):
                raise TypeError(
                    f"The tag {tag!r} of {cls.__name__}'s config is that of {owner.__name__}. Choose another."
                )
            _KINDS[tag] = (config_type, cls)

    @property
    def kind(self) -> str:
        return self.config.kind

    # Reading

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

    def key(self, lane: Lane, *parts: int) -> int:
        """A key for this node's randomness. It is the same in all lanes unless `parts` tell them apart."""
        seed = lane.seed if self._seed is None else self._seed
        return key_of(seed, lane.epoch, lane.lap, self.salt, *parts)

    def order_key(self, lane: Lane, *parts: int) -> int:
        """Like `key`, for the numbers that decide which rows come when."""
        return self.key(replace(lane, epoch=0, seed=0) if lane.has_fixed_order else lane, *parts)

    @cached_property
    def _seed(self) -> int | None:
        return None if self.config.seed_or_unset is msgspec.UNSET else self.config.seed_or_unset

    @cached_property
    def salt(self) -> int:
        """Makes this node's random numbers differ from those of the stages below it."""
        below = self.parent.salt if isinstance(self, Stage) else 0
        return key_of(self.kind, str(self._seed), below)

    # What a position means. `walk.py` follows a plan with these.

    @property
    def expansion(self) -> "Node":
        """The node whose positions this one has, and which answers the other questions of this section for it."""
        return self

    @cached_property
    def links(self) -> Sequence[Link]:
        """How it reads each parent."""
        return [Link()] * len(self.parents)

    def inputs(self, anchor: Any) -> list[Input]:
        """Where a lane stands in each parent, when it stands at `anchor` here."""
        return []

    def lane_for(self, index: int, lane: Lane) -> Lane:
        """The lane as the parent with this `index` sees it, but not yet on a lap."""
        return lane

    def marks(self, anchor: Any) -> Mapping[int, Mark]:
        """For a node whose rows the ledger records: by span, the first row that is not behind `anchor`."""
        return {}

    def measures(self, position: Position) -> Measures:
        """What a lane at `position` has counted here, for progress."""
        return {}

    def rows_passed(self, position: Position) -> int:
        """How many rows after its anchor the position stands."""
        return position.get("skip", 0)

    # How much it has

    def share(self, reached: Reached) -> float:
        """How much of its present pass it has given, from 0 to 1."""
        passes = reached.passes(self)
        return passes[0] if len(passes) == 1 else mean(passes, [parent.data_size for parent in self.parents])

    @cached_property
    def data_size(self) -> int:
        """The bytes of the files below it, plus the items of map-style data."""
        return sum(parent.data_size for parent in self.parents)

    def size(self, of_parents: Sequence[Size]) -> Size:
        """Its size, given that of each parent. This reads nothing."""
        return Size(sum(each.rows for each in of_parents), is_endless=any(each.is_endless for each in of_parents))

    @cached_property
    def known_size(self) -> Size:
        return self.size([parent.known_size for parent in self.parents])

    def measured_size(self) -> Size:
        """Like `known_size`, after a look at the first rows where only they can tell."""
        return self.size([parent.measured_size() for parent in self.parents])

    def sampled(self, of_parents: Sequence[Sample]) -> Sample | None:
        """For `estimate`: some rows that stand for all of its own. With None, it is run on its parents' samples."""
        return None

    # Building a plan

    def shuffled(self, shuffling: Shuffling) -> "Node":
        """This node with its sources read in a random order."""
        return replace(self, parents=tuple(parent.shuffled(shuffling) for parent in self.parents))

    def within_memory(self, part: MemoryPart) -> "Node":
        """This node as a source of a mix that has many."""
        if any(link.is_read_by_all for link in self.links):  # its rows must keep their numbers
            return self
        each = MemoryPart(*(max(1, amount // max(1, len(self.parents))) for amount in part))
        return replace(self, parents=tuple(parent.within_memory(each) for parent in self.parents))

    def split(self, rows: int, seed: int) -> tuple["Node", "Node"]:
        """This node over its source without about so many rows, and over those."""
        raise cannot_split(self.config.name)

    def narrowed(self, start: int, stop: int | None) -> "Node | None":
        """A node for just these rows, if the source can choose them without running the stages above it."""
        return None

    def resolve(self, lanes: int) -> "Node":
        """This node with `facts` filled in, here and below."""
        return replace(self, parents=tuple(parent.resolve(lanes) for parent in self.parents))

    # Saving and loading

    @property
    def is_saved(self) -> bool:
        """False for a stage that a state leaves out of its plan, such as a cast."""
        return True

    @property
    def depends_on_values(self) -> bool:
        """Whether the user's functions, or the values in rows, can decide which rows it gives and in which order."""
        return True

    @cached_property
    def has_fixed_rows(self) -> bool:
        """Whether no node at or below it `depends_on_values`."""
        return not self.depends_on_values and all(parent.has_fixed_rows for parent in self.parents)

    @cached_property
    def has_exclusions(self) -> bool:
        """Whether a source at or below it marks rows for `stream.exclude`."""
        return any(parent.has_exclusions for parent in self.parents)

    def on_scratch(self) -> "Node":
        """With copies of the user's functions, so that a trial run leaves nothing behind in them."""
        if not self.functions:
            return self
        return replace(self, parents=tuple(parent.on_scratch() for parent in self.parents))

    @classmethod
    def stand_in(cls, config: Any, parents: tuple["Node", ...]) -> "Node":
        """The node of a saved plan. A class that needs more than its config, such as a function, overrides this."""
        return cls(config=config, parents=parents)

    def with_facts_of(self, saved: "Node") -> "Node":
        """Takes over what the same node found out in a saved run, so that a resume need not read it again."""
        return replace(self, facts=saved.facts)

    def after_change(self, saved: "Node", *, present_rules: bool) -> "Node":
        """Like `with_facts_of`, for a lane that starts on a remainder. Most nodes find their facts out again."""
        return self

    # Words

    @property
    def parent_names(self) -> Sequence[str]:
        """Only a mix has names for its parents."""
        return ()

    def parent_label(self, index: int) -> str:
        """For the `repr` of a stream."""
        return str(index)

    @cached_property
    def functions(self) -> str:
        """The stages at or below it that run a function of the user's, as in `filter(is_long) or map(clean)`."""
        names = (node.config.name for node in nodes_in(self) if node.config.runs_function)
        return " or ".join(dict.fromkeys(names))

    @cached_property
    def source_name(self) -> str:
        """What a profile calls a source that has no name in a mix."""
        return f"{self.kind} data"

    def explain(self, lanes: int) -> str | None:
        """What a resume costs here, for `stream.explain()`."""
        return None


@dataclass(frozen=True, kw_only=True, eq=False)
class Stage(Node):
    """A node with one parent. Its anchor must be a `StageAnchor`."""

    @property
    def parent(self) -> Node:
        (parent,) = self.parents
        return parent

    def on(self, parent: Node) -> Node:
        return replace(self, parents=(parent,))

    def on_each_part(self, rows: int, seed: int) -> tuple[Node, Node]:
        """`split`, for a stage that may as well come after it."""
        train, held_out = self.parent.split(rows, seed)
        return self.on(train), self.on(held_out)

    def inputs(self, anchor: Any) -> list[Input]:
        return [Input(cast(StageAnchor, anchor)["parent"])]


@dataclass(frozen=True, kw_only=True, eq=False)
class Transparent(Stage):
    """A stage that works row by row. It has its parent's positions, and changes no random numbers above it."""

    @cached_property
    def expansion(self) -> Node:
        return self.parent.expansion

    @cached_property
    def salt(self) -> int:
        return self.parent.salt

    def split(self, rows: int, seed: int) -> tuple[Node, Node]:
        return self.on_each_part(rows, seed)


def cannot_split(stage: str) -> ResumableError:
    return ResumableError(
        f"split chooses rows of one source, and cannot come after {stage}. Split each source first, as in "
        "train, held_out = rs.resumable(dataset).split(1000), and then add the other stages to both."
    )


def nodes_in(node: Node) -> Iterator[Node]:
    """`node`, and then all that are below it."""
    yield node
    for parent in node.parents:
        yield from nodes_in(parent)


def is_random(node: Node) -> bool:
    """Whether the order of its rows depends on a seed."""
    return any(each.config.seed_or_unset is not msgspec.UNSET for each in nodes_in(node))


def described(node: Node) -> Node:
    """The first node from `node` down that a state has."""
    while not node.is_saved:
        (node,) = node.parents
    return node


def describe(node: Node, *, on_any_rank: bool = False) -> Description:
    node = described(node)
    if node.kind not in _KINDS:
        raise TypeError(
            f"No state of {type(node).__name__} could be loaded. Declare `config: {type(node.config).__name__}` in it."
        )
    fields = node.config.on_any_rank() if on_any_rank else node.config.saved()
    if node.facts:
        fields["facts"] = node.facts
    if node.parents:
        fields["from"] = [describe(parent, on_any_rank=on_any_rank) for parent in node.parents]
    return cast(Description, fields)


def saved_node(description: Description) -> Node:
    """The reverse of `describe`. Without the user's functions and data, the node tells all but its rows."""
    kind, parents = description["kind"], tuple(map(saved_node, description.get("from", [])))
    if kind not in _KINDS:
        raise StateMismatchError(f"This state has a stage of the unknown kind {kind!r}. Upgrade resumable_streams.")
    config_type, node_type = _KINDS[kind]
    fields: Fields = {name: value for name, value in description.items() if name not in ("from", "facts")}
    try:
        config = config_type.parse(fields)
    except msgspec.ValidationError as error:
        raise StateMismatchError(
            f"This state is malformed: {error}, in its {kind}. Upgrade resumable_streams."
        ) from None
    return replace(node_type.stand_in(config, parents), facts=description.get("facts", {}))
