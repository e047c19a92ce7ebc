"""The members of a tar archive, and the checks of its end that `tarfile` does not make."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import suppress
from typing import IO, NamedTuple, cast

from ...storage.stream import ByteStream

_BLOCK = tarfile.BLOCKSIZE
_END_BLOCKS = 2 * _BLOCK
# Writers pad an archive with zeros to a whole record: 10,240 bytes unless they were told otherwise.
_RECORD_SIZES = [blocks * _BLOCK for blocks in (32, 40, 64, 100, 126, 128, 200, 256, 512, 1024, 2048, 4096)]


class Member(NamedTuple):
    offset: int
    """Of its first header."""
    name: str
    content: bytes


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
        if size < 0:
            raise self.stream.file.damaged(start, "a tar header is corrupt (a size is negative)")
        self.stream.file.check_record(start, size)
        data = self.stream.read(size)
        if len(data) < size:  # tarfile would take this for the end of the archive
            raise self.stream.file.damaged(start, "the tar file is cut off")
        return data


class Archive:
    """Iterates over the regular members from where `stream` stands."""

    def __init__(self, stream: ByteStream) -> None:
        self._stream = stream
        self.has_end_blocks = True
        """Known once the members are used up."""

    def __iter__(self) -> Iterator[Member]:
        source = _Forward(self._stream)
        while self._stream.peek(_BLOCK).strip(b"\0"):
            member, following = self._next_header(source)
            if member.isreg():
                yield Member(member.offset, member.name, self._content(member, source))
            source.seek(following)
        self._check_end()

    def _content(self, member: tarfile.TarInfo, source: _Forward) -> bytes:
        """Of a sparse file the archive has only the parts between the holes."""
        parts = cast(list[tuple[int, int]] | None, member.sparse)
        if parts is None:
            return source.read(member.size)
        self._stream.file.check_record(member.offset, member.size)
        content = bytearray(member.size)
        for start, size in parts:
            content[start : start + size] = source.read(size)
        return bytes(content)

    def _next_header(self, source: _Forward) -> tuple[tarfile.TarInfo, int]:
        """The next member, and the offset of the one after it."""
        offset = self._stream.offset
        try:
            archive = tarfile.TarFile(fileobj=cast(IO[bytes], source))
        except (tarfile.TarError, ValueError) as error:
            raise self._stream.file.damaged(offset, f"a tar header is corrupt ({error})") from None
        if (member := archive.next()) is None:  # tarfile takes a corrupt header for the end
            raise self._stream.file.damaged(offset, "a tar header is corrupt")
        return member, archive.offset

    def _check_end(self) -> None:
        stream, start = self._stream, self._stream.offset
        while data := stream.more():  # a compressed file's checksum comes last
            if data.strip(b"\0"):
                raise stream.file.damaged(start, "data follows the end of the tar archive, which may be zeroed here")
        zeros = stream.offset - start
        self.has_end_blocks = zeros > 0
        record = max([tarfile.RECORDSIZE, *(size for size in _RECORD_SIZES if stream.offset % size == 0)])
        if zeros >= _END_BLOCKS + record:
            problem = f"the tar file ends in {zeros:,} zeros, more than a writer pads it with; its tail may be zeroed"
            raise stream.file.damaged(start, problem)


def headers_up_to(data: bytes, offset: int) -> list[tarfile.TarInfo]:
    """The members of a stretch of an archive that lead, header by header, to the byte `offset` of that stretch.

    The first is left out: its long name may be in a header before the stretch. `data` begins at a block.
    """
    source, at = io.BytesIO(data), 0
    while at < offset:
        members: list[tarfile.TarInfo] = []
        source.seek(at)
        with suppress(tarfile.TarError, ValueError):  # this is no header, or the next one is past the stretch
            archive = tarfile.TarFile(fileobj=source)
            while member := archive.next():
                members.append(member)
                if archive.offset > offset:
                    return members[1:]
        at = members[-1].offset_data if members else at + _BLOCK  # a member's content can look like headers
    return []
