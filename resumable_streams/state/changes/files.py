"""Going on after files have changed.

The epoch keeps the deal that it began with. Files that are gone or changed stay in it as empty places, and new or
changed ones form a later generation with a deal of its own. The history that records this lists each generation
as runs [first, stop) of the present file list and as {"name", "size"} for the empty places.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from ...core.node import RestoreContext
from ...errors import DataChangedError, logger
from ...sources.file_list import FileList, change_of
from ...sources.span_reader import GONE
from ...storage.file import File
from ...storage.settings import Shard, Store

History = list[list[Any]]


def generations(history: History, shards: Sequence[Shard]) -> list[list[Shard]]:
    return [[_shard_at(item, shards) for item in _expand(generation)] for generation in history]


def _shard_at(item: Any, shards: Sequence[Shard]) -> Shard:
    return shards[item] if isinstance(item, int) else Shard(item["name"], item["size"], recipe=GONE)


def _expand(generation: list[Any]) -> list[Any]:
    return [each for item in generation for each in (range(*item) if isinstance(item, list) else [item])]


def _collapse(items: list[Any]) -> list[Any]:
    runs: list[Any] = []
    for item in items:
        if isinstance(item, int) and runs and isinstance(runs[-1], list) and runs[-1][1] == item:
            runs[-1][1] += 1
        else:
            runs.append([item, item + 1] if isinstance(item, int) else item)
    return runs


def extended(history: History, earlier: Sequence[Shard], places: Sequence[int | None], count: int) -> History:
    """`history`, which was of the `earlier` list, for a list of `count` files in which those are at `places`."""

    def moved(item: Any) -> Any:
        if not isinstance(item, int):
            return item
        return {"name": earlier[item].name, "size": earlier[item].size} if places[item] is None else places[item]

    history = [_collapse([moved(item) for item in _expand(each)]) for each in history or [[[0, len(earlier)]]]]
    added = sorted(set(range(count)) - set(places))
    return [*history, _collapse(added)] if added else history


def rewritten(files: FileList, saved_root: str, store: Store, context: RestoreContext) -> set[str]:
    """The open files that have other bytes at the same size. Ranks must agree, so this takes the whole job's state."""
    shards, names = {(saved_root + shard.name, shard.size): shard for shard in files.shards}, set()
    for anchor in context.open_files if context.whole else []:
        shard, mark = shards.get((anchor["file"], anchor["size"])), anchor["place"].get("mark")
        if shard and mark:
            try:
                File(shard, store).verify(mark)
            except DataChangedError:
                names.add(shard.name)
    return names


def log_changes(files: FileList, earlier: Sequence[Shard]) -> None:
    logger.warning("%s. New and changed files are read from their first row, last.", _some(files.differences(earlier)))


def refusal(
    files: FileList, saved: Mapping[str, Any], earlier: Sequence[Shard] | None, context: RestoreContext
) -> DataChangedError:
    remedy = 'Restore the files, or pass allow={"files"} to load_state_dict to go on with them as they are now'
    if earlier is not None:
        found = files.differences(earlier)
    else:
        sizes, now = {shard.name: shard.size for shard in files.shards}, files.summary
        root = saved["root"]
        opened = {
            each["file"][len(root) :]: each["size"] for each in context.open_files if each["file"].startswith(root)
        }
        found = [change_of(name, size, sizes.get(name)) for name, size in opened.items() if sizes.get(name) != size]
        found.append(
            f"{saved['root']} had {saved['count']:,} files of {saved['bytes']:,} bytes when this state was saved, and "
            f"the present {now['count']:,} files of {now['bytes']:,} bytes differ from them"
        )
        remedy += ", and manifest= what stream.manifest() gave for the old files (loader.save and load do that)"
    if saved.get("revision") and saved["revision"] != files.summary.get("revision"):
        remedy = f'The Hub dataset has moved on: pass revision="{saved["revision"]}" to load_dataset. Or: {remedy}'
    return DataChangedError(f"{_some(found)}. {remedy}.")


def _some(findings: list[str]) -> str:
    return "; ".join(findings[:3]) + (f"; and {len(findings) - 3:,} more" if len(findings) > 3 else "")
