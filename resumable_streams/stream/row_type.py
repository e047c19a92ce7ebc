"""What a stream knows about its rows before it reads any."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import pyarrow as pa
from datasets import Features

from ..formats.values import leaves_of
from ..hf.known_columns import Feature
from ..stages.bad_rows import SkipBad


@dataclass(frozen=True)
class RowType:
    features: Any = None
    """The `Features` of `datasets`, where they are known."""
    format_type: str | None = None
    """What `with_format` was given after wrapping."""
    was_formatted: bool = False
    """Whether it was called before."""
    skips_bad: SkipBad = False

    def require(self, method: str, columns: Iterable[str]) -> None:
        if self.features is not None and (missing := [name for name in columns if name not in self.features]):
            raise ValueError(f"{method} needs the column {missing[0]!r}, and the stream has {list(self.features)}.")

    def without_json(self, columns: Iterable[str]) -> tuple[str, ...]:
        """Those of `columns` whose type is known, and has no part that holds any JSON."""
        kinds = {field.name: field.type for field in self.features.arrow_schema} if self.features else {}
        known = [name for name in columns if name in kinds]
        return tuple(
            name for name in known if not any(isinstance(leaf, pa.JsonType) for leaf in leaves_of(kinds[name]))
        )

    def with_features(self, features: Mapping[str, Feature] | None) -> "RowType":
        return replace(self, features=None if features is None else Features(features))

    def changed(self, change: Callable[[Mapping[str, Feature]], Mapping[str, Feature]]) -> "RowType":
        return self if self.features is None else self.with_features(change(self.features))
