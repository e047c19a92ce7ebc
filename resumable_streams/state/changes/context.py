"""What every step of fitting a saved plan to the present one needs."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from ...core.description import Description
from ...core.node import Node
from ...core.position import Position
from ...core.rules import Rules
from ...errors import StateMismatchError, warn
from ...sources.span_reader import SpanAnchor

Move = Callable[[Position], Position]
"""Turns a saved position into one of the present node."""
Fitted = tuple[Node, Move]


@dataclass
class RestoreContext:
    allow: frozenset[str]
    lanes: int
    epoch: int
    rules: Rules
    manifest: Mapping[str, str]
    """File lists by their digest."""
    open_files: list[SpanAnchor]
    whole: bool
    """Whether the state has every lane of the job."""
    additions: int = 0
    removals: int = 0
    """These two count the files and sources that the fitting has found added or removed so far."""


def unmoved(position: Position) -> Position:
    return position


def compare(node: Node, saved: Description) -> None:
    """Refuse unless the saved node had the kind and the arguments of this one."""
    if saved["kind"] != node.kind:
        raise another_pipeline(f"it has {_chain_of(saved)} where this stream has {_chain_of(node.describe())}")
    present, metadata = node.arguments(), node.metadata()
    for name in sorted({*saved, *present} - {"kind", "facts", "from", *metadata}):
        if saved.get(name, "unset") != present.get(name, "unset"):
            values = f"{saved.get(name, 'unset')!r} and is {present.get(name, 'unset')!r} now"
            raise another_pipeline(f"{name} of {node.kind} was {values}")
    if saved.get("function") != metadata.get("function"):
        warn(f"This state was saved with the function {saved['function']} where {metadata['function']} is now.")


def _chain_of(description: Description) -> str:
    inner = ", ".join(_chain_of(parent) for parent in description.get("from", [])[:3])
    return f"{description['kind']}({inner})" if inner else description["kind"]


def another_pipeline(difference: str) -> StateMismatchError:
    return StateMismatchError(
        f"This state is for another pipeline: {difference}. Build the stream as it was, or start without a state."
    )
