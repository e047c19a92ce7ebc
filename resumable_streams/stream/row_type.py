"""What a stream knows about its rows before it reads any."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from datasets import Features

from ..hf.known_columns import Feature


@dataclass(frozen=True)
class RowType:
    features: Any = None
    """The `Features` of `datasets`, where they are known."""
    format_type: str | None = None
    """What `with_format` was given after wrapping."""
    was_formatted: bool = False
    """Whether it was called before."""
    skips_bad: bool = False

    def require(self, method: str, columns: Iterable[str]) -> None:
        if self.features is not None and (missing := [name for name in columns if name not in self.features]):
            raise ValueError(f"{method} needs the column {missing[0]!r}, and the stream has {list(self.features)}.")

    def with_features(self, features: Mapping[str, Feature] | None) -> "RowType":
        return replace(self, features=None if features is None else Features(features))

    def changed(self, change: Callable[[Mapping[str, Feature]], Mapping[str, Feature]]) -> "RowType":
        return self if self.features is None else self.with_features(change(self.features))
