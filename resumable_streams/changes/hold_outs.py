"""The changes that no `allow=` permits, because they would renumber rows that have been chosen by their numbers."""

from collections.abc import Mapping

from ..core.description import Description
from ..core.node import Node, is_random, walk
from ..core.plan import digest
from ..core.rules import Rules
from ..errors import DataChangedError, StateMismatchError
from ..sources.files.node import Files, FilesResolved
from ..stages.repeat import Repeat
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..stages.zip import Zip
from .matching import SAME_FOLDER, Match, Matching, shared_data
from .saved_plan import with_saved_facts
from .sources import Source, counts_rows, described
from .wording import arguments_of, call_of, changed_arguments, some

_LEAK = "That would leak a hold-out set, so no allow= permits it."


def refuse_renumbering(matching: Matching, manifest: Mapping[str, str]) -> None:
    for match in matching.matches:
        if match.saved:
            _check_pair(match, match.saved, manifest)
        for saved, _ in match.claims:
            if saved is not match.saved:
                _check_options(saved, match.source)
                if _selects(saved) or (_selects(match.source) and not match.saved):
                    raise _other_selection(saved, match.source)
        for saved in matching.saved if match.saved is None else ():
            if (counts_rows(saved.description) or counts_rows(match.source.description)) and shared_data(
                match.node, saved.description, manifest
            ) > SAME_FOLDER:
                raise _other_selection(saved, match.source)


def refuse_edited_filters(matching: Matching, rules: Rules, epoch: int) -> None:
    """A filter before a `take` or `skip` can be edited without any sign in a description."""
    for match in matching.matches:
        if match.saved and counts_rows(match.saved.description):
            for node in walk(with_saved_facts(match.node, match.saved.description, rules, epoch)):
                if (
                    isinstance(node, Select)
                    and (saved := (node.resolved or {}).get("chosen"))
                    and saved != node.chosen()
                ):
                    raise _other_selection(match.saved, match.source)


def _selects(source: Source) -> bool:
    return counts_rows(source.description) or source.description.get("rows", [0, None]) != [0, None]


def _other_selection(saved: Source, present: Source) -> StateMismatchError:
    old, new = _selection(saved), _selection(present)
    change = (
        f"{old} were read when this state was saved, and {new} would be now" if old != new else "a filter is edited"
    )
    return StateMismatchError(
        f"take, skip or a stage that numbers rows selects other rows of {saved.title}: {change}. {_LEAK} Keep those "
        "stages as they were, and put new ones after them."
    )


def _selection(source: Source) -> str:
    description = source.description
    start, stop = description.get("rows", [0, None])
    rows = f"the rows from {start:,} " + ("on" if stop is None else f"up to {stop:,}")
    if not counts_rows(description):
        return rows if _selects(source) else "all rows"
    return f"{rows} of {call_of(description['from'][0])}"


def _check_pair(match: Match, saved: Source, manifest: Mapping[str, str]) -> None:
    old, new = saved.description, match.source.description
    if counts_rows(old) and counts_rows(new):
        _check_same_below(match, match.node, old, manifest)
    elif counts_rows(old) or counts_rows(new) or old.get("rows", [0, None]) != new.get("rows", [0, None]):
        raise _other_selection(saved, match.source)
    else:
        _check_options(saved, match.source)
        if isinstance(match.node, Files) and match.earlier is not None:
            _check_counted_files(match.node, match, old.get("facts", {}))  # type: ignore[arg-type]


