"""Checking the numbers that users pass, where they pass them."""

from numbers import Real


def whole_number(name: str, value: object, *, least: int | None = None) -> int:
    """`value` as an int, which a state can hold. NumPy's integers and floats such as 1e6 are whole numbers too."""
    if isinstance(value, bool) or not isinstance(value, Real) or not float(value).is_integer():
        raise ValueError(f"{name} must be a whole number, and is {value!r:.60}.")
    number = int(value)  # type: ignore[call-overload]
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, and is {number}.")
    return int(number)


def optional_number(name: str, value: object, *, least: int | None = None) -> int | None:
    return None if value is None else whole_number(name, value, least=least)
