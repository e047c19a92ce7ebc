"""Errors for the values that `datasets` cannot cast or decode."""

from collections.abc import Awaitable, Callable

from ..formats.base import Row
from ..formats.values import MisfitError, is_about_the_value
from ..stages.map import name_of

Decode = Callable[[Row], Awaitable[Row]]


def misfit_of(column: str | None, error: Exception) -> MisfitError:
    misfit = MisfitError(column, f"the value cannot be cast or decoded ({type(error).__name__}: {str(error)[:200]})")
    misfit.__cause__ = error
    return misfit


def keeping_misfits(decode: Decode) -> Decode:
    """The function of the map that `decode(num_threads=)` adds, but a value that fails becomes its MisfitError.

    A map cannot leave out a row, so the stage after it raises that error, with `raise_misfits`.
    """

    async def decode_row(row: Row) -> Row:
        try:
            return await decode(row)
        except Exception as error:
            if not is_about_the_value(error):
                raise
            if len(row) == 1:
                return {name: misfit_of(name, error) for name in row}
        return {name: (await decode_row({name: value}))[name] for name, value in row.items()}

    decode_row.__name__ = name_of(decode)  # which a state records
    return decode_row


def raise_misfits(rows: list[Row]) -> list[Row]:
    for value in (value for row in rows for value in row.values()):
        if isinstance(value, MisfitError):
            raise value
    return rows
