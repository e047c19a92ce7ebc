"""What a user can set about reading, and the description of one file."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any, NamedTuple

import xxhash

from .cache import Cache


def _check_numbers(settings: "Retry | Limits") -> None:
    """A wrong value would otherwise show only at the first outage or long record."""
    for name, value in vars(settings).items():
        if not (isinstance(value, Real) and float(value) >= 0) and (name, value) != ("stall", None):
            raise ValueError(f"{type(settings).__name__}({name}=) takes a number of 0 or more, and got {value!r}.")


@dataclass(frozen=True)
class Retry:
    """The policy for every remote read and listing. All values are seconds."""

    patience: float = 900.0
    """Give up after this long without receiving a byte."""
    first_delay: float = 0.5
    max_delay: float = 30.0
    stall: float = 30.0
    """A connection that is silent for this long counts as failed."""

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclass(frozen=True)
class Limits:
    """Bounds on what must be held whole, which keep memory bounded on damaged or hostile files."""

    record_bytes: int = 256 << 20
    nesting: int = 100
    document_bytes: int = 1 << 30
    """A JSON file that is one document, such as an array, after decompression."""

    def __post_init__(self) -> None:
        _check_numbers(self)


@dataclass(frozen=True)
class Store:
    """How to reach the files of one source."""

    options: Mapping[str, Mapping[str, Any]] = field(default_factory=dict, repr=False)
    """fsspec's storage options by protocol. They hold credentials, so they never reach a state or a message."""
    retry: Retry = Retry()
    limits: Limits = Limits()
    cache: Cache | None = None


class Shard(NamedTuple):
    """One file, or one shard of a generator."""

    name: str
    """Relative to the source's common root, so that it survives a move."""
    size: int
    url: str = ""
    tag: str = ""
    """The storage's own hash of the content, where a listing gives one."""
    recipe: Any = None
    """What the source's reader needs beside the bytes."""
    head: int | None = None
    """The `head_hash` of its first bytes, if they came with its size."""
    version: str = ""
    """What a reply for its bytes will call their version, if the listing tells. Only such a file is cached."""


HEAD = 8 << 10  # bytes


def head_hash(head: bytes) -> int:
    return xxhash.xxh32_intdigest(head)


def protocol_of(url: str) -> str:
    return url.partition("://")[0] if "://" in url else "file"


def redact(url: str) -> str:
    """`url` without the parts that can hold a credential."""
    if "://" not in url:
        return url
    url = re.sub(r"://[^/]*@", "://", url)
    return url.partition("?")[0] if "http" in url.rpartition("://")[0] else url


def redact_text(text: str) -> str:
    """`text`, such as a client's traceback, without the users and queries of URLs and without tokens."""
    text = re.sub(r"://[^/\s]*@", "://", text)
    text = re.sub(r"\?[\w.%-]+=\S*", "?...", text)
    return re.sub(r"\b(Bearer|Basic) [^\s'\"]+", r"\1 ...", text)
