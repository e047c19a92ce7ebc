"""Selecting, removing and renaming columns, and what that means for the columns that a reader must give."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ..core.node import Node
from ..formats.base import Row
from ..formats.columns import ALL_COLUMNS, Columns
from ..formats.values import MisfitError
from ..sources.files.node import Files
from ..stages.concat import Concat
from ..stages.convert import Convert
from ..stages.interleave.node import Interleave
from ..stages.repeat import Repeat
from ..stages.shuffle import Shuffle
from . import private
from .formatting import Formatting


def select(names: Sequence[str], optional: Collection[str], rows: list[Row]) -> list[Row]:
    """The `optional` columns are in the features, so a row that lacks one has None there."""
    if set(map(type, rows)) == {dict} and set(map(tuple, rows)) == {tuple(names)}:  # the reader has chosen them
        return rows
    try:
        return [{name: row.get(name) if name in optional else row[name] for name in names} for row in rows]
    except KeyError as error:
        raise MisfitError(error.args[0], "the row lacks this column, which select_columns asks for") from None


@dataclass(frozen=True)
class Renaming:
    """`remove_columns` and `rename_columns` are maps in `datasets`, but need no blocks and no seeding."""

    mapping: Mapping[str, str]
    removed: Sequence[str]

    @property
    def description(self) -> str:
        return f"rename {self.mapping}" if self.mapping else f"remove {sorted(self.removed)}"

    def new_name(self, name: str) -> str | None:
        return self.mapping.get(name, None if name in self.removed else name)

    def __call__(self, rows: list[Row]) -> list[Row]:
        kept = [{name: value for name, value in row.items() if name not in self.removed} for row in rows]
        return [{**rest, **self._renamed(row)} for rest, row in zip(kept, rows)] if self.mapping else kept

    def _renamed(self, row: Row) -> Row:
        for old, new in self.mapping.items():
            if old not in row:
                raise MisfitError(old, "the row lacks this column, which rename_columns asks for")
            if new in row:
                raise MisfitError(new, f"the row already has this column, so {old!r} cannot be renamed to it")
        return {new: row[old] for old, new in self.mapping.items()}


def renaming_of(node: Any) -> Renaming | None:
    """What a map node does, if it only removes or renames columns."""
    if node.batched or node.with_indices or (node.formatting and node.formatting.is_table):
        return None
    removed = list(node.remove_columns or ())
    if node.function is private.identity_func:
        return Renaming({}, removed)
    if getattr(node.function, "func", None) is private._rename_columns_fn:
        return Renaming(dict(node.function.keywords["column_mapping"]), removed)
    return None


def wanted_by_map(node: Any, wanted: Columns) -> Columns:
    """The columns that a map or filter node needs from below, when the stages above it need `wanted`."""
    kept = wanted.minus(node.remove_columns or ())
    if renaming := renaming_of(node):
        return kept.plus(renaming.mapping)
    if node.input_columns is None or (node.formatting and node.formatting.is_table):
        return ALL_COLUMNS
    return kept.plus(node.input_columns)


def reading_only(node: Node, wanted: Columns) -> Node:
    """`node`, with its sources told which columns are used, as far down as no function of the user's sees the rows."""
    if isinstance(node, Files):
        return replace(node, reader=replace(node.reader, wanted=node.reader.wanted.within(wanted)))
    if isinstance(node, Convert) and isinstance(step := node.transform, Formatting):
        node = replace(node, transform=replace(step, wanted=step.wanted.within(wanted)))
    elif not isinstance(node, (Shuffle, Repeat, Concat, Interleave)):
        return node
    return replace(node, parents=tuple(reading_only(parent, wanted) for parent in node.parents))
