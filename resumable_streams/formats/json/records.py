"""Finding JSON records in lines. Most lines hold one, but a line may hold several, and a record may span lines."""

import json
import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ..lines import CONTEXT, Offsets

_SPACE = b" \t\r\n\xef\xbb\xbf"  # `cat` leaves each file's byte order mark in the middle of its output
_OPENS_A_VALUE = re.compile(rb"[ \t]*[^,:\]}\s]")
_GAP = re.compile(r"[ \t\r\n\ufeff]*")
_AFTER_A_RECORD = re.compile(r"[ \t\ufeff]*([{\r\n]|\Z)")
_DAMAGE_END = re.compile(r'\}[ \t]*(?=\{ *")|\r\n|\r|\n|\Z')  # the next object on its line, or the line's end
_WHOLE_LINE_OBJECT = re.compile(r"\{[^\r\n]*:[^\r\n]*\}[ \t]*(\r|\n|\Z)")
TOO_DEEP = "the record nests too deep"
_decoder = json.JSONDecoder()


def starts_record(data: bytes, at: int) -> bool:
    """Whether the line that starts at `at` is sure to start a record, and not to continue one.

    A string holds no line break. So inside a record, a break always comes after one of `{[,:` or before one of
    `}],:`, and a lane that enters the file anywhere can tell from the bytes near it.
    """
    before = data[max(0, at - CONTEXT) : at].rstrip(_SPACE)
    return bool(before) and before[-1] not in b"{[,:" and bool(_OPENS_A_VALUE.match(data, at))


def starts_of_object_lines(data: bytes) -> Offsets | None:
    """Where the lines start, if each runs from `{` to `}`, so that none holds a part of another's record."""
    view = np.frombuffer(data if data.endswith(b"\n") else data + b"\n", np.uint8)
    breaks = (view == ord("\n")).nonzero()[0]
    starts, ends = np.zeros_like(breaks), breaks - (2 if data.endswith(b"\r\n") else 1)
    starts[1:] = breaks[:-1] + 1
    # Comparing bytes costs less than comparing arrays this short.
    is_sound = view[starts].tobytes() + view[ends].tobytes() == b"{" * len(starts) + b"}" * len(starts)
    return starts if is_sound else None


class Found(NamedTuple):
    """A record, or a stretch of at most one line that is no part of one."""

    offset: int
    data: bytes
    problem: str | None = None


def find_records(data: bytes) -> Iterator[Found]:
    """The records in whole lines that begin at a record."""
    text = data.decode("latin-1").replace("\xef\xbb\xbf", "\ufeff" * 3)  # one character a byte keeps the offsets
    at, after_damage = 0, False
    while (start := _end_of(_GAP, text, at)) < len(text):
        line = max(at, text.rfind("\n", at, start) + 1, text.rfind("\r", at, start) + 1)
        # After a damaged line, an object may be the inside of that record, and must not pass for a row.
        starts_line = text[line - 1] in "\r\n"
        inside = (
            after_damage and starts_line and not (_WHOLE_LINE_OBJECT.match(text, line) or starts_record(data, line))
        )
        at, problem = (start, "the line is part of a damaged record") if inside else _record_end(text, start)
        if after_damage := problem is not None:
            at = next(_DAMAGE_END.finditer(text, start)).end()
        yield Found(start, data[start:at], problem)


def _record_end(text: str, start: int) -> tuple[int, str | None]:
    try:
        record, end = _decoder.scan_once(text, start)  # type: ignore[attr-defined]
    except StopIteration:
        return start, "the line is not one JSON value (a value is missing or misspelt)"
    except json.JSONDecodeError as error:
        return start, f"the line is not one JSON value ({error.msg.removesuffix(' at')})"
    except ValueError:
        return start, "the line holds an integer of thousands of digits"
    except RecursionError:
        return start, TOO_DEEP
    if not _AFTER_A_RECORD.match(text, end):
        return start, "the line is not one JSON value (other text follows it)"
    return end, None if isinstance(record, dict) else "the line is not a JSON object"


def _end_of(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at
