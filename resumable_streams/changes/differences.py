"""What differs between a saved run and the present one, and which `allow=` lets it go on."""

from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher
from typing import NamedTuple, cast

from ..core.description import Description
from ..errors import DataChangedError, StateMismatchError
from ..sources.files.file_list import change_of
from ..sources.files.node import Files
from ..sources.files.span_reader import SpanAnchor
from ..stages.concat import Concat
from ..stages.interleave.node import Interleave
from ..stages.mix.schedule import Schedule
from ..stages.shard_by_row import ShardByRow
from ..stages.shuffle import Shuffle
from .matching import Match, Matching
from .sources import SavedSource, Source, mixes_above
from .wording import arguments_of, call_of, changed_arguments, mixes_by_size, name_of, some

CHANGES = ("pipeline", "lanes", "files", "weights")


class Difference(NamedTuple):
    text: str
    allowed_by: tuple[str, ...] = ("pipeline",)
    """Any one of these allows it."""
    only_warns: bool = False
    """Whether the run goes on at the saved position if it is not allowed."""
    hint: str = ""
    is_ahead: bool = False
    """Whether it concerns only what is still to come, and so needs no `allow=`."""


def differences_in(matching: Matching, open_files: Sequence[SpanAnchor], scheduled: float) -> list[Difference]:
    """`scheduled` is how far the saved run had come on its schedule."""
    kept = [(match, match.saved) for match in matching.matches if match.saved and not match.saved.absent]
    found = [each for match, saved in kept for each in _in_stages(saved, match.source)]
    for match, saved in kept:
        found += _in_source(match, saved, open_files, stages_differ=bool(found))
    joined = [each for match in matching.matches for each in _joined(match, open_files)]
    left = [f"{saved.title} is no longer a source" for saved in matching.in_plan if not matching.match_of(saved)]
    found += [*joined, *(Difference(text, ("files", "pipeline")) for text in left)]
    if not joined and not left:
        found += [each for match, saved in kept for each in _in_weights(saved, match.source)]
    found += [each for match, saved in kept for each in _in_mixes(saved, match.source, scheduled, bool(joined or left))]
    if all(each.only_warns or each.is_ahead for each in found):
        if any(saved.path != match.source.path for match, saved in kept):
            found.append(Difference("the sources are in another order", ("files", "pipeline")))
        elif any(_shape(saved) != _shape(match.source) for match, saved in kept):
            found.append(Difference("the shuffle of a mix or a concatenation has changed"))
    return list(dict.fromkeys(found))


def _in_stages(saved: Source, present: Source) -> Iterator[Difference]:
    old, new = _as_written(saved), _as_written(present)
    removed: list[Description] = []
    added: list[Description] = []
    for action, a, b, c, d in SequenceMatcher(None, list(map(_key, old)), list(map(_key, new)), False).get_opcodes():
        if action == "replace" and [each["kind"] for each in old[a:b]] == [each["kind"] for each in new[c:d]]:
            yield from (each for pair in zip(old[a:b], new[c:d]) for each in _in_stage(*pair))
        elif action != "equal":
            removed += old[a:b]
            added += new[c:d]
    for stage in removed:
        if twin := next((each for each in added if name_of(each) == name_of(stage)), None):
            added.remove(twin)
            yield from (
                _in_stage(stage, twin) if _key(stage) != _key(twin) else [Difference(f"{call_of(stage)} was moved")]
            )
        else:
            yield Difference(f"{call_of(stage)} was removed")
    yield from (Difference(f"{call_of(stage)} was added") for stage in added)


def _as_written(source: Source) -> list[Description]:
    """The stages above a source, without what a later shuffle has done to them."""
    stages: list[Description] = []
    is_shuffled = False
    for stage in reversed(source.above):
        is_shuffled = is_shuffled or stage["kind"] == Shuffle.kind
        if mixes_by_size(stage):
            stage = {"kind": Concat.kind}
        elif stage["kind"] == Interleave.kind and is_shuffled and "seed" in stage:
            stage = cast(Description, {**stage, "seed": "that of the shuffle"})
        if stage["kind"] != ShardByRow.kind:
            stages.insert(0, stage)
    return stages


def _shape(source: Source) -> list[object]:
    """All that a position's meaning depends on, where `_as_written` leaves some out."""
    return [(each["kind"], arguments_of(each), mixes_by_size(each)) for each in source.above]


def _key(stage: Description) -> str:
    return str((stage["kind"], arguments_of(stage), stage.get("function")))


def _in_stage(old: Description, new: Description) -> Iterator[Difference]:
    if "change" in old and _key(old) != _key(new):
        yield Difference(f"{name_of(old)} is {name_of(new)} now")
        return
    yield from map(Difference, changed_arguments(name_of(new), arguments_of(old), arguments_of(new)))
    if name_of(old) != name_of(new) and "function" in old:
        yield Difference(f"{name_of(old)} is {name_of(new)} now", only_warns=True)


def _in_weights(saved: Source, present: Source) -> Iterator[Difference]:
    mixes = [[each for each in source.above if each["kind"] == Interleave.kind] for source in (saved, present)]
    for old, new in zip(*mixes):
        if not mixes_by_size(old) and old["weights"] != new["weights"] and saved.branches == present.branches:
            yield Difference(f"the mixture's weights were {old['weights']} and are {new['weights']} now", ("weights",))