def _check_options(saved: Source, present: Source) -> None:
    old, new = (
        {
            name: value
            for name, value in arguments_of(each.description).items()
            if name not in ("seed", "streams", "rows")
        }
        for each in (saved, present)
    )
    if "items" in old and old != new:
        raise _other_items(f"had {old['items']:,} items when this state was saved and has {new['items']:,} now")
    before, now = saved.description.get("glimpse"), present.description.get("glimpse", {})
    if before and "order" in now and before.get("order") != now["order"] and before["content"] != now["content"]:
        raise _other_items("is in another order than when this state was saved")
    if "num_shards" in old and "num_shards" in new and old != new:
        raise StateMismatchError(
            f"The iterable had {old['num_shards']} shards when this state was saved and has {new['num_shards']} now. "
            "Only it can read the states of those shards, so no allow= permits that. Restore num_shards."
        )
    if old != new:
        raise StateMismatchError(
            f"{some(changed_arguments('load_dataset', old, new))}. That decides which records of {saved.title} "
            "are rows, so no allow= permits it. Restore the option. To drop rows, add ds.filter(...) and pass "
            'allow={"pipeline"}.'
        )


def _other_items(change: str) -> StateMismatchError:
    return StateMismatchError(
        f"The map-style data {change}, so it is not known which items were read, and no allow= permits that. Restore "
        "it. To shuffle or filter it, do so after wrapping: rs.resumable(data).filter(...). To add items, make them a "
        "source of their own in rs.mix."
    )


def _check_counted_files(node: Files, match: Match, facts: FilesResolved) -> None:
    earlier = match.earlier or []
    counted = max([-1, *(cut[0] for cut in facts.get("cuts", ()) if cut and any(cut))]) + 1
    counted = min(len(earlier), len(earlier) if "limit" in facts else counted)
    if node.files.places(earlier)[:counted] != list(range(counted)):
        change = next(iter(node.files.differences(earlier)), "The files are listed in another order")
        raise DataChangedError(
            f"{change}. take or skip counts the rows of these files, and would now select others. {_LEAK} Restore the "
            "files, and list new ones after them."
        )


def _check_same_below(match: Match, node: Node, saved: Description, manifest: Mapping[str, str]) -> None:
    node = described(node)[0]
    present, parents = node.describe(), saved.get("from", [])
    shapes = [
        (each["kind"], arguments_of(each), each.get("function"), len(each.get("from", []))) for each in (saved, present)
    ]
    has_other_weights = saved.get("weights") != present.get("weights") and "rows" not in saved.get("facts", {})
    mixes = [digest([each.get(key) for key in ("names", "schedule", "max_epochs")]) for each in (saved, present)]
    if shapes[0] != shapes[1] or has_other_weights or mixes[0] != mixes[1]:
        changes = changed_arguments(call_of(present), arguments_of(saved), arguments_of(present))
        is_edited = changes and shapes[0][0] == shapes[1][0] and shapes[0][2] == shapes[1][2]
        change = some(changes) if is_edited else f"{call_of(present)} stands where {call_of(saved)} stood"
        raise StateMismatchError(f"{change}, at or before {_why(match.node)} Put new stages after it.")
    if isinstance(node, Files) and not node.files.same_as(saved["files"]):
        earlier = node.files.earlier(saved["files"], manifest)
        changes = ["The files differ"] if earlier is None else node.files.differences(earlier)
        is_appended = earlier is not None and node.files.places(earlier) == list(range(len(earlier)))
        has_one_order = not any(len(each.parents) > 1 or isinstance(each, Repeat) for each in walk(match.node))
        if not is_appended or is_random(match.node) or not has_one_order or isinstance(match.node, Select):
            change = some(changes) or "The files are listed in another order"
            raise DataChangedError(f"{change}, below {_why(match.node)} Restore the files.")
        match.appended += changes
    for parent, old in zip(node.parents, parents):
        _check_same_below(match, parent, old, manifest)


def _why(node: Node) -> str:
    if isinstance(node, Select):
        return f"a take or skip, which would now select other rows. {_LEAK}"
    assert isinstance(node, ShardByRow)
    if isinstance(node.parent, Zip):
        return "concatenate_datasets(axis=1), whose rows would no longer line up. No allow= permits that."
    return f"a {node.reason}, whose rows would get other indices. {_LEAK}"
