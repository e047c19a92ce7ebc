"""Step 2 of a change: what differs between a saved run and the present one, and which `allow=` lets it go on."""

from collections.abc import Collection, Iterator, Sequence
from difflib import SequenceMatcher

from ..core.config import Config, Difference, changed_arguments, some
from ..errors import DataChangedError, StateMismatchError
from ..sources.base import Source
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import change_of
from ..sources.files.span_reader import SpanAnchor
from ..stages.interleave.config import InterleaveConfig
from .matching import Match, Matching
from .sources import PlacedSource, SavedSource

CHANGES = ("pipeline", "lanes", "files", "weights")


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


def _in_stages(saved: PlacedSource, present: PlacedSource) -> Iterator[Difference]:
    old, new = _as_written(saved), _as_written(present)
    removed: list[Config] = []
    added: list[Config] = []
    edits = SequenceMatcher(None, [each.identity for each in old], [each.identity for each in new], False)
    for action, a, b, c, d in edits.get_opcodes():
        if action in ("equal", "replace") and list(map(type, old[a:b])) == list(map(type, new[c:d])):
            for before, now in zip(old[a:b], new[c:d]):
                yield from now.differences_from(before)
        else:
            removed += old[a:b]
            added += new[c:d]
    for stage in removed:
        twin = next((each for each in added if each.name == stage.name), None)
        if twin is None:
            yield Difference(f"{stage.call} was removed")
            continue
        added.remove(twin)
        yield from twin.differences_from(stage) or [Difference(f"{stage.call} was moved")]
    yield from (Difference(f"{stage.call} was added") for stage in added)


def _as_written(source: PlacedSource) -> list[Config]:
    stages = (stage.as_written(source.above[index + 1 :]) for index, stage in enumerate(source.above))
    return [stage for stage in stages if stage]


def _shape(source: PlacedSource) -> list[object]:
    """All that a position's meaning depends on, where `_as_written` leaves some out."""
    return [(each.kind, each.arguments()) for each in source.above]


def _in_weights(saved: PlacedSource, present: PlacedSource) -> Iterator[Difference]:
    mixes = [[each for each in source.above if isinstance(each, InterleaveConfig)] for source in (saved, present)]
    if saved.branches == present.branches:
        for old, new in zip(*mixes):
            yield from new.weight_differences(old)


def _in_mixes(
    saved: PlacedSource, present: PlacedSource, scheduled: float, has_other_sources: bool
) -> Iterator[Difference]:
    for (old, name), (new, new_name) in zip(saved.mixes, present.mixes):
        if name != new_name:
            yield Difference(f"source {name!r} is named {new_name!r} now")
        else:
            yield from new.source_differences(name, old)
            yield from new.schedule_differences(old, scheduled, has_other_sources=has_other_sources)


def _joined(match: Match, open_files: Sequence[SpanAnchor]) -> Iterator[Difference]:
    if match.saved is None:
        yield Difference(f"{match.source.title} is a new source", ("files", "pipeline"))
    elif match.saved.absent:
        yield Difference(f"{match.source.title} is a source again", ("files", "pipeline"))
        if match.saved.corpus and match.source.corpus and match.earlier is None:
            yield _in_unlisted_files(match.saved.corpus, match.source.corpus, open_files)


def _in_source(
    match: Match, saved: SavedSource, open_files: Sequence[SpanAnchor], *, stages_differ: bool
) -> Iterator[Difference]:
    old, new = saved.node, match.source.node
    if not (isinstance(old, Source) and isinstance(new, Source)):
        yield from match.edits
        return
    if not stages_differ:
        yield from map(Difference, _in_order(old, new))
    yield from new.config.content_differences(old.config, saved.title)
    if not (old.corpus and new.corpus):
        return
    before, now = old.corpus.config.features, new.corpus.config.features
    if match.earlier is None:
        yield _in_unlisted_files(old.corpus, new.corpus, open_files)
    elif found := new.corpus.files.differences(match.earlier):
        yield Difference(some(found), ("files",), hint=_revision_hint(old.corpus, new.corpus))
    # A shuffle that was added or removed explains another order, since it sorts the files.
    elif match.kept_places != list(range(len(new.corpus.files.shards))) and old.is_shuffled == new.is_shuffled:
        text = f"the files of {saved.title} are listed in another order, or another number of times"
        yield Difference(text, ("files",), hint=_revision_hint(old.corpus, new.corpus))
    elif before and now and before != now:
        yield in_features(before, now)


def _in_order(saved: Source, present: Source) -> list[str]:
    if saved.is_shuffled != present.is_shuffled:
        return [f"shuffle was {'added' if present.is_shuffled else 'removed'}"]
    old, new = ({"seed": each.config.seed, "streams": each.config.most_open} for each in (saved, present))
    return changed_arguments("shuffle", old, new)


def in_features(old: str | None, new: str | None) -> Difference:
    return Difference(f"the features were {old} and are {new} now")


def _revision_hint(saved: Corpus, present: Corpus) -> str:
    revision = saved.config.summary.get("revision")
    if not revision or revision == present.config.summary.get("revision"):
        return ""
    return f'The Hub dataset has moved on: to keep the old files, pass revision="{revision}" to load_dataset. '


def _in_unlisted_files(saved: Corpus, present: Corpus, open_files: Sequence[SpanAnchor]) -> Difference:
    """The files differ, and only the names of the open ones are known. No `allow=` can help with that."""
    old, now = saved.config.summary, present.config.summary
    root, sizes = old["root"], {shard.name: shard.size for shard in present.files.shards}
    opened = {each["file"][len(root) :]: each["size"] for each in open_files if each["file"].startswith(root)}
    found = [change_of(name, size, sizes.get(name)) for name, size in opened.items() if sizes.get(name) != size]
    found.append(
        f"{root} had {old['count']:,} files of {old['bytes']:,} bytes when this state was saved, and "
        f"the present {now['count']:,} files of {now['bytes']:,} bytes differ from them"
    )
    hint = (
        'Restore the files, or pass allow={"files"} and manifest= what stream.manifest() gave for the old files '
        "(loader.save and load do that)."
    )
    return Difference(some(found), (), hint=_revision_hint(saved, present) + hint)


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
