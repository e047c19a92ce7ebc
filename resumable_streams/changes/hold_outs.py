"""The changes that no `allow=` permits, because they would renumber rows that have been chosen by their numbers."""

from collections.abc import Mapping

from ..core.config import Difference, changed_arguments, some
from ..core.node import Node, described, is_random, nodes_in
from ..errors import DataChangedError, StateMismatchError
from ..sources.base import LEAK, Pinned, Source
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import SAME_FOLDER, change_of
from ..sources.files.hold_out import counts_of, file_key
from ..sources.files.samples import rewritten_files
from ..storage.settings import Shard
from .match import shared_data
from .matching import Match, Matching
from .saved_plan import with_saved_facts
from .sources import PlacedSource


def refuse_renumbering(matching: Matching, manifest: Mapping[str, str]) -> None:
    for match in matching.matches:
        present = match.source
        if match.saved:
            _check_pair(match, match.saved, manifest)
        for saved, _, _ in match.claims:
            if saved is not match.saved:
                _check_records(saved, present)
                if _selects(saved) or (_selects(present) and not match.saved):
                    raise _other_selection(saved, present)
        if match.saved is None:
            for saved in matching.saved:
                if (saved.is_pinned or present.is_pinned) and shared_data(present, saved, manifest) > SAME_FOLDER:
                    raise _other_selection(saved, present)


def refuse_edited_filters(matching: Matching) -> None:
    """A filter before a `take` or `skip` can be edited without any sign in a config."""
    for match in matching.matches:
        if match.saved and match.saved.is_pinned:
            nodes = nodes_in(with_saved_facts(match.source.node, match.saved.node))
            if any(isinstance(node, Pinned) and node.chooses_other_rows() for node in nodes):
                raise _other_selection(match.saved, match.source)


def _selects(source: PlacedSource) -> bool:
    return source.is_pinned or bool(source.node.selection)


def _other_selection(saved: PlacedSource, present: PlacedSource) -> StateMismatchError:
    old, new = _selection(saved), _selection(present)
    change = "a filter is edited"
    if old != new:
        change = f"{old} were read when this state was saved, and {new} would be now"
    return StateMismatchError(
        f"take, skip, split or a stage that numbers rows selects other rows of {saved.title}: {change}. {LEAK} "
        "Keep those stages as they were, and put new ones after them."
    )


def _selection(source: PlacedSource) -> str:
    start, stop = source.node.selected_rows
    rows = f"the rows from {start:,} " + ("on" if stop is None else f"up to {stop:,}")
    if source.is_pinned:
        return f"{rows} of {described(source.node.parents[0]).config.call}"
    if source.node.selection and not source.node.selection.startswith("rows"):
        return f"the rows ({source.node.selection})"
    return rows if _selects(source) else "all rows"


def _check_pair(match: Match, saved: PlacedSource, manifest: Mapping[str, str]) -> None:
    present = match.source
    if isinstance(present.node, Pinned) and saved.is_pinned:
        _check_same_below(match, present.node, present.node, saved.node, manifest)
    elif saved.is_pinned or present.is_pinned or saved.node.selection != present.node.selection:
        raise _other_selection(saved, present)
    else:
        _check_records(saved, present)
        if saved.corpus and present.corpus and match.earlier is not None:
            _refuse_moved_places(saved.corpus, present.corpus, match.earlier, match.kept_places)
            counted = saved.corpus.counted_files
            if match.kept_places[:counted] != list(range(counted)):
                changes = present.corpus.files.differences(match.earlier) or ["The files are listed in another order"]
                raise DataChangedError(
                    f"{changes[0]}. take or skip counts the rows of these files, and would now select others. {LEAK} "
                    "Restore the files, and list new ones after them."
                )


def _refuse_moved_places(saved: Corpus, present: Corpus, earlier: list[Shard], places: list[int | None]) -> None:
    """Places of `split` may go only to new files. Any other has rows that may have been trained on."""
    lost = [shard for shard, place in zip(earlier, places) if place is None]
    by_name = {shard.name: shard for shard in present.files.shards} if lost else {}
    for number, (split, before) in enumerate(zip(saved.config.splits, saved.facts.get("held", ()) if lost else ())):
        now = counts_of(present.files, split, number)
        for shard in lost:
            successor = by_name.get(shard.name)
            if file_key(shard) in before or (successor and file_key(successor) in now):
                raise DataChangedError(
                    f"{change_of(shard.name, shard.size, successor.size if successor else None)}. split holds out "
                    f"rows of it, and would now select others. {LEAK} Restore the file; new ones may be added."
                )


def _check_records(saved: PlacedSource, present: PlacedSource) -> None:
    if isinstance(saved.node, Source) and isinstance(present.node, Source):
        present.node.config.refuse_other_records(saved.node.config, saved.title)


def _check_same_below(match: Match, pinned: Pinned, node: Node, saved: Node, manifest: Mapping[str, str]) -> None:
    node = described(node)
    old, new = saved.config, node.config
    if (old.identity, old.mixture, len(saved.parents)) != (new.identity, new.mixture, len(node.parents)):
        changes = changed_arguments(new.call, old.arguments(), new.arguments()) if old.name == new.name else []
        change = some(changes) or f"{new.call} stands where {old.call} stood"
        raise StateMismatchError(f"{change}, at or before {pinned.why_pinned} Put new stages after it.")
    if not isinstance(node, Source):
        match.edits += new.differences_from(old)
    elif isinstance(saved, Source):
        node.config.refuse_other_records(saved.config, saved.config.title)
        match.edits += node.config.content_differences(saved.config, saved.config.title)
        if node.corpus and saved.corpus:
            appended = _appended_files(pinned, node.corpus, saved.corpus, manifest)
            match.edits += [Difference(text, ("files",)) for text in appended]
            _refuse_rewritten_files(pinned, node.corpus, saved.corpus)
    for parent, saved_parent in zip(node.parents, saved.parents):
        _check_same_below(match, pinned, parent, saved_parent, manifest)


def _refuse_rewritten_files(pinned: Pinned, present: Corpus, saved: Corpus) -> None:
    shards = present.files.shards
    if rewritten := rewritten_files(saved.facts.get("samples", ()), present, range(len(shards))):
        name, size = shards[rewritten[0]].name, shards[rewritten[0]].size
        raise DataChangedError(f"{change_of(name, size, size)}, below {pinned.why_pinned} Restore the files.")


def _appended_files(pinned: Pinned, present: Corpus, saved: Corpus, manifest: Mapping[str, str]) -> list[str]:
    """In words. Any other change of the files is refused."""
    if present.files.same_as(saved.config.summary):
        return []
    earlier = present.files.earlier(saved.config.summary, manifest)
    changes = ["The files differ"] if earlier is None else present.files.differences(earlier)
    is_appended = earlier is not None and present.files.places(earlier) == list(range(len(earlier)))
    is_one_pass = all(
        len(each.parents) == 1 and not each.links[0].has_laps for each in nodes_in(pinned) if each.parents
    )
    if not (is_appended and is_one_pass and pinned.takes_added_files) or is_random(pinned):
        change = some(changes) or "The files are listed in another order"
        raise DataChangedError(f"{change}, below {pinned.why_pinned} Restore the files.")
    return changes
