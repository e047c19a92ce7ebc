"""WebDataset: tar members that share a name before the first dot make one row."""

import io
import posixpath
import re
import tarfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from ..errors import ResumableError
from ..storage.file import File
from ..storage.stream import ByteStream, sniff_codec
from .base import Anchor, Piece, Reader, Records, Row

_KEY = re.compile(r"((?:.*/|)[^.]+)\.[^/]*")
Members = list[tuple[str, io.BytesIO]]


@dataclass(frozen=True, kw_only=True, eq=False)
class WebDataset(Reader):
    name: ClassVar[str] = "webdataset"

    decode: Callable[[str, Members], Row]

    def read_file(self, file: File, piece: Piece, anchor: Anchor | None) -> Iterator[Records]:
        stream = ByteStream(file, anchor or {"offset": 0, "codec": sniff_codec(file, file.size)}, file.size)
        key, start = None, 0
        sample: Members = []
        for offset, name, data in members(stream):
            match = _KEY.fullmatch(name)
            if not match or posixpath.basename(name).startswith((".", "__")):
                continue
            if match[1] != key:
                yield self._records(stream, start, sample, stream.anchor(offset))
                key, start, sample = match[1], offset, []
            sample.append((name, io.BytesIO(data)))
        yield self._records(stream, start, sample, None)

    def _records(self, stream: ByteStream, offset: int, sample: Members, after: Anchor | None) -> Records:
        try:
            rows = [self.decode(stream.file.shard.url, sample)] if sample else []
        except (ResumableError, ImportError):
            raise
        except Exception as error:  # each kind of member has a decoder with errors of its own
            self.refuse_row(stream.file, offset, f"the sample of {sample[0][0]} does not decode ({error})")
            return Records([], after, stream.consumed, bad=1)
        return Records(rows, after, stream.consumed, [offset].copy)


class _Forward:
    """The stream as a file that tarfile may read and seek forward in."""

    def __init__(self, stream: ByteStream) -> None:
        self.stream = stream

    def tell(self) -> int:
        return self.stream.offset

    def seek(self, offset: int) -> None:
        self.read(offset - self.stream.offset)

    def read(self, size: int) -> bytes:
        start = self.stream.offset
        self.stream.file.check_record(start, size)
        data = self.stream.read(size)
        if len(data) < size:  # tarfile would take this for the end of the archive
            raise self.stream.file.damaged(start, "the tar file is cut off")
        return data


def members(stream: ByteStream) -> Iterator[tuple[int, str, bytes]]:
    """The regular members, as (offset of the first header, name, content)."""
    source: Any = _Forward(stream)

    class Strict(tarfile.TarInfo):
        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            offset = stream.offset
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                if type(error).__name__ == "EOFHeaderError":
                    raise
                raise stream.file.damaged(offset, f"a tar header is corrupt ({error})") from None

    archive: Any = tarfile.TarFile(fileobj=source, tarinfo=Strict)
    while member := archive.next():
        archive.members.clear()
        if member.isreg():
            yield member.offset, member.name, source.read(member.size)
    while data := stream.more():  # a compressed file's checksum comes last
        if data.strip(b"\0"):
            raise stream.file.damaged(stream.offset - len(data), "data follows the end of the tar archive")
