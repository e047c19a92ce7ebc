"""Choosing a seeking reader for a builder of `datasets`, with the builder's options."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from ..formats.arrow.reader import Arrow
from ..formats.base import Reader, Row
from ..formats.csv.parsing import kind_of
from ..formats.csv.reader import Csv
from ..formats.json.reader import JsonLines
from ..formats.parquet.reader import Parquet
from ..formats.tar.reader import Members, WebDataset
from ..formats.text import Text
from ..randomness import key_of
from ..storage.settings import Shard
from . import private

Common = dict[str, Any]  # the arguments that every reader takes
Fallback = Callable[[str], Reader]

_CSV_DIALECT = (
    *("sep", "usecols", "true_values", "false_values", "skipinitialspace", "na_values", "keep_default_na"),
    *("na_filter", "decimal", "quotechar", "quoting", "escapechar", "doublequote", "float_precision"),
)
# With any other value, a record's meaning depends on more than itself, or records are not cut as we cut them.
_CSV_FIXED: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("index_col", "prefix", "converters", "nrows", "thousands", "lineterminator"), (None,)),
    **dict.fromkeys(("comment", "dialect", "date_format"), (None,)),
    "engine": (None, "c"),
    "quoting": (0, 1, 3),
    "skipfooter": (0,),
    "skip_blank_lines": (True,),
    "on_bad_lines": ("error",),
}


def schema_of(features: Any) -> pa.Schema | None:
    return features.arrow_schema if features else None


def _json(builder: Any, common: Common, fallback: Fallback) -> Reader:
    config, features = builder.config, builder.info.features
    if config.field is not None:
        return fallback("JSON with field=")
    if features and features == getattr(
        sys.modules[builder._generate_tables.__module__], "AGENT_TRACES_FEATURES", None
    ):
        return fallback("agent traces")
    return JsonLines(
        **common,
        schema=schema_of(features),
        encoding=config.encoding,
        errors=config.encoding_errors,
        cast=private.table_cast,
        documents=fallback("a JSON document rather than JSON Lines"),
        special=special_columns(features),
    )


def _text(builder: Any, common: Common, fallback: Fallback) -> Reader:
    config = builder.config
    if config.sample_by != "line":
        return fallback(f"text with sample_by={config.sample_by!r}")
    column, schema = next(iter(config.features or ["text"])), schema_of(config.features)
    return Text(
        **common,
        schema=pa.schema({column: pa.string()}) if schema is None else pa.schema([schema.field(0)], schema.metadata),
        cast=private.table_cast,
        encoding=config.encoding,
        errors=config.encoding_errors,
        column=column,
        keep_linebreaks=config.keep_linebreaks,
    )


def _csv(builder: Any, common: Common, fallback: Fallback) -> Reader:
    config = builder.config
    header = config.header
    if header == "infer":
        header = None if config.names else 0
    unusual = [name for name, usual in _CSV_FIXED.items() if getattr(config, name) not in usual]
    unusual += [
        name for name, value in (("header", header), ("skiprows", config.skiprows)) if not isinstance(value or 0, int)
    ]
    unusual += ["sep"] * (len((config.sep or "").encode()) != 1)
    if unusual:
        return fallback(f"CSV with {unusual[0]}={getattr(config, unusual[0])!r}")
    schema = schema_of(config.features)
    kinds = {
        name: "str" if private.require_storage_cast(feature) else kind_of(schema.field(name).type)  # type: ignore[union-attr]
        for name, feature in (config.features or {}).items()
    }
    return Csv(
        **common,
        schema=schema,
        encoding=config.encoding,
        errors=config.encoding_errors,
        cast=private.table_cast,
        dialect={name: getattr(config, name) for name in (*_CSV_DIALECT, "encoding_errors")},
        names=config.names and list(config.names),
        header=header,
        skiprows=config.skiprows or 0,
        kinds=kinds,
    )


def _parquet(builder: Any, common: Common, fallback: Fallback) -> Reader:
    config = builder.config
    if getattr(getattr(config, "fragment_scan_options", None), "decryption_properties", None):
        return fallback("encrypted Parquet")
    return Parquet(
        **{**common, "skip_bad": common["skip_bad"] or getattr(config, "on_bad_files", "error") != "error"},
        schema=schema_of(builder.info.features),
        cast=private.table_cast,
        special=special_columns(builder.info.features),
        columns=config.columns and list(config.columns),
        filter=pq.filters_to_expression(config.filters) if isinstance(config.filters, list) else config.filters,
    )


def _arrow(builder: Any, common: Common, fallback: Fallback) -> Reader:
    features = builder.info.features
    return Arrow(**common, schema=schema_of(features), cast=private.table_cast, special=special_columns(features))


def _webdataset(builder: Any, common: Common, fallback: Fallback) -> Reader:
    features = builder.info.features
    # This builder's config has no features. The only trace of features= is its hash in the config's id.
    declared = builder.config_id == builder.config.create_config_id(builder.config_kwargs, features)
    return WebDataset(
        **{**common, "declared": declared},
        schema=schema_of(features),
        special=special_columns(features),
        decode=partial(_decode_sample, builder),
    )


def special_columns(features: Any) -> frozenset[str]:
    """Those whose values only `datasets` can cast, such as images and class labels."""
    return frozenset(name for name, feature in (features or {}).items() if private.require_storage_cast(feature))


def _decode_sample(builder: Any, url: str, members: Members) -> Row:
    return next(builder._generate_examples(tar_paths=[url], tar_iterators=[members]))[1]


def _with_row_groups(reader: Reader, shards: list[Shard]) -> tuple[Reader, list[Shard]]:
    """Undo `reshard()`, which lists a file once for each row group. Lanes cut files without its help."""
    if not isinstance(reader, Parquet):
        return reader, shards
    merged: list[Shard] = []
    for shard in shards:
        groups = groups_in(shard.recipe)
        if groups and merged and merged[-1].url == shard.url and () < merged[-1].recipe[-1:] < groups:
            groups = merged.pop().recipe + groups
        merged.append(shard._replace(recipe=groups))
    if any(shard.recipe for shard in merged):
        names = sorted(f"{shard.name}{shard.recipe}" for shard in merged)
        reader = replace(reader, groups_digest=f"{key_of(*names):016x}")
    return reader, merged


def groups_in(recipe: Mapping[str, Any]) -> tuple[int, ...]:
    return tuple(recipe.get("row_groups_list", [None])[0] or ())


class Format(NamedTuple):
    """An entry in `FORMATS`, under the name of the builder's class, is all that a new format needs."""

    reader: Callable[[Any, Common, Fallback], Reader]
    """From the builder. For options that it cannot follow, it returns `fallback(why)`, which replays the builder."""
    options: str
    """Those of the builder that the reader follows, or that change no row."""
    with_shards: Callable[[Reader, list[Shard]], tuple[Reader, list[Shard]]] | None = None
    """For a builder whose shards are not simply files."""


