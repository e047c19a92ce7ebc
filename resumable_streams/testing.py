"""For tests of pipelines: check that a stream resumes exactly."""

import json
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any

from .core.equality import same
from .stream import ResumableStream


def assert_resumes(
    make_stream: Callable[[], ResumableStream], *, stops: Iterable[int] | None = None, limit: int | None = None
) -> list[Any]:
    """Stop at every position, resume a new stream through JSON, and compare with an unbroken run.

    Args:
        stops: Only these positions, for large data.
        limit: Only this many rows, for a stream without an end.

    Returns:
        The rows of the unbroken run.
    """
    stream = make_stream()
    wanted = None if stops is None else set(stops)
    rows: list[Any] = []
    states = {0: json.dumps(stream.state_dict())}
    for row in islice(stream, limit):
        rows.append(row)
        if wanted is None or len(rows) in wanted:
            states[len(rows)] = json.dumps(stream.state_dict())
    for stop, state in states.items():
        resumed = make_stream()
        resumed.load_state_dict(json.loads(state))
        rest = list(islice(resumed, None if limit is None else limit - stop))
        for number, (got, expected) in enumerate(zip(rest, rows[stop:]), stop):
            if not same(got, expected):
                raise AssertionError(f"Resumed after {stop} rows, row {number} is {got!r:.300}, not {expected!r:.300}.")
        if stop + len(rest) != len(rows):
            raise AssertionError(f"Resumed after {stop} rows, the stream has {stop + len(rest)} rows, not {len(rows)}.")
    return rows