def _in_mixes(saved: Source, present: Source, scheduled: float, has_other_sources: bool) -> Iterator[Difference]:
    for (old, name), (new, new_name) in zip(mixes_above(saved), mixes_above(present)):
        if name != new_name:
            yield Difference(f"source {name!r} is named {new_name!r} now")
            continue
        before, now = (mix["max_epochs"][mix["names"].index(name)] for mix in (old, new))
        if before != now:
            yield Difference(f"max_epochs of {name!r} was {before} and is {now} now", ("weights", "pipeline"))
        one, other = Schedule.of(old["schedule"]), Schedule.of(new["schedule"])
        if one.saved() == other.saved():
            continue
        if has_other_sources or old["names"] != new["names"]:  # the weights cannot but differ then
            shown = [{key: round(value, 4) for key, value in each.at(scheduled).items()} for each in (one, other)]
            if shown[0] != shown[1]:
                yield Difference(f"the shares were {shown[0]} and are {shown[1]} now", ("files", "pipeline", "weights"))
        elif (count := one.first_difference(other)) >= scheduled:
            yield Difference("the schedule differs from here on", (), is_ahead=True)
        elif len(one.points) == len(other.points) == 1:
            yield Difference(f"the mix's weights were {one.points[0]} and are {other.points[0]} now", ("weights",))
        else:
            text = f"the schedule differs from {count:,.0f} {old['by']} on, and the run has had {scheduled:,.0f}"
            yield Difference(text, ("weights",))


def _joined(match: Match, open_files: Sequence[SpanAnchor]) -> Iterator[Difference]:
    if match.saved is None:
        yield Difference(f"{match.source.title} is a new source", ("files", "pipeline"))
    elif match.saved.absent:
        yield Difference(f"{match.source.title} is a source again", ("files", "pipeline"))
        yield from (each for each in _in_files(match, match.saved, open_files) if not each.allowed_by)


def _in_source(
    match: Match, saved: SavedSource, open_files: Sequence[SpanAnchor], *, stages_differ: bool
) -> Iterator[Difference]:
    old, new = saved.description, match.source.description
    old_order, new_order = ({k: v for k, v in arguments_of(x).items() if k in ("seed", "streams")} for x in (old, new))
    if old_order != new_order and not stages_differ:
        texts = [f"shuffle was {'added' if new_order else 'removed'}"]
        yield from map(
            Difference, changed_arguments("shuffle", old_order, new_order) if old_order and new_order else texts
        )
    if old.get("glimpse") and new.get("glimpse") and old["glimpse"]["content"] != new["glimpse"]["content"]:
        hint = "Allow that only for the same rows in the same order, which a map has changed. "
        yield Difference(f"{saved.title} holds other values", hint=hint)
    yield from (in_files := list(_in_files(match, saved, open_files)))
    if not in_files and new.get("features") and old.get("features") not in (None, new["features"]):
        yield in_features(old["features"], new["features"])


def in_features(old: str | None, new: str | None) -> Difference:
    return Difference(f"the features were {old} and are {new} now")


def _in_files(match: Match, saved: SavedSource, open_files: Sequence[SpanAnchor]) -> Iterator[Difference]:
    if not isinstance(match.node, Files):
        yield from (Difference(text, ("files",)) for text in match.appended)
        return
    files, old = match.node.files, saved.description["files"]
    hint = ""
    if old.get("revision") and old["revision"] != files.summary.get("revision"):
        hint = (
            f'The Hub dataset has moved on: to keep the old files, pass revision="{old["revision"]}" to load_dataset. '
        )
    if match.earlier is None:
        sizes, now, root = {shard.name: shard.size for shard in files.shards}, files.summary, old["root"]
        opened = {each["file"][len(root) :]: each["size"] for each in open_files if each["file"].startswith(root)}
        found = [change_of(name, size, sizes.get(name)) for name, size in opened.items() if sizes.get(name) != size]
        found.append(
            f"{root} had {old['count']:,} files of {old['bytes']:,} bytes when this state was saved, and "
            f"the present {now['count']:,} files of {now['bytes']:,} bytes differ from them"
        )
        hint += (
            'Restore the files, or pass allow={"files"} and manifest= what stream.manifest() gave for the old files '
            "(loader.save and load do that)."
        )
        yield Difference(some(found), (), hint=hint)
    elif found := files.differences(match.earlier):
        yield Difference(some(found), ("files",), hint=hint)
    elif files.places(match.earlier) != list(range(len(files.shards))):
        is_sorted = ("seed" in saved.description) != ("seed" in match.source.description)  # a shuffle sorts them
        text = f"the files of {saved.title} are listed in another order, or another number of times"
        yield from [] if is_sorted else [Difference(text, ("files",), hint=hint)]


def refuse_unless_allowed(differences: list[Difference], allow: Collection[str]) -> None:
    binding = [each for each in differences if not (each.only_warns or each.is_ahead)]
    refused = [each for each in binding if not set(each.allowed_by) & set(allow)]
    if not refused:
        return
    needed = {*allow, *(each.allowed_by[0] for each in refused if len(each.allowed_by) == 1)}
    needed |= {each.allowed_by[0] for each in refused if each.allowed_by and not needed & set(each.allowed_by)}
    names = ", ".join(f'"{name}"' for name in CHANGES if name in needed)
    remedy = f"Build the stream as it was, or pass allow={{{names}}} to go on with the rows that are unread."
    remedy += " (torchdata's loader has no allow=: load its state into the stream, and make a new loader.)"
    hints = "".join(dict.fromkeys(each.hint for each in refused))
    is_data = any(each.allowed_by[:1] in ((), ("files",)) for each in refused)
    raise (DataChangedError if is_data else StateMismatchError)(
        f"This state is for another run: {some([each.text for each in refused], 6)}. "
        + (hints + remedy if all(each.allowed_by for each in refused) else hints)
    )
