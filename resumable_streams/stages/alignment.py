"""Noticing that a batched map has reordered or regrouped its rows, although it gave as many as it got.

The ledger takes output 3 of a batch to be made from input 3. If that is wrong, a change in the middle of the batch
loses rows. A function that shows no input value in its output cannot be checked.
"""

from ..core.block import Row

Column = list[object]


def has_moved_values(inputs: list[Row], outputs: list[Row]) -> bool:
    """Whether a column of ids or strings has come out with the same values in other rows."""
    if not (isinstance(inputs[0], dict) and isinstance(outputs[0], dict)):
        return False
    before = {name: _values(inputs, name) for name, value in inputs[0].items() if type(value) in (int, str)}
    for name, value in outputs[0].items():
        candidates = {old: values for old, values in before.items() if type(values[0]) is type(value)}
        after = _values(outputs, name) if candidates else []
        if after not in candidates.values():
            for old, values in candidates.items():
                # A new column of numbers, such as lengths, can lie among the ids by chance.
                if _is_drawn_from(after, values, exactly=old != name and type(value) is int):
                    return True
    return False


def _values(rows: list[Row], name: str) -> Column:
    return [row.get(name) for row in rows]


def _is_drawn_from(after: Column, before: Column, *, exactly: bool) -> bool:
    if after[0] not in before or not all(type(value) in (int, str) for value in (*after, *before)):
        return False
    known, found = set(before), set(after)
    tells_rows_apart = 2 * len(known) > len(before)
    return tells_rows_apart and (found == known if exactly else found <= known)
