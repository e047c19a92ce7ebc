"""A plan: the immutable description of a stream, from which any lane can be opened at any position."""

import secrets
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import cloudpickle
import torch.distributed as dist
from torch.utils.data import get_worker_info

from ..errors import ResumableError, logger, warn
from ..sources.files import Files
from ..stages.repeat import Repeat
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..state.schema import fingerprint
from .block import Block, Cursor, Lane, Position
from .node import Description, Node
from .origins import with_origin_column


@dataclass(frozen=True, eq=False)
class Plan:
    root: Node
    features: str | None = None
    origin_column: str | None = None
    lanes: int = 0
    """0 until the plan is resolved."""
    seed: int = 0
    """For stages that were given none."""
    seed_is_shared: bool = False

    @property
    def unseeded(self) -> bool:
        return any(node.arguments().get("seed", 0) is None for node in self.root.walk())

    def with_seed(self) -> "Plan":
        """Draw the seed for unseeded stages. In a process group, all ranks get the one that was drawn first."""
        if self.seed_is_shared or not self.unseeded:
            return self
        seed = self.seed or secrets.randbits(63)
        if in_process_group() and get_worker_info() is None:
            store = dist.distributed_c10d._get_default_store()
            return replace(
                self, seed=int(store.compare_set("resumable_streams/seed", "", str(seed))), seed_is_shared=True
            )
        return replace(self, seed=seed)

    def resolved(self, lanes: int, world_size: int) -> "Plan":
        """The plan for a first start, with the facts that only reading can give."""
        plan = self.with_seed()
        if world_size > 1 and plan.unseeded and not plan.seed_is_shared:
            raise ResumableError(
                f"A shuffle or mix has no seed, so the {world_size} ranks would deal the data differently. Pass seed=, "
                "or start torch.distributed before rs.resumable."
            )
        logger.info("The data is dealt into %d lanes.", lanes)
        return replace(plan, root=plan.root.resolve(lanes), lanes=lanes)

    def lane(self, index: int, epoch: int) -> Lane:
        return Lane(index, self.lanes, epoch, self.seed)

    def open(self, index: int, epoch: int, position: Position) -> Cursor:
        return Cursor(map(self._handed_on, self.root.open(self.lane(index, epoch), position)), position)

    def _handed_on(self, block: Block) -> Block:
        """The top of a lane, where origins end: in `origin_column`, if there is one."""
        rows = with_origin_column(block.rows, block.origins, self.origin_column) if self.origin_column else block.rows
        return Block(rows, [], block.start, block.end)

    @cached_property
    def description(self) -> Description:
        return self.root.describe()

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(self.description, self.features, self.seed, self.lanes)

    def manifest(self) -> dict[str, str]:
        return {node.files.digest: node.files.packed for node in self.root.walk() if isinstance(node, Files)}

    def explain(self) -> str:
        """Sources first, in the order in which rows travel."""
        notes = [note for node in _upwards(self.root) if (note := node.explain(self.lanes))]
        return "\n".join([f"{self.lanes} lane{'s' * (self.lanes > 1)}", *notes])

    def warn_of_idle(self, readers: int) -> None:
        """`readers` is ranks times workers."""
        node = self.root
        while len(node.parents) == 1 and not isinstance(node, (ShardByRow, Select, Repeat)):
            node = node.parents[0]
        fed = self.lanes - node.idle_lanes(self.lanes) if isinstance(node, Files) else self.lanes
        if self.lanes < readers:
            warn(f"There are {self.lanes} lanes for {readers} ranks and workers, so some sit idle.")
        elif fed < readers:
            warn(f"There are {fed} shards that cannot be split for {readers} ranks and workers, so some sit idle.")

    def __reduce__(self) -> tuple[Any, ...]:
        # Users' lambdas and closures must reach spawned workers.
        fields = (self.root, self.features, self.origin_column, self.lanes, self.seed, self.seed_is_shared)
        return _unpickle, (cloudpickle.dumps(fields),)


def _unpickle(data: bytes) -> Plan:
    return Plan(*cloudpickle.loads(data))


def _upwards(node: Node) -> list[Node]:
    return [*(each for parent in node.parents for each in _upwards(parent)), node]


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()
