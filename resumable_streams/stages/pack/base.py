"""What both strategies of `pack` share."""

from dataclasses import dataclass, replace
from functools import partial
from typing import ClassVar, cast

from ...core.cursor import Cursor
from ...core.defaults import Defaults
from ...core.description import Description, Settings
from ...core.lane import Lane
from ...core.node import Node, Stage, walk
from ...core.position import START, Position, StageAnchor
from ..bad_rows import BadRows, SkipBad, Transform, without_count
from ..tokenize.base import tokenizers_in
from .documents import documents_of
from .guards import OtherColumns, refusing_masked_sources
from .packing import FROM_TOKENIZER, Packing

_ROWS_AT_ONCE = 64


class PackAnchor(StageAnchor, total=False):
    dropped: int
    """At the end of a lane: the dropped tokens that no row has counted."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Pack(Stage):
    kind: ClassVar[str] = "pack"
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

    def arguments(self) -> Settings:
        return self.packing.arguments()

    def metadata(self) -> Settings:
        return {"ends_by_tokenizer": True} if self.packing.eos_token_id == FROM_TOKENIZER else {}

    def defaults(self) -> Defaults:
        return self.packing.defaults()

    def defaults_of_format_2(self) -> Defaults:
        return Defaults({"eos_token_id": None, "pad_token_id": None, "labels": False}, 2)

    def defaults_in(self, saved: Description) -> Defaults:
        before, now = tokenizers_in(saved), tokenizers_in(self.parent.describe())
        return self.packing.defaults_in(saved, has_other_tokenizer=bool(before and now and before.isdisjoint(now)))

    def with_defaults(self, defaults: Defaults) -> Node:
        return replace(self, packing=self.packing.with_defaults(defaults))


def packings_in(root: Node) -> list[Packing]:
    return [node.packing for node in walk(root) if isinstance(node, Pack)]


def with_labels(node: Node) -> Node:
    """`node`, with each `pack` giving labels. That moves no position."""
    if isinstance(node, Pack):
        return replace(node, packing=replace(node.packing, labels_for_collator=True))
    return replace(node, parents=tuple(map(with_labels, node.parents))) if packings_in(node) else node
