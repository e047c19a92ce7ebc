"""Going on after files have changed.

The epoch keeps the partition that it began with. Files that are gone or changed stay in it as empty places, and new or
changed ones form a later generation with a partition of its own. The history that records this lists each generation
as runs [first, stop) of the present file list and as {"name", "size"} for the empty places.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace
from typing import TypedDict, cast

from ...core.block import Block
from ...core.description import Description, FileSummary
from ...core.lane import Lane
from ...core.position import Position, at
from ...errors import DataChangedError, logger
from ...formats.base import Piece
from ...sources.file_list import FileList, change_of
from ...sources.files import Files, FilesAnchor, FilesResolved
from ...sources.span_reader import GONE
from ...storage.file import File
from ...storage.settings import Shard, Store
from .context import Fitted, RestoreContext, another_pipeline, unmoved


class GoneFile(TypedDict):
    name: str
    size: int


Entry = int | GoneFile  # an index into the present list, or an empty place
Generation = list[list[int] | GoneFile]


class History(TypedDict):
    epoch: int
    generations: list[Generation]


class ChangedResolved(FilesResolved, total=False):
    history: History


@dataclass(frozen=True, kw_only=True, eq=False)
class ChangedFiles(Files):
    """Reads one generation after another, in the epoch in which the files changed."""

    def _generations(self, epoch: int) -> list[Generation]:
        history = cast(ChangedResolved, self.found)["history"]
        return history["generations"] if history["epoch"] == epoch else [[[0, len(self.files.shards)]]]

    def pieces(self, epoch: int, generation: int) -> list[Piece]:
        entries = _expand(self._generations(epoch)[generation])
        return self.selected([_shard_at(entry, self.files.shards) for entry in entries], whole=generation > 0)

    def read(self, lane: Lane, anchor: FilesAnchor) -> Iterator[Block]:
        return self._with_later_generations(lane, anchor, super().read(lane, anchor))

    def _with_later_generations(self, lane: Lane, anchor: FilesAnchor, blocks: Iterator[Block]) -> Iterator[Block]:
        count = len(self._generations(lane.epoch)) if self.rows[1] is None else 1  # `take` wants no new rows
        for generation in range(anchor.get("generation", 0) + 1, count):
            end = at(anchor)
            for block in blocks:
                end = block.end
                if block.rows:
                    yield block
            lane.rebuilding.disturbances += 1
            last = cast(FilesAnchor, end["at"])
            past = last.get("past", []) + last["streams"]  # kept for their counts of bytes and damage
            anchor = FilesAnchor(generation=generation, streams=[], turn=0, given=last["given"], past=past)
            blocks = super().read(lane, anchor)
        yield from blocks


def fit_files(node: Files, saved: Description, context: RestoreContext) -> Fitted:
    found, old, files = cast(ChangedResolved, dict(saved["facts"])), saved["files"], node.files
    if "history" in found and found["history"]["epoch"] != context.epoch:
        del found["history"]
    allowed = "files" in context.allow
    changed_in_place = rewritten(files, old["root"], node.reader.store, context) if allowed else set()
    if changed_in_place or not files.same_as(old):
        earlier = files.earlier(old, context.manifest)
        if earlier is None and files.same_as(old):
            earlier = [shard._replace(tag="") for shard in files.shards]
        if earlier is None or not allowed:
            raise refusal(files, old, earlier, context)
        earlier = [shard._replace(tag="rewritten") if shard.name in changed_in_place else shard for shard in earlier]
        found["history"] = History(epoch=context.epoch, generations=_with_change(files, found, earlier, context))
    elif node.features and saved["features"] not in (None, node.features):
        raise another_pipeline(f"the features were {saved['features']} and are {node.features} now")
    if "history" not in found:
        return replace(node, resolved=found), unmoved
    settings = {field.name: getattr(node, field.name) for field in fields(node)}
    return ChangedFiles(**{**settings, "resolved": found}), _skips_by_span


def _with_change(
    files: FileList, found: ChangedResolved, earlier: list[Shard], context: RestoreContext
) -> list[Generation]:
    places = files.places(earlier)
    counted = max([-1, *(cut[0] for cut in found.get("cuts", ()) if cut and any(cut))]) + 1
    counted = len(earlier) if "limit" in found else counted
    if places[:counted] != list(range(counted)):
        raise DataChangedError(
            f"{files.differences(earlier)[0]}. take or skip counts the rows of these files, and would now "
            "select others. Restore the files, or start without a state."
        )
    logger.warning("%s. New and changed files are read from their first row, last.", _some(files.differences(earlier)))
    context.removals += places.count(None)
    context.additions += len(files.shards) - len(places) + places.count(None)
    return extended(found["history"]["generations"] if "history" in found else [], earlier, places, len(files.shards))


def _skips_by_span(position: Position) -> Position:
    """Split the lane's skip count among its open files, so that each file can resume without the others."""
    if not (skip := position.get("skip")):
        return position
    anchor = cast(FilesAnchor, position["at"])
    streams, live = [each.copy() for each in anchor["streams"]], anchor["live"]
    for place, number in enumerate(live):
        streams[number]["skip"] = streams[number].get("skip", 0) + len(range(place, skip, len(live)))
    turn = live[(skip - 1) % len(live)] + 1
    moved = at(anchor | FilesAnchor(streams=streams, turn=turn, given=anchor["given"] + skip))
    return {**moved, "bad": position["bad"]} if "bad" in position else moved


def shared_files(files: FileList, old: FileSummary, context: RestoreContext) -> float:
    """How much of its data a saved source had, from 0 to about 1."""
    same_root, earlier = old["root"] == files.summary["root"], files.earlier(old, context.manifest)
    if old["digest"] == files.digest or earlier is None:
        return (old["digest"] == files.digest) + same_root / 10
    names = {shard.name for shard in files.shards}
    kept = sum(place is not None for place in files.places(earlier))
    return (kept + same_root * sum(shard.name in names for shard in earlier)) / (2 * len(earlier) + 1)


def _shard_at(item: Entry, shards: Sequence[Shard]) -> Shard:
    return shards[item] if isinstance(item, int) else Shard(item["name"], item["size"], recipe=GONE)


def _expand(generation: Generation) -> list[Entry]:
    entries: list[Entry] = []
    for item in generation:
        entries += range(*item) if isinstance(item, list) else [item]
    return entries


def _collapse(items: Sequence[Entry]) -> Generation:
    runs: Generation = []
    for item in items:
        if isinstance(item, int) and runs and isinstance(runs[-1], list) and runs[-1][1] == item:
            runs[-1][1] += 1
        else:
            runs.append([item, item + 1] if isinstance(item, int) else item)
    return runs


def extended(
    history: list[Generation], earlier: Sequence[Shard], places: Sequence[int | None], count: int
) -> list[Generation]:
    """`history`, which was of the `earlier` list, for a list of `count` files in which those are at `places`."""

    def moved(item: Entry) -> Entry:
        if not isinstance(item, int):
            return item
        place = places[item]
        return GoneFile(name=earlier[item].name, size=earlier[item].size) if place is None else place

    history = [_collapse([moved(item) for item in _expand(each)]) for each in history or [[[0, len(earlier)]]]]
    added = sorted(set(range(count)).difference(places))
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


def refusal(
    files: FileList, saved: FileSummary, earlier: Sequence[Shard] | None, context: RestoreContext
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
