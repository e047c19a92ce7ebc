"""What a stage decides by itself, and a saved run must go on with although a later release decides otherwise."""

from collections.abc import Mapping
from typing import NamedTuple

RULES = 3


class Defaults(NamedTuple):
    """Of one stage. For `pack(64)` in a run of format 2: `Defaults({"eos_token_id": None, ...}, rules=2)`."""

    values: Mapping[str, int | bool | str | None]
    """By the names of the arguments that the user left out."""
    rules: int = RULES
    """The format version by whose rules the stage makes its rows."""
