"""What a stage decides by itself, and a saved run must go on with although a later release decides otherwise."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .node import Node

RULES = 3


class Defaults(NamedTuple):
    """Of one stage. For `pack(64)` in a run of format 2: `Defaults({"eos_token_id": None, ...}, rules=2)`."""

    values: Mapping[str, int | bool | str | None]
    """By the names of the arguments that the user left out."""
    rules: int = RULES
    """The format version by whose rules the stage makes its rows."""


@dataclass(frozen=True, kw_only=True, eq=False)
class HasDefaults(Node):
    """A node with arguments or rules that a release has changed."""

    def defaults(self) -> Defaults | None:
        """None if nothing has changed for this one."""
        raise NotImplementedError

    def defaults_in(self, saved: Node, features: str | None) -> Defaults | None:
        """Those of a saved stage of the same kind. None if they do not apply here, as for another tokenizer."""
        raise NotImplementedError

    def defaults_of_format_2(self) -> Defaults:
        raise NotImplementedError

    def with_defaults(self, defaults: Defaults) -> Node:
        """An argument that the user has given stays as it is."""
        raise NotImplementedError
