"""JSON files that are one document, such as an array. They are parsed whole, so their size is checked first."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass

from ...errors import BadDataError, LimitError, bad_data
from ...storage.file import File, ReadAhead
from ...storage.stream import ByteStream, sniff_codec
from ..base import Anchor, Extent, Reader, Records


@dataclass(frozen=True, kw_only=True, eq=False)
class BoundedDocuments(Reader):
    parser: Reader

    def read(self, extent: Extent, anchor: Anchor | None, read_ahead: ReadAhead) -> Iterator[Records]:
        limit = self.store.limits.document_bytes
        with closing(File(extent.shard, self.store, read_ahead)) as file:
            if _is_longer(file, limit):
                problem = (
                    f"the file is one JSON document of more than {limit:,} bytes, which must be parsed whole. Convert "
                    "it to JSON Lines, or pass limits=Limits(document_bytes=...) if several times its size fits in "
                    "memory."
                )
                raise bad_data(file.label, 0, problem, LimitError)
        yield from self.parser.read(extent, anchor, read_ahead)


def _is_longer(file: File, limit: int) -> bool:
    """A compressed file need not state its size, so it is decompressed and discarded."""
    if not (codec := sniff_codec(file)):
        return file.size > limit
    stream = ByteStream(file, {"offset": 0, "codec": codec}, file.size)
    try:
        while stream.offset <= limit and stream.more():
            stream.anchor(stream.offset)  # lets go of the restarts before it
    except LimitError:
        raise
    except BadDataError:  # the parser will reach the damage and report it
        return False
    return stream.offset > limit
