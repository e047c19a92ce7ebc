"""The leaves of a `datasets` stream, as sources."""

import os
from collections.abc import Iterator, Set
from dataclasses import dataclass, replace
from typing import Any, Literal

import datasets

from ..errors import ResumableError
from ..formats.base import Reader
from ..formats.columns import Columns
from ..randomness import key_of
from ..sources.files.file_list import NOMINAL_SIZE, FileList
from ..sources.files.node import Files
from ..stages.map import name_of
from ..storage.listing import list_shards
from ..storage.settings import Shard, Store
from . import private
from .known_columns import KnownColumns, features_summary
from .readers import FORMATS, Common, groups_in, reader_for, schema_of
from .replay import Replay, iterate_copy

_COMPRESSIONS = ("gzip://", "zstd://", "bz2://", "xz://", "lz4://")
Shuffling = Literal["seeded", "unseeded"] | None


@dataclass(frozen=True)
class Reading:
    """The user's choices about reading."""

    skip_bad: bool
    store: Store


def generator_of(leaf: Any) -> Any:
    return getattr(leaf, "generate_tables_fn", None) or leaf.generate_examples_fn


def builder_of(leaf: Any) -> Any:
    return getattr(generator_of(leaf), "__self__", None)


def features_of(leaf: Any) -> Any:
    return getattr(getattr(builder_of(leaf), "info", None), "features", None)


def _format_of(leaf: Any) -> str:
    """By the class that defines the generator: a Hub dataset's builder is a subclass with a name of its own."""
    function = generator_of(leaf)
    packaged = getattr(function, "__module__", "").startswith("datasets.packaged_modules.")
    return str(function.__qualname__).partition(".")[0] if packaged else ""


def reads_files(leaf: Any) -> bool:
    return _format_of(leaf) in FORMATS


def source_of(leaf: Any, reading: Reading, shuffle: Shuffling, wanted: Columns) -> Files:
    builder = builder_of(leaf)
    features = features_of(leaf)
    recipes, store = _per_shard(leaf), reading.store

    def common() -> Common:
        declared = bool(getattr(getattr(builder, "config", None), "features", None))
        return {"store": store, "skip_bad": reading.skip_bad, "declared": declared, "wanted": wanted}

    def fallback(why: str) -> Reader:
        tables = hasattr(leaf, "generate_tables_fn")
        schema = schema_of(features) if tables else None
        return Replay(**common(), schema=schema, generate=generator_of(leaf), tables=tables, why=why)

    if not reads_files(leaf):
        shards = [
            Shard(f"shard-{key_of(_outline(recipe)):016x}", NOMINAL_SIZE, recipe=_in_order(recipe))
            for recipe in recipes
        ]
        if shuffle == "unseeded" and len({shard.name for shard in shards}) < len(shards):
            raise ResumableError("These shards cannot be told apart after an unseeded shuffle. Pass seed= to shuffle.")
        name = type(builder).__name__ if builder else name_of(generator_of(leaf))
        return Files.of(FileList("", shards), fallback(f"no seeking reader for {name}"))

    if shuffle:
        listed = {
            url: index for index, url in enumerate(url for urls in builder.config.data_files.values() for url in urls)
        }
        recipes.sort(key=lambda recipe: (listed.get(_url_in(recipe), -1), _url_in(recipe), groups_in(recipe)))
    urls, options = _prepared([_url_in(recipe) for recipe in recipes], builder)
    store = replace(store, options=options)
    root, shards = list_shards([url.rpartition("::")[2] for url in urls], store)
    shards = [shard._replace(recipe=recipe) for shard, recipe in zip(shards, recipes)]
    if any("::" in url for url in urls):
        reader = fallback("files inside an archive")
    else:
        reader, shards = reader_for(_format_of(leaf), builder, shards, common(), fallback)
    return Files.of(FileList(root, shards), reader, features_summary(features))


