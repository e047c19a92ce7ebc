"""The remainders of the saved sources, as those of the present sources and of the ones that are absent."""

from dataclasses import replace
from typing import Any, NamedTuple

from ..core.description import Description
from ..errors import warn
from ..ledger.assignments import Absent, Assignment
from ..ledger.joining import joined
from ..ledger.slices import Slice
from ..sources.files.file_list import FileList
from ..sources.files.node import Files
from .laps import pass_number, times_of
from .matching import Claim, Matching
from .remainder import Remainder, RemainderFinder
from .sources import SavedSource
from .tree import Leaf

_ALL = 1 << 62


class Passes(NamedTuple):
    """The passes under way over one leaf. Each has its `number`."""

    rests: list[Remainder]
    inner_times: list[int | None] | None = None
    """The laps of each level but the outermost. The numbers mean the same only under the same ones."""


def passes_of(saved: SavedSource, leaves: list[Leaf], remainder: RemainderFinder, lanes: list[int]) -> list[Passes]:
    """One for each leaf of the source."""
    if saved.absent:
        return _of_absent(saved, [saved.absent[lane] for lane in lanes if lane in saved.absent])
    found = []
    for leaf in (each for each in leaves if each.branches[: len(saved.branches)] == saved.branches):
        rests, times = remainder.rests[leaf.branches], times_of(leaf.levels)
        rests = [replace(each, number=pass_number(leaf.levels, each.laps)) if times else each for each in rests]
        found.append(Passes(rests, times[1:]))
    return found


def _of_absent(saved: SavedSource, entries: list[Absent]) -> list[Passes]:
    def rest(parts: tuple[Assignment, ...]) -> Remainder:
        return Remainder((), [slice_ for each in parts for slice_ in each.unread(_whole)], number=parts[0].number)

    return [Passes(list(map(rest, zip(*of_leaf)))) for of_leaf in zip(*(entry.assignments for entry in entries))]


def _whole(file: int) -> Slice:
    """Stands for all of a file whose size is not at hand."""
    return Slice(file=file, hi=_ALL)


def _renumbered(node: Files, claim: Claim, rest: Remainder) -> list[Slice]:
    keeps_rules, result = _numbers_by_rules_1(claim.saved, node), []
    for slice_ in rest.slices:
        file = claim.places[slice_.file]
        if file is None or not (piece := node.corpus.whole_files.get(file)):
            continue
        if slice_.lo < piece.hi or not piece.hi:
            slice_ = slice_.but(file=file, lo=max(slice_.lo, piece.lo), hi=min(slice_.hi, piece.hi))
            result.append(slice_.but(rules=1) if keeps_rules and (slice_.done or slice_.share) else slice_)
    return result


def _numbers_by_rules_1(saved: SavedSource, node: Files) -> bool:
    """The two rules number the rows alike unless some were skipped."""
    had_rules_1 = "files" in saved.description and saved.description["facts"].get("rules", 1) == 1
    has_moved_on = had_rules_1 and node.found.get("rules", 1) > 1
    return has_moved_on and (node.reader.skip_bad or saved.description.get("skips", False))


def for_files(node: Files, claims: list[tuple[Claim, Passes]], added: list[Slice]) -> Passes:
    """A file that has come from another source goes on here, pass by pass. `added` is read on every pass."""
    first, rests = claims[0][1], []
    for ahead in range(max(len(passes.rests) for _, passes in claims)):
        slices = list(added)
        for claim, passes in claims:
            if ahead < len(passes.rests):
                slices += _renumbered(node, claim, passes.rests[ahead])
            else:
                slices += map(node.whole_file, sorted(node.corpus.whole_files.keys() & claim.places))
        beyond = max(0, ahead + 1 - len(first.rests))
        rest = first.rests[ahead - beyond]
        rests.append(replace(rest, slices=slices, number=rest.number + beyond))
    return first._replace(rests=rests)


class Leaving(NamedTuple):
    """A source that has left the plan, or some of its files."""

    description: Description
    rests: list[list[Remainder]]
    files: FileList | None


def leaving(saved: SavedSource, passes: list[Passes], matching: Matching, *, knows_all_lanes: bool) -> Leaving | None:
    """What must be kept of a saved source, in case it returns."""
    description, claims = saved.description, matching.claims_on(saved)
    if "files" not in description and matching.match_of(saved):
        return None
    if not saved.is_listed and not saved.absent:
        warn(
            f"This state has no list of the files of {saved.title}, which is no longer a source, so it will start "
            "again if it returns. Pass manifest= what stream.manifest() gave with the state (loader.load does that)."
        )
        return None
    if "files" not in description:
        return Leaving(description, [each.rests for each in passes], None)
    root, shards, rests = description["files"]["root"], saved.shards or [], passes[0].rests
    if not claims:
        rests = [replace(each, slices=_whole_files_marked(each.slices, saved)) for each in rests]
        return Leaving(_without_history(description), [rests], None)
    gone = set(range(len(shards)))
    for match, claim in claims:
        assert isinstance(match.node, Files)
        names = {shard.name for shard in match.node.files.shards}  # a file that has been rewritten is not coming back
        known = match.earlier if match.saved is saved and match.earlier else shards
        gone -= {file for file, place in enumerate(claim.places) if place is not None or known[file].name in names}
    rests = [
        replace(each, slices=_whole_files_marked([part for part in each.slices if part.file in gone], saved))
        for each in rests
    ]
    if knows_all_lanes:  # a file that nobody has begun is the same as a new one
        gone -= set.intersection(*({part.file for part in each.slices if part.hi == _ALL} for each in rests))
    if not gone:
        return None
    numbers = {file: number for number, file in enumerate(sorted(gone))}
    files = FileList(root, [shards[file]._replace(tag="") for file in numbers])
    rests = [
        replace(each, slices=[part.but(file=numbers[part.file]) for part in each.slices if part.file in gone])
        for each in rests
    ]
    kept: Any = {
        name: value for name, value in _without_history(description).items() if name not in ("rows", "features")
    }
    kept |= {"files": files.summary, "is_part": True, "facts": {"rules": kept["facts"].get("rules", 1)}}
    return Leaving(kept, [rests], files)


def _without_history(description: Description) -> Description:
    facts = {name: value for name, value in description.get("facts", {}).items() if name != "history"}
    return {**description, "facts": facts}


def _whole_files_marked(slices: list[Slice], saved: SavedSource) -> list[Slice]:
    if not (shards := saved.shards):
        return slices
    return [
        _whole(each.file) if (each.lo, each.hi) == (0, shards[each.file].size) and each.is_untouched else each
        for each in joined(slices, lambda file: shards[file].size)
    ]


def absent_entry(source: Leaving, name: str, copy: int, lane: int, lanes: int) -> Absent:
    """The part that one of `lanes` keeps."""
    passes = [
        [
            Assignment.of([rest.slices[lane::lanes]], None, lambda each: each.hi == _ALL).but(number=rest.number)
            for rest in rests
        ]
        for rests in source.rests
    ]
    return Absent(source=dict(source.description), assignments=passes, copy=copy, name=name)
