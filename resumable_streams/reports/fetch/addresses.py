"""Origins as users hold them: alone, in lists at any depth, or collated by torch into a dict of columns."""

import operator
import reprlib
from collections.abc import Callable, Mapping

from ...errors import ResumableError
from ...ledger.origins import Address


def mapped(origins: object, function: Callable[[Address], object]) -> object:
    """`origins` in the same shape, with what `function` gives in place of each."""
    if isinstance(origins, (list, tuple)):
        return [mapped(each, function) for each in origins]
    if not isinstance(origins, Mapping) or not {"file", "offset"} <= origins.keys():
        raise _no_origin(origins)
    values = [origins[name] for name in Address._fields if name in origins]
    if isinstance(origins["file"], str):
        return function(_address(values, origins))
    try:
        rows = list(zip(*values, strict=True))
    except (TypeError, ValueError):
        raise _no_origin(origins) from None
    return [function(_address(list(row), origins)) for row in rows]


def _address(values: list[object], given: object) -> Address:
    file, *rest = values
    try:
        numbers = [operator.index(each) for each in rest]  # type: ignore[arg-type]
    except TypeError:
        raise _no_origin(given) from None
    if not isinstance(file, str) or min(numbers) < 0:
        raise _no_origin(given)
    return Address(file, *numbers)


def _no_origin(given: object) -> ResumableError:
    return ResumableError(
        f'{reprlib.repr(given)} is no origin. Pass what origin_column holds: dicts such as {{"file": "a.jsonl", '
        '"offset": 0}, or lists of them.'
    )
