"""Guessing the types of JSON records from the first ones, as `datasets` does."""

import io
import json
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.json

from ..columns import Columns

HEAD_BYTES = 10 << 20  # what `datasets` infers types from
_LONGEST_TEXT = 1000


def sample_of(record: str | bytes, wanted: Columns) -> bytes:
    """The wanted part of a record, with a plain float for each number that Arrow's parser refuses."""
    values = json.loads(record, parse_constant=lambda _: 0.5, parse_int=_int_or_float)
    kept = {name: _shortened(value) for name, value in values.items() if name in wanted}
    return json.dumps(kept, ensure_ascii=False).encode(errors="replace")


def schema_of_samples(samples: Sequence[bytes]) -> pa.Schema:
    """Raises ArrowInvalid if no one schema fits them."""
    options = pyarrow.json.ReadOptions(block_size=max(HEAD_BYTES, sum(map(len, samples)) + len(samples)))
    return pyarrow.json.read_json(io.BytesIO(b"\n".join(samples)), read_options=options).schema


def _int_or_float(digits: str) -> float:
    return 0 if abs(int(digits)) < 2**63 else 0.5


def _shortened(value: object) -> object:
    """Arrow's parser refuses records of some megabytes, and the start of a text has the same type as all of it."""
    return value[:_LONGEST_TEXT] if isinstance(value, str) else value
