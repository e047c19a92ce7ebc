"""A position: the place between two rows of one node in one lane. It is plain JSON, and is never changed in place."""

from collections.abc import Mapping
from typing import NamedTuple, TypedDict, TypeVar, cast

from .steering import SavedSteering


class _AtAnchor(TypedDict):
    at: object
    """The anchor: what the node needs to build a block again. Each node has its own type for it. None is the start."""


class Position(_AtAnchor, total=False):
    """Here a map has handed on 3 rows of the batch that begins at its parent's start:

    >>> Position(at=CountingAnchor(parent=START, row=0), skip=3)
    {'at': {'parent': {'at': None}, 'row': 0}, 'skip': 3}
    """

    skip: int
    """How many rows after the anchor have been handed on."""
    of: list[int]
    """The numbers of inputs and outputs of the block at the anchor, and perhaps hashes of which rows it has. Building
    it again must give the same."""
    values: int
    """A digest of a few values that a map has made for that block. Other values would move no row."""
    bad: int
    """How many rows have been skipped because a cast or a decoder failed."""
    weights: SavedSteering
    """At the top of a lane, once `loader.set_weights` has been called."""
    changed: bool
    """In version-1 states: whether files have changed since the block at the anchor was built."""


START: Position = {"at": None}


class StageAnchor(TypedDict):
    """Every stage with one parent keeps the parent's position under this key."""

    parent: Position


class CountingAnchor(StageAnchor):
    row: int
    """How many of the parent's rows come before `parent`."""


class BlockwiseAnchor(CountingAnchor, total=False):
    regroups: bool
    """Whether a batched map has been seen to give other rows than one for each of its inputs, in their order."""
    traced: int
    """For how many rows a batched map has been shown to make each output of the input at its place."""
    draws: bool
    """Whether a filter has been seen to draw random numbers."""


class Mark(NamedTuple):
    """A low-water mark in one span: the ledger needs no bit for the rows before it."""

    slice_number: int = 0
    row: int = 0


def at(anchor: Mapping[str, object] | list[Position]) -> Position:
    return {"at": anchor}


_T = TypeVar("_T")


def for_edited_functions(value: _T) -> _T:
    """A copy of a position, or of JSON that holds some, without what an edit of a map may change."""

    def copy(item: object) -> object:
        if isinstance(item, (list, tuple)):
            return list(map(copy, item))
        if not isinstance(item, dict):
            return item
        left_out = {"values"} if {"at", "of"} <= item.keys() else set()
        if {"parent", "row"} <= item.keys():
            left_out.add("traced")
        return {key: copy(each) for key, each in item.items() if key not in left_out}

    return cast(_T, copy(value))
