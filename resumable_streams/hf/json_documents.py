"""The records of a JSON array, with the values that the file has.

The JSON builder of `datasets` writes each record as text again before it parses it. That rounds floats to ten decimal
places, and leaves quotes on the strings of a column that also has numbers.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from typing import Any

import pyarrow as pa

from ..errors import WrongOptionError, bad_data
from ..formats.base import Reader, Row
from ..formats.json.inference import HEAD_BYTES, sample_of, schema_of_samples
from ..formats.json.rows import RowDecoder
from ..formats.values import MisfitError
from ..storage.settings import redact
from . import private
from .readers import special_columns

Parts = Iterator[tuple[object, pa.Table | list[Row]]]
_ROWS = 256


def json_parts(reader: Reader, builder: Any, generate: Callable[..., Parts], **recipe: Any) -> Parts:
    """Like the builder's `generate`, which still reads JSON Lines and documents that are no list of records."""
    key = "files_iterables" if "files_iterables" in recipe else "files"
    for file in recipe[key][0]:
        records = _records_in(builder, file)
        if records is None:
            yield from generate(**{**recipe, key: [[file]]})
            continue
        decoder = _decoder(reader, builder, records)
        for start in range(0, len(records), _ROWS):
            yield from ((None, part) for part in _parts(decoder, records[start : start + _ROWS]))


def _records_in(builder: Any, file: str) -> list[object] | None:
    config = builder.config
    open_remote = type(builder)._generate_tables.__globals__.get("open", open)  # it has the load's credentials
    with open_remote(file, encoding=config.encoding, errors=config.encoding_errors) as opened:
        head = opened.read(256).lstrip("\ufeff")
        if config.field is None and not head.lstrip().startswith("["):
            return None
        document = json.loads(head + opened.read(), strict=False)
    if config.field is not None:
        keys = list(document) if isinstance(document, dict) else []
        if config.field not in keys:
            problem = f"the file has no key {config.field!r}, and only {keys!r:.200}. Check field= in load_dataset."
            raise bad_data(redact(file), 0, problem, WrongOptionError)
        document = document[config.field]
    if not isinstance(document, list):
        return None
    if not document or any(isinstance(each, dict) for each in document):
        return document
    if any(isinstance(each, list) for each in document):
        return None
    return [{next(iter(config.features or ["text"])): value} for value in document]


def _decoder(reader: Reader, builder: Any, records: list[object]) -> RowDecoder:
    """Without features, the types are a guess from the head of this file, as for JSON Lines."""
    if reader.schema is None:
        with suppress(pa.ArrowInvalid):  # no one schema fits, so all values stay as they are
            reader = replace(reader, schema=schema_of_samples(list(_head(reader, records))))
    return RowDecoder(reader, special_columns(builder.info.features), private.table_cast)


def _head(reader: Reader, records: list[object]) -> Iterator[bytes]:
    size = 0
    for record in (each for each in records if isinstance(each, dict)):
        with suppress(ValueError, RecursionError):
            yield (sample := sample_of(json.dumps(record), reader.wanted))
            size += len(sample)
        if size >= HEAD_BYTES:
            return


def _parts(decoder: RowDecoder, records: list[object]) -> Iterator[list[Row]]:
    """A record that is bad is a part of its own, with a MisfitError in place of its row."""
    if rows := decoder.decode("\n".join(map(json.dumps, records)).encode()):
        yield rows
        return
    for record in records:
        try:
            if not isinstance(record, dict):
                raise MisfitError(None, "the record is not a JSON object")
            yield [decoder.from_record(decoder.wanted_part(record))]
        except MisfitError as misfit:
            yield [misfit]
