"""A plan: the immutable description of a stream, from which any lane can be opened at any position."""

import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from itertools import zip_longest
from textwrap import indent

import cloudpickle
import msgspec
import xxhash
from torch.utils.data import get_worker_info

from ..errors import ResumableError, logger
from ..ledger.assignments import NOTHING, Carryover
from ..ledger.origins import with_origin_column
from ..ledger.writer import LedgerWriter
from .block import Block
from .config import Description
from .lane import Lane
from .meter import Meter
from .node import Node, describe, nodes_in
from .position import Position
from .process_group import in_process_group, shared_store
from .rebuilding import other_rows
from .rules import Rules
from .stalls import WatchedBlocks

_sorted_json = msgspec.json.Encoder(order="sorted").encode


@dataclass(frozen=True, eq=False)
class Plan:
    """The tree of nodes, with what all lanes share. It is the same on every rank.

    >>> plan = rs.resumable([{"n": n} for n in range(6)]).run.plan.resolve(lanes=2, world_size=1)
    >>> [row["n"] for block in plan.open(plan.lane(1, epoch=0), {"at": None}) for row in block.rows]
    [1, 3, 5]
    """

    root: Node
    features: str | None = None
    origin_column: str | None = None
    lanes: int = 0
    """0 until the plan is resolved."""
    seed: int = 0
    """For stages that were given none."""
    seed_is_shared: bool = False
    rules: Rules = field(default_factory=Rules)
    began: int = 3
    """The format version of the run's first state, or 2 for an earlier one."""
    absent_files: Mapping[str, str] = field(default_factory=dict)
    """For the manifest: the lists of the sources that have left in this epoch."""
    excluded: str | None = None
    """A hash of the rows that `stream.exclude` names."""
    weights: Mapping[str, float] | None = None
    """The last that `loader.set_weights` was given. Empty if it has gone back to the schedule."""
    calls: int = 0
    """How often that has been called since the last load."""

    @property
    def unseeded(self) -> bool:
        return any(node.config.seed_or_unset is None for node in nodes_in(self.root))

    def with_seed(self) -> "Plan":
        """Draw the seed for unseeded stages. In a process group, all ranks get the one that was drawn first."""
        if self.seed_is_shared or not self.unseeded:
            return self
        seed = self.seed or secrets.randbits(63)
        if in_process_group() and get_worker_info() is None:
            return replace(self, seed=int(shared_store().compare_set("seed", "", str(seed))), seed_is_shared=True)
        return replace(self, seed=seed)

    def resolve(self, lanes: int, world_size: int) -> "Plan":
        """The plan for a first start, with all that only reading can tell."""
        plan = self.with_seed()
        if world_size > 1 and plan.unseeded and not plan.seed_is_shared:
            raise ResumableError(
                f"A shuffle or mix has no seed, so the {world_size} ranks would divide the data differently. Pass "
                "seed=, or start torch.distributed before rs.resumable."
            )
        logger.info("The data is divided into %d lanes.", lanes)
        return replace(plan, root=plan.root.resolve(lanes), lanes=lanes)

    def lane(self, index: int, epoch: int, carryover: Carryover = NOTHING, *, recovering: bool = False) -> Lane:
        ledger_writer = LedgerWriter(recovering=recovering)
        return Lane(index, self.lanes, epoch, self.seed, self.rules, carryover=carryover, ledger_writer=ledger_writer)

    def open(self, lane: Lane, position: Position, meter: Meter | None = None) -> Iterator[Block]:
        """The top of a lane. Its blocks have ledger updates in place of origins. Only `origin_column` keeps those."""
        meter = meter or Meter()

        def blocks() -> Iterator[Block]:
            return map(partial(self._handed_on, lane), self.root.open(lane, position))

        return WatchedBlocks(partial(meter.open, blocks), lane.index, meter)

    def _handed_on(self, lane: Lane, block: Block) -> Block:
        if check := lane.rebuilding.check:
            if not check.holds():
                raise other_rows(lane.index, self.root.functions, "the rows before the position are not the saved ones")
            lane.rebuilding.check = None
        ledger_writer = lane.ledger_writer
        rows = with_origin_column(block.rows, block.origins, self.origin_column) if self.origin_column else block.rows
        updates_of = ledger_writer.counted_updates if self._has_counters else ledger_writer.updates
        return Block(rows, updates_of(block.origins), *block[2:])

    @cached_property
    def _has_counters(self) -> bool:
        return any(node.counts for node in nodes_in(self.root))

    @cached_property
    def description(self) -> Description:
        return describe(self.root)

    @cached_property
    def fingerprint(self) -> str:
        """Equal on ranks that divide the same data in the same way."""
        root = describe(self.root, on_any_rank=True)
        return digest([root, self.features, self.seed, self.lanes, self.rules.version, self.excluded])

    def explain(self) -> str:
        """Sources first, in the order in which rows travel."""
        notes = _notes(self.root, self.lanes)
        return "\n".join([f"{self.lanes} lane{'s' * (self.lanes > 1)}", *notes])

    def __reduce__(self) -> tuple[object, ...]:
        # Users' lambdas and closures must reach spawned workers.
        return _unpickle, (cloudpickle.dumps([getattr(self, each.name) for each in fields(self)]),)


def _unpickle(data: bytes) -> Plan:
    return Plan(*cloudpickle.loads(data))


def _notes(node: Node, lanes: int) -> Iterator[str]:
    for parent, name in zip_longest(node.parents, node.parent_names or ()):
        notes = "\n".join(_notes(parent, lanes))
        if notes:
            yield f"source {name!r}:\n{indent(notes, '  ')}" if name else notes
    if note := node.explain(lanes):
        yield note


def digest(value: object) -> str:
    return xxhash.xxh3_64_hexdigest(_sorted_json(value))
