"""Cutting CSV into records by the quoting rules of pandas, without parsing the fields."""

import re
import sys
from collections.abc import Iterator

from ...storage.stream import ByteStream

# Giving back a character never leads to a match here, and trying it makes an unfinished long record slow to refuse.
_ANY_NUMBER = "*+" if sys.version_info >= (3, 11) else "*"


def record_pattern(sep: str, quote: str | None, escape: str | None, doubled: bool, spaces: bool) -> re.Pattern[bytes]:
    """Matches one record with its line end. A quote counts only at the start of a field."""
    s, q, e = (re.escape(character or "") for character in (sep, quote, escape))

    def run(without: str, *pairs: str) -> str:
        escapes = "|".join([*pairs, rf"{e}[\s\S]"] if escape else pairs)
        plain = f"[^{without}{e}]{_ANY_NUMBER}"
        return f"{plain}(?:(?:{escapes}){plain})*" if escapes else plain

    field = run(rf"{s}\r\n")
    if quote:
        opening = (" *" if spaces and sep != " " else "") + q
        quoted = f"{run(q, q + q)}{q}(?!{q})" if doubled else run(q) + q
        field = f"(?:{opening}{quoted}|(?!{opening})){field}"
    return re.compile(rf"{field}(?:{s}{field})*(?:\r\n|\n|\r(?=[^\n]))".encode())


def record_blocks(stream: ByteStream, pattern: re.Pattern[bytes]) -> Iterator[tuple[list[int], list[bytes], int, bool]]:
    """Whole records, as (their offsets, their bytes, the offset after them, whether they are the last)."""
    start, data = stream.offset, b""
    while True:
        # A long record is scanned again only when it has doubled, which keeps the work linear.
        more = stream.read(len(data)) if len(data) > 1 << 16 else stream.more()
        last = not more or stream.ended()
        data += more
        if last and data and not data.endswith(b"\n"):
            data += b"\n"
        at, offsets, records = 0, [], []
        while match := pattern.match(data, at):
            stream.file.check_record(start + at, match.end() - at)
            offsets.append(start + at)
            records.append(match[0])
            at = match.end()
        start, data = start + at, data[at:]
        if records:
            yield offsets, records, start, last and not data
        stream.file.check_record(start, len(data))
        if last:
            if data:
                raise stream.file.damaged(start, "a quote in this record is never closed")
            return
