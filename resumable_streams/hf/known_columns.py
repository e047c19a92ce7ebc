"""What is known of a node's columns before any row is read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import xxhash
from datasets import Value

Feature = Any  # `datasets` has no common class: a Value, a List, an Image, or a dict of features


@dataclass(frozen=True)
class KnownColumns:
    schema: pa.Schema | None = None
    """The Arrow types of the rows, where all of them are known."""
    of_sources: Mapping[str, Sequence[Feature]] = field(default_factory=dict)
    """For each column that is still as the sources gave it, its feature in each source that has it."""
    as_stored: bool = True
    """Whether the values are those that Arrow would give for the features. Arrays and tensors are not."""
    decoded: bool = False
    """Whether Json columns already hold values, and not their text."""
    guessed: bool = False
    """Whether features put on these rows are likely a guess, which `datasets` makes from five rows of a mix."""

    def is_native(self, name: str, feature: Feature) -> bool:
        """Whether `feature` is the sources' own, and so not the user's request for a cast."""
        own = self.of_sources.get(name, ())
        return any(each == feature for each in own) and all(_agree(each, feature) for each in own)

    def selected(self, names: Sequence[str]) -> "KnownColumns":
        schema = self.schema
        schema = pa.schema(map(schema.field, names)) if schema and set(names) <= set(schema.names) else None
        return replace(self.renamed(lambda name: name if name in names else None), schema=schema)

    def renamed(self, new_name: Callable[[str], str | None]) -> "KnownColumns":
        """A column whose new name is None is dropped."""
        names = {new: own for name, own in self.of_sources.items() if (new := new_name(name)) is not None}
        return replace(self, schema=None, of_sources=names)


def combined(parts: Sequence[KnownColumns]) -> KnownColumns:
    """Of rows that come from any of `parts`."""
    same = parts and all(part.schema is not None and part.schema == parts[0].schema for part in parts)
    of_sources: dict[str, list[Feature]] = {}
    if all(part.of_sources for part in parts):
        for part in parts:
            for name, own in part.of_sources.items():
                of_sources.setdefault(name, []).extend(own)
    as_stored, decoded = all(part.as_stored for part in parts), all(part.decoded for part in parts)
    return KnownColumns(parts[0].schema if same else None, of_sources, as_stored, decoded, guessed=True)


def _agree(one: Feature, other: Feature) -> bool:
    """Whether `datasets` lets one column have these two features in a mix."""
    if isinstance(one, dict) and isinstance(other, dict):
        return all(_agree(one[name], other[name]) for name in one.keys() & other.keys())
    return bool(one == other or Value("null") in (one, other))


def features_summary(features: Any) -> str | None:
    """The columns and their types, in a bounded length."""
    if not features:
        return None
    text = ", ".join(f"{each.name}: {each.type}" for each in features.arrow_schema)
    return text if len(text) <= 120 else f"{text[:100]}... ({xxhash.xxh32_hexdigest(text.encode())})"
