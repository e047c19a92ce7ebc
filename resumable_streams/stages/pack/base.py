"""What both strategies of `pack` share."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast

from ...core.cursor import Cursor
from ...core.defaults import Defaults, HasDefaults
from ...core.lane import Lane
from ...core.node import Node, Stage, nodes_in
from ...core.position import START, Position, StageAnchor
from ...core.progress import Measures
from ..bad_rows import BadRows, SkipBad, Transform, without_count
from ..tokenize.base import tokenizer_hashes_in
from .documents import documents_of
from .guards import OtherColumns, refusing_masked_sources
from .packing import PackConfig, Packing

_ROWS_AT_ONCE = 256


class PackAnchor(StageAnchor, total=False):
    dropped: int
    """At the end of a lane: the dropped tokens that no row has counted."""


@dataclass(frozen=True, kw_only=True, eq=False)
class SavedPack(Stage):
    """All of `pack` that a saved plan has."""

    config: PackConfig

    def measures(self, position: Position) -> Measures:
        anchor = cast(PackAnchor | None, position["at"])
        return {"dropped": anchor["dropped"]} if anchor and "dropped" in anchor else {}

    def rows_passed(self, position: Position) -> int:
        return min(1, position.get("skip", 0))  # that counts the tokens of one document


@dataclass(frozen=True, kw_only=True, eq=False)
class Pack(SavedPack, HasDefaults):
    counts: ClassVar[bool] = True

    packing: Packing
    skip_bad: SkipBad = False

    def documents(self, lane: Lane, position: Position) -> Cursor:
        """The parent's rows after its `position`, each as a `Document`."""
        packing, (inner, bad) = self.packing, without_count(position)
        blocks = self.parent.open(lane, inner)
        if packing.rules >= 3:
            blocks = OtherColumns(packing).checked(blocks, from_start=position == START)
        batches = ([part] for block in blocks for part in block.slices(_ROWS_AT_ONCE))
        transform = cast(Transform, partial(documents_of, packing))
        blocks = BadRows(self.skip_bad, lane, self.kind, bad).converted(batches, transform)
        return Cursor(refusing_masked_sources(blocks) if packing.drops_rows_without_loss else blocks, position)

    def defaults(self) -> Defaults:
        return self.packing.defaults()

    def defaults_of_format_2(self) -> Defaults:
        return Defaults({"eos_token_id": None, "pad_token_id": None, "labels": False}, 2)

    def defaults_in(self, saved: Node, features: str | None) -> Defaults:
        before, now = tokenizer_hashes_in(saved), tokenizer_hashes_in(self)
        has_other_tokenizer = bool(before and now and before.isdisjoint(now))
        config = cast(PackConfig, saved.config)
        return self.packing.defaults_in(config, features, has_other_tokenizer=has_other_tokenizer)

    def with_defaults(self, defaults: Defaults) -> Node:
        packing = self.packing.with_defaults(defaults)
        return replace(self, config=packing.config(self.config.window), packing=packing)


def packings_in(root: Node) -> list[Packing]:
    return [node.packing for node in nodes_in(root) if isinstance(node, Pack)]


def gives_source_ids(root: Node) -> bool:
    return any(packing.source_names for packing in packings_in(root))


def is_packed(node: Node) -> bool:
    """Whether all its rows have been through `pack`."""
    return isinstance(node, Pack) or (bool(node.parents) and all(map(is_packed, node.parents)))


def with_labels(node: Node) -> Node:
    """`node`, with each `pack` giving labels. That moves no position."""
    if isinstance(node, Pack):
        return replace(node, packing=replace(node.packing, labels_for_collator=True))
    return replace(node, parents=tuple(map(with_labels, node.parents))) if packings_in(node) else node
