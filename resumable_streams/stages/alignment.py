"""Finding out whether a batched map makes each output of the input at its place, when it gives as many as it got.

The ledger would take output 3 of a batch to be made from input 3. If that is wrong, a change in the middle of the batch
loses rows. So it must be shown, and otherwise a batch counts as a whole.
"""

import copy
import pickle
from collections.abc import Callable
from contextlib import suppress

from ..core.block import Row
from ..core.digest import exact_part

Column = list[object]
ROWS_TO_TRY = 64
"""In each lane. One small batch may be in order by chance."""
_LARGEST_TRIAL = 10_000  # rows


class Trial:
    """Gives the function a batch once more, in another order. The outputs must follow their inputs."""

    def __init__(self, inputs: list[Row]) -> None:
        """This comes before the real call, which may change the rows."""
        self._columns = _telling_columns(inputs)
        self._copy = b""
        if len(inputs) <= _LARGEST_TRIAL:
            with suppress(Exception):  # such as a decoder of video
                self._copy = pickle.dumps(inputs, pickle.HIGHEST_PROTOCOL)

    def traces(self, outputs: list[Row], call: Callable[[list[Row]], list[Row]] | None) -> bool:
        """`call` is None for a function that must not get the rows in another order."""
        # No other rearrangement of the places commutes with these.
        orders = [[*range(1, len(outputs) - 1), 0, len(outputs) - 1]] if len(outputs) > 2 else [[1, 0], [1, 1]]
        before, follows = list(map(exact_part, outputs)), []
        for order in orders:
            again = self._outputs_for(order, call) if call else None
            follows.append(again is not None and list(map(exact_part, again)) == [before[i] for i in order] != before)
            if again is not None and not follows[-1] and _has_moved_a_column(outputs, again, order):
                return False
        if all(follows):
            return True
        # A function that draws random numbers, or makes only floats, may still keep each row's id or text in place.
        return any(_values(outputs, name) in self._columns for name in _ids_and_texts(outputs[0]))

    def _outputs_for(self, order: list[int], call: Callable[[list[Row]], list[Row]]) -> list[Row] | None:
        with suppress(Exception):  # the real call has succeeded, and this one must not end the run
            rows = pickle.loads(self._copy)
            return call([rows[index] if len(order) > 2 else copy.deepcopy(rows[index]) for index in order])
        return None


def _ids_and_texts(row: Row) -> list[str]:
    return [name for name, value in row.items() if type(value) in (int, str)] if isinstance(row, dict) else []


def _telling_columns(rows: list[Row]) -> list[Column]:
    """Those of ids or strings that tell most of the rows apart."""
    columns = (_values(rows, name) for name in _ids_and_texts(rows[0]))
    return [values for values in columns if 2 * len(set(map(str, values))) > len(values)]


def _has_moved_a_column(outputs: list[Row], again: list[Row], order: list[int]) -> bool:
    """Whether some column has the expected values, but not at the places of their inputs."""
    if len(again) != len(outputs) or not all(isinstance(row, dict) for row in (*outputs, *again)):
        return True
    for name in outputs[0]:
        before, after = ([str(exact_part(value)) for value in _values(rows, name)] for rows in (outputs, again))
        expected = [before[index] for index in order]
        if after != expected and set(after) <= set(before) and (len(order) == 2 or sorted(after) == sorted(before)):
            return True
    return False


def has_moved_values(inputs: list[Row], outputs: list[Row]) -> bool:
    """Whether a column of ids, strings or lists has come out with the same values in other rows."""
    if not (isinstance(inputs[0], dict) and isinstance(outputs[0], dict)):
        return False
    if any(_has_moved_lists(inputs, outputs, name) for name, value in inputs[0].items() if type(value) is list):
        return True
    before = {name: _values(inputs, name) for name in _ids_and_texts(inputs[0])}
    for name, value in outputs[0].items():
        candidates = {old: values for old, values in before.items() if type(values[0]) is type(value)}
        after = _values(outputs, name) if candidates else []
        if after not in candidates.values():
            for old, values in candidates.items():
                # A new column of numbers, such as lengths, can lie among the ids by chance.
                if _is_drawn_from(after, values, exactly=old != name and type(value) is int):
                    return True
    return False


def _has_moved_lists(inputs: list[Row], outputs: list[Row], name: str) -> bool:
    """By identity, since comparing their items would cost as much as a cheap function."""
    before, after = (list(map(id, _values(rows, name))) for rows in (inputs, outputs))
    return after != before and len(set(before)) == len(before) and set(after) == set(before)


def _values(rows: list[Row], name: str) -> Column:
    return [row.get(name) for row in rows]


def _is_drawn_from(after: Column, before: Column, *, exactly: bool) -> bool:
    if after[0] not in before or not all(type(value) in (int, str) for value in (*after, *before)):
        return False
    known, found = set(before), set(after)
    tells_rows_apart = 2 * len(known) > len(before)
    return tells_rows_apart and (found == known if exactly else found <= known)
