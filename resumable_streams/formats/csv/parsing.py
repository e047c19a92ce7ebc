"""Parsing CSV records with pandas, under column types that are fixed beforehand."""

import io
from collections.abc import Iterable, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa

from ..base import Row

Dialect = Mapping[str, Any]
"""The user's arguments for `pandas.read_csv` that apply to every record, such as `sep` and `quotechar`."""

# A column's kind is one of these. Each cell of an "any" column takes the kind that it looks like, and an
# "unwanted" column is in no row.
_DTYPES = {"int": "Int64", "float": "float64", "bool": "boolean", "str": object, "any": object, "unwanted": object}
_SAMPLES = {"int": "0", "float": "0", "bool": "True", "str": "x", "any": "x", "unwanted": "x"}


def kind_of(kind: pa.DataType) -> str:
    tests = {"int": pa.types.is_integer, "float": pa.types.is_floating, "bool": pa.types.is_boolean}
    return next((name for name, test in tests.items() if test(kind)), "str")


def read_csv(data: bytes, options: Dialect, **more: object) -> pd.DataFrame:
    return pd.read_csv(io.BytesIO(data), low_memory=False, **options, **more)


def fields_of(record: bytes, options: Dialect) -> list[str]:
    options = {**options, "na_filter": False, "encoding_errors": "replace", "usecols": None}
    try:
        return list(read_csv(record, options, header=None, dtype=object).iloc[0])
    except (ValueError, IndexError):
        return []


def infer_kinds(frames: Iterable[pd.DataFrame]) -> dict[str, str]:
    """Each column's kind in the first frame where it has a value."""
    kinds: dict[str, str] = {}
    for frame in frames:
        for name in frame:
            if kinds.setdefault(str(name), "any") == "any" and frame[name].notna().any():
                found = pd.api.types.infer_dtype(frame[name], skipna=True)
                kinds[str(name)] = {"integer": "int", "floating": "float", "boolean": "bool"}.get(found, "str")
        if "any" not in kinds.values():
            break
    return kinds


def parse(records: list[bytes], kinds: Mapping[str, str], options: Dialect) -> list[Row]:
    """Raises ValueError, TypeError or OverflowError when a record does not fit `kinds`."""
    # If the first record has too many fields, pandas takes the extra ones for an index. A made-up record with the right
    # number goes first, and its row is dropped.
    sample = options["sep"].join(_SAMPLES[kind] for kind in kinds.values()).encode() + b"\n"
    dtype = {name: _DTYPES[kind] for name, kind in kinds.items()}
    data = b"".join([sample, *records])
    try:
        frame = read_csv(data, options, header=None, names=list(kinds), dtype=dtype)
    except UnicodeError:
        if "unwanted" not in kinds.values():
            raise
        # The wanted columns are sound if they read the same under two ways of mending bad bytes.
        one, other = (parse(records, kinds, {**options, "encoding_errors": way}) for way in ("replace", "ignore"))
        if one != other:
            raise
        return one
    rows: list[Row] = [{} for _ in range(len(frame) - 1)]
    for name in frame:
        if kinds[name] != "unwanted":
            values = frame[name].astype(object).where(frame[name].notna(), None).tolist()[1:]
            for row, value in zip(rows, map(_by_its_look, values) if kinds[name] == "any" else values):
                row[name] = value
    return rows


def parse_loosely(record: bytes, kinds: Mapping[str, str], options: Dialect) -> list[Row]:
    """One record, in which a cell that is not of its column's kind takes the kind that it looks like."""
    fitting = {name: kind if kind == "unwanted" else "any" for name, kind in kinds.items()}
    for name, kind in kinds.items():
        try:
            parse([record], {**fitting, name: kind}, options)
        except (ValueError, TypeError, OverflowError):
            continue
        fitting[name] = kind
    return parse([record], fitting, options)


def _by_its_look(cell: str | None) -> object:
    if cell is None or "_" in cell:
        return cell
    for kind in (int, float):
        try:
            return kind(cell)
        except ValueError:
            pass
    return {"true": True, "false": False}.get(cell.lower(), cell)