def known_columns_of(leaf: Any, reader: Reader) -> KnownColumns:
    features = features_of(leaf)
    known = features if features and (reader.schema or reader.follows_features) else {}
    return KnownColumns(
        reader.schema, {name: [feature] for name, feature in known.items()}, as_stored=bool(reader.schema)
    )


def opaque(node: Any, reading: Reading) -> Files:
    """A node that we do not know, with all that is below it, as one shard."""
    name = type(node).__name__
    reader = Replay(
        store=reading.store,
        generate=iterate_copy,
        tables=False,
        why=f"{name} is unknown, so the stream is one shard",
        hides_sources=f"datasets {datasets.__version__} puts {name} over them, which this release does not know. "
        f"Upgrade resumable_streams, or install the release of datasets that saved the state: {private.TESTED}",
    )
    shard = Shard(f"{name}-{key_of(_outline_of_tree(node)):016x}", NOMINAL_SIZE, recipe={"node": node})
    return Files.of(FileList("", [shard]), reader)


def children_of(node: Any) -> list[Any]:
    return [node.ex_iterable] if hasattr(node, "ex_iterable") else list(getattr(node, "ex_iterables", []))


def _per_shard(leaf: Any) -> list[dict[str, Any]]:
    kwargs = leaf.kwargs
    lists = [name for name, value in kwargs.items() if isinstance(value, list)]
    if len({len(kwargs[name]) for name in lists}) > 1:
        raise ResumableError(f"The lists {lists} in gen_kwargs differ in length. Use tuples for what is not shards.")
    count = len(kwargs[lists[0]]) if lists else 0
    if not count:
        return [] if reads_files(leaf) else [kwargs]
    return [{**kwargs, **{name: [kwargs[name][index]] for name in lists}} for index in range(count)]


class _SortedSet(frozenset[object]):
    def __iter__(self) -> Iterator[object]:
        return iter(sorted(super().__iter__(), key=repr))


def _in_order(recipe: dict[str, Any]) -> dict[str, Any]:
    """The order of a set of strings differs from process to process. Folder builders keep metadata files in one."""
    return {
        name: _SortedSet(value) if isinstance(value, Set) and not all(type(each) is int for each in value) else value
        for name, value in recipe.items()
    }


def _url_in(recipe: dict[str, Any]) -> str:
    entry = (recipe.get("files_iterables") or recipe.get("files") or recipe["tar_paths"])[0]
    url = str(entry if isinstance(entry, str) else entry.args[0])
    return url.partition("::")[2] if url.startswith(_COMPRESSIONS) else url


def _prepared(urls: list[str], builder: Any) -> tuple[list[str], dict[str, Any]]:
    config = datasets.DownloadConfig(token=builder.token, storage_options=dict(builder.storage_options or {}))
    pairs: list[Any] = [
        private._prepare_path_and_storage_options(url, config) if "://" in url else (url, {}) for url in urls
    ]
    return [url for url, _ in pairs], {protocol: each for _, options in pairs for protocol, each in options.items()}


def _outline(value: Any) -> str:
    """What identifies a shard's arguments in any process, on any machine."""
    if isinstance(value, (str, os.PathLike)):
        return str(value).rpartition("/")[2]
    if value is None or isinstance(value, (int, float, range)):
        return repr(value)
    if isinstance(value, (list, tuple)):
        return f"[{len(value)}:{','.join(map(_outline, value[:64]))}]"
    if isinstance(value, dict):
        return _outline([[str(name), item] for name, item in value.items()])
    if isinstance(value, datasets.Dataset):
        return _outline(
            [len(value), value.with_format("arrow")[:1].to_pylist(), value.with_format("arrow")[-1:].to_pylist()]
        )
    return _outline(getattr(value, "args", [None])[0]) if hasattr(value, "generator") else type(value).__name__


def _outline_of_tree(node: Any) -> str:
    settings = {name: value for name, value in vars(node).items() if isinstance(value, (int, str)) and name[0] != "_"}
    below = [_outline_of_tree(child) for child in children_of(node)]
    return f"{type(node).__name__}{settings}{_outline(getattr(node, 'kwargs', None))}{below}"