FORMATS = {
    "Json": Format(
        _json,
        "encoding encoding_errors field use_threads block_size chunksize newlines_in_values on_mixed_types "
        "parse_agent_traces",
    ),
    "Text": Format(_text, "encoding encoding_errors chunksize keep_linebreaks sample_by"),
    "Csv": Format(
        _csv,
        " ".join([*_CSV_DIALECT, *_CSV_FIXED])
        + " delimiter header names column_names skiprows encoding encoding_errors chunksize memory_map verbose "
        "warn_bad_lines",
    ),
    "Parquet": Format(_parquet, "batch_size columns filters fragment_scan_options on_bad_files", _with_row_groups),
    "Arrow": Format(_arrow, ""),
    "WebDataset": Format(_webdataset, ""),
}
_OF_EVERY_BUILDER = ("name", "version", "data_dir", "data_files", "description", "features")


def reader_for(
    name: str, builder: Any, shards: list[Shard], common: Common, fallback: Fallback
) -> tuple[Reader, list[Shard]]:
    entry = FORMATS[name]
    if setting := private.new_setting(builder.config, {*_OF_EVERY_BUILDER, *entry.options.split()}):
        return fallback(f"the unknown option {setting}"), shards
    reader = entry.reader(builder, common, fallback)
    return entry.with_shards(reader, shards) if entry.with_shards else (reader, shards)
