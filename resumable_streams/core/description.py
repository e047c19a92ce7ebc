"""A plan as a state records it. A node's arguments are further keys, beside those named here."""

from collections.abc import Mapping
from typing import TypedDict

Settings = Mapping[str, object]


class _FileTotals(TypedDict):
    root: str
    count: int
    bytes: int
    digest: str


class FileSummary(_FileTotals, total=False):
    """A source's files, in a bounded size however many there are."""

    revision: str
    tags: str
    list: str


class ContentSample(TypedDict, total=False):
    """Hashes that tell map-style data from other data of its length, where they can be had cheaply."""

    content: str
    """Of a few items."""
    order: str
    """Of their places in the stored table, if `Dataset.shuffle`, `sort`, `filter` or `select` has moved them."""


class SavedSchedule(TypedDict):
    points: list[tuple[float, Mapping[str, float]]]
    ramp: bool


Description = TypedDict(
    "Description",
    {
        "kind": str,
        "from": list["Description"],
        "facts": Settings,
        "files": FileSummary,
        "features": str | None,
        "format": str,
        "items": int,
        "glimpse": ContentSample,
        "weights": list[float],
        "function": str,
        "stopping_strategy": str,
        "num_times": int | None,
        "count": int,
        "by": str,
        "names": list[str],
        "schedule": SavedSchedule,
        "max_epochs": list[int | None],
        "by_size": bool,
        "skips": bool,
        "rows": list[int | None],
        "tokenizer": str | None,
        "eos_token_id": int | None,
        "pad_token_id": int,
        "ends_by_tokenizer": bool,
        "labels": bool,
        "rules": int,
        "is_part": bool,  # of an `Absent` entry that has some of a source's files
    },
    total=False,
)


def sources_of(description: Description) -> list[Description]:
    parents = description.get("from")
    return [source for parent in parents for source in sources_of(parent)] if parents else [description]
