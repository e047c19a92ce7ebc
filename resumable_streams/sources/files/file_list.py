"""A source's files as a state knows them, and what has become of them since."""

import base64
import json
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypedDict

import xxhash

from ...storage.known import KnownFiles
from ...storage.listing import hub_revision
from ...storage.settings import Shard

NOMINAL_SIZE = 1 << 20  # of a shard that is no file
_LONGEST_INLINE = 600  # characters of a file list that a state carries itself
SAME_FOLDER = 0.1
"""What `FileList.overlap` gives for that alone."""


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


@dataclass(frozen=True, eq=False)
class FileList:
    root: str
    shards: Sequence[Shard]
    as_listed: Sequence[Shard] = ()
    """Their order before a shuffle sorted them."""

    @cached_property
    def heads(self) -> dict[int, int]:
        """What `samples.py` has read, by the files' numbers."""
        return {}

    @cached_property
    def known(self) -> KnownFiles:
        return KnownFiles()

    @cached_property
    def by_name(self) -> list[Shard]:
        return sorted(self.shards, key=lambda shard: shard.name)

    @cached_property
    def digest(self) -> str:
        return _digest(self.shards)

    @cached_property
    def packed(self) -> str:
        columns = [[shard.name for shard in self.shards], [shard.size for shard in self.shards], self._tags]
        return base64.b64encode(zlib.compress(json.dumps(columns).encode())).decode()

    @cached_property
    def _tags(self) -> list[str]:
        return [short_tag(shard.tag) for shard in self.shards]

    @cached_property
    def summary(self) -> FileSummary:
        root, revision = hub_revision(self.root)
        size = sum(shard.size for shard in self.shards)
        summary = FileSummary(root=root, count=len(self.shards), bytes=size, digest=self.digest)
        if revision:
            summary["revision"] = revision
        if any(self._tags):
            summary["tags"] = xxhash.xxh64_hexdigest("".join(self._tags).encode())
        if len(self.shards) < _LONGEST_INLINE and len(self.packed) <= _LONGEST_INLINE:
            summary["list"] = self.packed
        return summary

    def same_as(self, saved: FileSummary) -> bool:
        # A copy in another place has other tags for the same bytes, and older states have none for buckets and GCS.
        comparable = saved["root"] == self.summary["root"] and "tags" in saved
        return bool(saved["digest"] == self.digest and (not comparable or saved["tags"] == self.summary.get("tags")))

    def earlier(self, saved: FileSummary, manifest: Mapping[str, str]) -> list[Shard] | None:
        """The saved list, named from this root, if the state, the manifest or this list tells it."""
        if (shards := listed_in(saved, manifest)) is None and (shards := self._among_own(saved)) is None:
            return None
        old, new = saved["root"], self.summary["root"]
        if not (old.startswith(new) or new.startswith(old)):
            return [shard._replace(tag="") for shard in shards]
        renamed = [shard._replace(name=(old + shard.name).removeprefix(new)) for shard in shards]
        # Data moved into a folder of its old place keeps its names; a folder that joined or left shifts them.
        names = {shard.name for shard in self.shards}
        return max(renamed, shards, key=lambda each: sum(shard.name in names for shard in each))

    def _among_own(self, saved: FileSummary) -> list[Shard] | None:
        """The saved list, if files have only been appended to it, or a shuffle has been added or removed."""
        for order in (self.shards, self.by_name, self.as_listed):
            if len(order) >= saved["count"] and (head := FileList(self.root, order[: saved["count"]])).same_as(saved):
                return [shard._replace(tag="") for shard in head.shards]
        return None

    def overlap(self, saved: FileSummary, manifest: Mapping[str, str]) -> float:
        """How much of the saved list is in this one, from 0 to about 1."""
        same_root = saved["root"] == self.summary["root"]
        if saved["digest"] == self.digest:
            return 1 + same_root / 10
        if (earlier := self.earlier(saved, manifest)) is None:
            return same_root * SAME_FOLDER
        names = {shard.name for shard in self.shards}
        kept = sum(place is not None for place in self.places(earlier))
        return (kept + same_root * sum(shard.name in names for shard in earlier)) / (2 * len(earlier) + 1)

    def places(self, earlier: Sequence[Shard]) -> list[int | None]:
        """Where each earlier file is in this list; None if it is gone or has changed."""
        free: dict[tuple[str, int], list[int]] = {}
        for index, shard in enumerate(self.shards):
            free.setdefault((shard.name, shard.size), []).append(index)
        places: list[int | None] = []
        for shard in earlier:
            candidates = free.get((shard.name, shard.size))
            same = candidates and shard.tag in ("", self._tags[candidates[0]])
            places.append(candidates.pop(0) if candidates and same else None)
        return places

    def differences(self, earlier: Sequence[Shard]) -> list[str]:
        places, sizes = self.places(earlier), {shard.name: shard.size for shard in self.shards}
        found = [change_of(old.name, old.size, sizes.get(old.name)) for old, at in zip(earlier, places) if at is None]
        names = {shard.name for shard in earlier}
        found += [
            f"{shard.name} was added after this state was saved" for shard in self.shards if shard.name not in names
        ]
        return found


def change_of(name: str, size: int, present: int | None) -> str:
    if present is None:
        return f"{name} was there when this state was saved and is gone now"
    if present == size:
        return f"{name} has the size it had when this state was saved, but other content"
    return f"{name} had {size:,} bytes when this state was saved and has {present:,} now"


def short_tag(tag: str) -> str:
    return tag and xxhash.xxh32_hexdigest(tag.encode())


def listed_in(saved: FileSummary, manifest: Mapping[str, str]) -> list[Shard] | None:
    packed = saved.get("list") or manifest.get(saved["digest"])
    return unpack(packed) if packed else None


def unpack(packed: str) -> list[Shard]:
    return [
        Shard(name, size, tag=tag) for name, size, tag in zip(*json.loads(zlib.decompress(base64.b64decode(packed))))
    ]


def _digest(shards: Sequence[Shard]) -> str:
    return xxhash.xxh64_hexdigest(json.dumps([shard[:2] for shard in shards]).encode())
