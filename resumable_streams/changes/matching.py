"""Finding each saved source among the present ones, and each of its files among theirs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from ..core.description import Description, FileSummary, sources_of
from ..core.node import Node, walk
from ..core.plan import digest
from ..errors import DataChangedError, warn
from ..ledger.route import route_named
from ..sources.files.file_list import FileList, listed_in
from ..sources.files.node import Files
from ..state.lane_snapshot import LaneSnapshot
from ..state.positions import open_files
from ..storage.anchors import Mark
from ..storage.file import File
from ..storage.settings import Shard
from .sources import SavedSource, Source, node_at, sources_in
from .wording import arguments_of

SAME_FOLDER = 0.1
"""What `shared_data` gives for that alone."""


class Claim(NamedTuple):
    """The files that a present source has from one saved source."""

    saved: SavedSource
    places: list[int | None]
    """For each saved file, its number in the present list."""


@dataclass(eq=False)
class Match:
    source: Source
    node: Node
    saved: SavedSource | None = None
    """The saved source that this one is."""
    earlier: list[Shard] | None = None
    """That one's files, named from this one's root, if they are known."""
    appended: list[str] = field(default_factory=list)
    """For a stage that counts rows: the files that have been appended below it, in words."""
    claims: list[Claim] = field(default_factory=list)
    """The first is from `saved`. Files that have moved here from other sources give the others."""

    @property
    def predecessor(self) -> SavedSource | None:
        """The saved source that this one is, or else one that it has files from."""
        others = (each.saved for each in self.claims if not each.saved.description.get("is_part"))
        return self.saved or next(others, None)


@dataclass
class Matching:
    saved: list[SavedSource]
    matches: list[Match]

    @property
    def in_plan(self) -> list[SavedSource]:
        return [each for each in self.saved if not each.absent]

    def match_of(self, saved: SavedSource) -> Match | None:
        return next((match for match in self.matches if match.saved is saved), None)

    def claims_on(self, saved: SavedSource) -> list[tuple[Match, Claim]]:
        return [(match, claim) for match in self.matches for claim in match.claims if claim.saved is saved]


def match_sources(
    root: Node, plan: Description, lanes: Mapping[int, LaneSnapshot], manifest: Mapping[str, str]
) -> Matching:
    saved = [*(SavedSource(**vars(each)) for each in sources_in(plan)), *_absent(lanes)]
    matches = [Match(each, node_at(root, each.path)[0]) for each in sources_in(root.describe())]
    matching = Matching(saved, matches)
    for each in saved:
        each.shards = listed_in(each.divided_files, manifest) if each.divided_files else None
    _pair(matching, manifest)
    for match in matches:
        if match.saved and isinstance(match.node, Files) and "files" in match.saved.description:
            match.earlier = match.node.files.earlier(match.saved.description["files"], manifest)
            match.saved.shards = match.saved.shards or match.earlier
    return matching


def _absent(lanes: Mapping[int, LaneSnapshot]) -> list[SavedSource]:
    found: dict[tuple[str, int], SavedSource] = {}
    for number, lane in lanes.items():
        for entry in lane.carryover.absent:
            description = cast(Description, entry.source)
            source = found.setdefault((digest(description), entry.copy), SavedSource(description, name=entry.name))
            source.absent[number] = entry
    return list(found.values())


def _pair(matching: Matching, manifest: Mapping[str, str]) -> None:
    """Data with the same name pairs first, then identical data, then data that shares files.

    Among equals, the stages above decide.
    """
    scored = []
    for new, match in enumerate(matching.matches):
        for old, saved in enumerate(matching.saved):
            if not saved.description.get("is_part") and (score := shared_data(match.node, saved.description, manifest)):
                has_its_name = bool(saved.name) and saved.name == match.source.name
                if has_its_name or not (saved.name or match.source.name) or _may_be_renamed(match, saved, score):
                    rank = (not (has_its_name and score > SAME_FOLDER), -score, not has_its_name, bool(saved.absent))
                    scored.append((*rank, -_likeness(match.source, saved), abs(new - old), new, old))
    for *_, new, old in sorted(scored):
        if matching.matches[new].saved is None and not matching.match_of(matching.saved[old]):
            matching.matches[new].saved = matching.saved[old]
    for match in (each for each in matching.matches if each.saved is None):
        name = match.source.name
        present = [each for each in matching.matches if each.source.name == name]
        earlier = [each for each in matching.in_plan if each.name == name]
        is_the_only_one = len(present) == len(earlier) == 1 and not matching.match_of(earlier[0])
        if is_the_only_one and _may_be_the_same(match.source.description, earlier[0]):
            match.saved = earlier[0]


def _may_be_renamed(match: Match, saved: SavedSource, score: float) -> bool:
    """Map-style data and generators can look alike and be different, so there two names mean two sources."""
    if not (saved.name and match.source.name):
        return True
    sources = sources_of(saved.description)
    has_files = all("files" in each and each["files"]["root"] for each in sources)
    samples = [each.get("glimpse") for each in sources]
    has_same_items = all(samples) and samples == [each.get("glimpse") for each in sources_of(match.source.description)]
    return score > SAME_FOLDER and (has_files or has_same_items)


def _may_be_the_same(present: Description, saved: SavedSource) -> bool:
    """For the only source with its name, or with none, in both plans, when no data is known to be in both."""
    if "files" in present and "files" in saved.description:
        is_in_its_place = present["files"]["root"] == saved.description["files"]["root"]
        return present["format"] == saved.description["format"] and (saved.shards is None or is_in_its_place)
    return "items" in present and "items" in saved.description


def shared_data(node: Node, saved: Description, manifest: Mapping[str, str]) -> float:
    """How much of its data the saved source had, from 0 to about 1 for each list of files."""
    score = 0.0
    for source in (each for each in walk(node) if not each.parents):
        for old in sources_of(saved):
            if isinstance(source, Files) and "files" in old:
                shared = _shared_files(source.files, old["files"], manifest)
                score += shared if old["format"] == source.reader.name or shared > SAME_FOLDER else 0
            elif "items" in old:
                is_same = old["items"] == source.arguments().get("items")
                score += is_same * (1 + (old.get("glimpse") == source.metadata().get("glimpse")) / 10)
    return score


def _shared_files(files: FileList, old: FileSummary, manifest: Mapping[str, str]) -> float:
    same_root = old["root"] == files.summary["root"]
    if old["digest"] == files.digest:
        return 1 + same_root / 10
    if (earlier := files.earlier(old, manifest)) is None:
        return same_root * SAME_FOLDER
    names = {shard.name for shard in files.shards}
    kept = sum(place is not None for place in files.places(earlier))
    return (kept + same_root * sum(shard.name in names for shard in earlier)) / (2 * len(earlier) + 1)


def _likeness(present: Source, saved: Source) -> int:
    def stages(source: Source) -> list[object]:
        own = [source.kind, source.description.get("rows")] * 100  # `take` and `skip` weigh most
        return [*own, *((each["kind"], arguments_of(each), each.get("function")) for each in source.above)]

    return sum(one == other for one, other in zip(stages(present), stages(saved)))


def mark_rewritten(matching: Matching, plan: Description, lanes: Mapping[int, LaneSnapshot]) -> None:
    """Find the begun files that have other bytes at the same size. All ranks must agree, so this takes every lane."""
    opened: dict[tuple[str, int], list[Mark]] = {}
    for anchor in (anchor for lane in lanes.values() for anchor in open_files(plan, lane.position)):
        if mark := anchor["place"].get("mark"):
            opened.setdefault((anchor["file"], anchor["size"]), []).append(mark)
    for match in matching.matches:
        saved, node, earlier = match.saved, match.node, match.earlier
        if not (saved and saved.shards and earlier and isinstance(node, Files)):
            continue
        root, places = saved.description["files"]["root"], node.files.places(earlier)
        marks = {
            file: each[0] for file, old in enumerate(saved.shards) if (each := opened.get((root + old.name, old.size)))
        }
        marks = {**dict(_inherited_marks(saved, lanes)), **marks}
        is_elsewhere = root != node.files.summary["root"]
        for file, mark in marks.items():
            # A listing's content hash has already told, where there is one.
            if (place := places[file]) is not None and (is_elsewhere or not earlier[file].tag):
                try:
                    File(node.files.shards[place], node.reader.store).verify(mark)
                except DataChangedError:
                    # Other data in another place can have the same names and sizes.
                    for changed in range(len(earlier)) if is_elsewhere else [file]:
                        earlier[changed] = earlier[changed]._replace(tag="rewritten")


def _inherited_marks(saved: SavedSource, lanes: Mapping[int, LaneSnapshot]) -> Iterator[tuple[int, Mark]]:
    passes = [each for entry in saved.absent.values() for each in entry.assignments[0]] or [
        each
        for lane in lanes.values()
        for name, each in lane.carryover.assignments.items()
        if not saved.absent and route_named(name).branches == saved.branches
    ]
    for _, _, slice_ in (listed for each in passes for listed in each.listed()):
        if slice_.place and slice_.place.get("mark"):
            yield slice_.file, slice_.place["mark"]


def claim_files(matching: Matching, manifest: Mapping[str, str]) -> None:
    """Fill in each match's `claims`."""
    for match in matching.matches:
        if not isinstance(node := match.node, Files):
            continue
        taken: set[int | None] = {None}
        for saved in sorted(matching.saved, key=lambda each: each is not match.saved):
            if saved is match.saved:
                places = node.files.places(match.earlier or [])
            elif len(taken) > len(node.files.shards) or "files" not in saved.description:
                continue
            elif saved.name and match.source.name not in ("", saved.name) and (other := matching.match_of(saved)):
                places = _places_by_path(node.files, saved, manifest)
                # Two names can read the same files, through other filters. Then each has a place of its own.
                kept = other.node.files.places(other.earlier or []) if isinstance(other.node, Files) else []
                places = [None if each in taken or stays is not None else each for each, stays in zip(places, kept)]
            else:
                places = [None if each in taken else each for each in _places_by_path(node.files, saved, manifest)]
            if saved is match.saved or not taken.issuperset(places):
                match.claims.append(Claim(saved, places))
                taken.update(places)


def _places_by_path(files: FileList, saved: SavedSource, manifest: Mapping[str, str]) -> list[int | None]:
    summary, root = saved.description["files"], files.summary["root"]
    if not (root and summary["root"] and (root.startswith(summary["root"]) or summary["root"].startswith(root))):
        return []
    if saved.shards is None and summary["root"] == root:
        saved.shards = files.earlier(summary, manifest)
    if saved.shards is None:
        warn(
            f"This state has no list of {summary['count']:,} files in {summary['root']}, so any of them that are in "
            f"{root} now are read from their first row. Pass manifest= what stream.manifest() gave with the state."
        )
        return []
    return files.places([each._replace(name=(summary["root"] + each.name).removeprefix(root)) for each in saved.shards])
