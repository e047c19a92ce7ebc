"""WebDataset: tar members that share a name before the first dot make one row."""

import io
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import ClassVar, cast

from ...errors import ResumableError, logger
from ...storage.file import File
from ...storage.stream import ByteStream, sniff_codec
from ..base import Anchor, Extent, Reader, Records, Row
from ..json.types import conform
from ..seeking import Entry, Seeker, looking_back
from ..values import MisfitError, as_guessed
from .members import Archive, Member, headers_up_to

_KEY_AND_COLUMN = re.compile(r"((?:.*/|)[^.]+)\.([^/]*)")
_NO_MEMBERS = ("__key__", "__url__")  # the columns that every sample has
_LOOK_BACK, _LONGEST_HEADERS = 64 << 10, 16 << 10
Members = list[tuple[str, io.BytesIO]]


class TarAnchor(Anchor, total=False):
    fewest: int
    """The fewest members that a sample of this file has had. A last sample with fewer may have been cut off."""


@dataclass(frozen=True, kw_only=True, eq=False)
class WebDataset(Reader):
    name: ClassVar[str] = "webdataset"
    binary: ClassVar[bool] = True
    follows_features: ClassVar[bool] = True

    decode: Callable[[str, Members], Row]
    special: frozenset[str] = frozenset()
    """The columns whose features encode their own values, such as images and labels. A later stage does that."""

    def read_file(self, file: File, extent: Extent, anchor: Anchor | None) -> Iterator[Records]:
        stream = ByteStream(file, anchor or {"offset": 0, "codec": sniff_codec(file, file.size)}, file.size)
        archive = Archive(stream)
        expected = sum(name not in _NO_MEMBERS for name in self._known_columns())
        fewest = cast(TarAnchor, anchor or {}).get("fewest", expected)
        key = ""
        sample: list[Member] = []
        for member in archive:
            if (own_key := _key_of(member.name)) is None:
                continue
            if own_key != key:
                fewest = min(fewest, len(sample) or fewest)
                after: TarAnchor = {**stream.anchor(member.offset), "fewest": fewest}
                yield self._records(stream, key, sample, after)
                key, sample = own_key, []
            sample.append(member)
        if not archive.has_end_blocks:
            self._check_open_end(stream, sample, fewest)
        yield self._records(stream, key, sample, None)

    def seeker(self, file: File) -> Seeker | None:
        return None if sniff_codec(file) else Seeker(partial(_entry, file), end=file.size)

    def _known_columns(self) -> list[str]:
        return [] if self.schema is None else list(self.schema.names)

    def _check_open_end(self, stream: ByteStream, sample: list[Member], fewest: int) -> None:
        """Without end blocks, a whole archive looks like one that is cut between two members."""
        if self.rules == 1:
            raise stream.file.damaged(stream.offset, "the tar file is cut off")
        if 0 < len(sample) < fewest:
            problem = f"the tar file is cut off: it has no end blocks, and the sample of {sample[0].name} lacks members"
            raise stream.file.damaged(stream.offset, problem)
        logger.warning("%s has no tar end blocks: it is cut after a sample, or was never closed.", stream.file.label)

    def _records(self, stream: ByteStream, key: str, sample: list[Member], after: Anchor | None) -> Records:
        if not sample:
            return Records([], after, stream.consumed)
        try:
            row = self._row(stream.file.shard.url, key, sample)
        except MisfitError as misfit:
            self.refuse_row(stream.file, sample[0].offset, misfit.problem, misfit.column)
            return Records([], after, stream.consumed, bad=[sample[0].offset])
        return Records([row], after, stream.consumed, [sample[0].offset].copy)

    def _row(self, url: str, key: str, sample: list[Member]) -> Row:
        if self.rules == 1 or self.schema is None:
            return self._decoded(url, key, sample)
        known = self._known_columns()

        def reaches_row(column: str) -> bool:
            return column in self.wanted and (column in known or not self.declared)

        # The column of "1.JPG" is "jpg" in `datasets` 4.0.
        columns = [member.name[len(key) + 1 :] for member in sample]
        members = [member for member, name in zip(sample, columns) if reaches_row(name) or reaches_row(name.lower())]
        row = self._decoded(url, key, members) if members else dict.fromkeys(known) | {"__key__": key, "__url__": url}
        return {column: self._fitted(column, value) for column, value in row.items() if reaches_row(column)}

    def _fitted(self, column: str, value: object) -> object:
        assert self.schema is not None
        index = self.schema.get_field_index(column)
        if index < 0 or column in self.special or not isinstance(value, (dict, list, str, int, float)):
            return value
        if not self.declared:
            return as_guessed(value, self.schema.field(index).type)
        try:
            return conform(value, self.schema.field(index).type, column, other_keys=True)
        except ValueError as error:
            raise MisfitError(column, str(error)) from None

    def _decoded(self, url: str, key: str, members: list[Member]) -> Row:
        try:
            return self.decode(url, [(member.name, io.BytesIO(member.content)) for member in members])
        except (ResumableError, ImportError, MemoryError):
            raise
        except Exception as error:  # each kind of member has a decoder with errors of its own
            problem = f"the sample of {members[0].name} does not decode ({error})"
        if len(members) == 1:
            raise MisfitError(members[0].name[len(key) + 1 :], problem)
        for member in members:  # one by one, to name the column
            self._decoded(url, key, [member])
        raise MisfitError(None, problem)


def _key_of(name: str) -> str | None:
    """None for a member that belongs to no sample."""
    match = _KEY_AND_COLUMN.fullmatch(name)
    return match[1] if match and not posixpath.basename(name).startswith((".", "__")) else None


def _entry(file: File, first: int, last: int) -> Entry | None:
    """Only the member before it tells whether a member is the first of its sample."""
    first -= first % tarfile.BLOCKSIZE
    for start, data in looking_back(file, first, _LOOK_BACK, _LONGEST_HEADERS):
        members = [each for each in headers_up_to(data, first - start) if each.isreg() and _key_of(each.name)]
        if starts := [each.offset for before, each in pairwise(members) if _key_of(before.name) != _key_of(each.name)]:
            return Entry({"offset": start + starts[-1]})
        if not start:
            return Entry()
    return None
