"""Step 1 of a change: finding each saved source among the present ones, and each of its files among theirs."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from ..core.config import Description
from ..core.node import Node, describe, saved_node
from ..core.plan import digest
from ..errors import DataChangedError, warn
from ..ledger.route import route_named
from ..sources.base import Pinned, Source, open_files, sources_in
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import SAME_FOLDER, FileList, FileSummary, listed_in
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from ..storage.anchors import Mark
from ..storage.file import File
from ..storage.settings import Shard
from .sources import PlacedSource, SavedSource, placed_sources


class Claim(NamedTuple):
    """The files that a present source has from one saved source."""

    saved: SavedSource
    present: Corpus
    places: list[int | None]
    """For each saved file, its number in the present list."""


@dataclass(eq=False)
class Match:
    source: PlacedSource
    saved: SavedSource | None = None
    """The saved source that this one is."""
    earlier: list[Shard] | None = None
    """That one's files, named from this one's root, if they are known."""
    appended: list[str] = field(default_factory=list)
    """For a pinned stage: the files that have been appended below it, in words."""
    claims: list[Claim] = field(default_factory=list)
    """The first is from `saved`. Files that have moved here from other sources give the others."""

    @property
    def predecessor(self) -> SavedSource | None:
        """The saved source that this one is, or else one that it has files from."""
        return self.saved or next((each.saved for each in self.claims if not each.saved.is_part), None)

    @property
    def kept_places(self) -> list[int | None]:
        """For each of the `earlier` files, its number in the present list."""
        return self.source.corpus.files.places(self.earlier or []) if self.source.corpus else []


@dataclass
class Matching:
    saved: list[SavedSource]
    matches: list[Match]
    """One for each present source."""

    @property
    def in_plan(self) -> list[SavedSource]:
        return [each for each in self.saved if not each.absent]

    def match_of(self, saved: SavedSource) -> Match | None:
        return next((match for match in self.matches if match.saved is saved), None)

    def claims_on(self, saved: SavedSource) -> list[tuple[Match, Claim]]:
        return [(match, claim) for match in self.matches for claim in match.claims if claim.saved is saved]


def match_sources(root: Node, saved: Snapshot, manifest: Mapping[str, str], *, checks_content: bool) -> Matching:
    """With `checks_content`, a begun file whose bytes have changed counts as a new one."""
    sources = [*(SavedSource(**vars(each)) for each in placed_sources(saved.plan.root)), *absent_sources(saved.lanes)]
    matching = Matching(sources, list(map(Match, placed_sources(root))))
    for each in sources:
        each.shards = listed_in(each.divided_files, manifest) if each.divided_files else None
    _pair(matching, manifest)
    for match in matching.matches:
        if match.saved and match.saved.corpus and match.source.corpus:
            match.earlier = match.source.corpus.files.earlier(match.saved.corpus.config.summary, manifest)
            match.saved.shards = match.saved.shards or match.earlier
    if checks_content:
        _mark_rewritten(matching, saved)
    for match in matching.matches:
        if match.source.corpus:
            _claim_files(match, match.source.corpus, matching, manifest)
    return matching


def absent_sources(lanes: Mapping[int, LaneSnapshot]) -> list[SavedSource]:
    by_text: dict[tuple[str, int], SavedSource] = {}
    found: dict[tuple[str, int], SavedSource] = {}
    for number, lane in lanes.items():
        for entry in lane.carryover.absent:
            if (key := (digest(entry.source), entry.copy)) not in by_text:
                # Two formats can describe one source in different words.
                node = cast(Source | Pinned, saved_node(cast(Description, entry.source)))
                source = SavedSource(node, name=entry.name)
                by_text[key] = found.setdefault((digest(describe(node)), entry.copy), source)
            by_text[key].absent[number] = entry
    return list(found.values())


def _pair(matching: Matching, manifest: Mapping[str, str]) -> None:
    """Data with the same name pairs first, then identical data, then data that shares files.

    Among equals, the stages above decide.
    """
    scored = []
    for new, match in enumerate(matching.matches):
        for old, saved in enumerate(matching.saved):
            if not saved.is_part and (score := shared_data(match.source, saved, manifest)):
                has_its_name = bool(saved.name) and saved.name == match.source.name
                if has_its_name or _may_be_renamed(match.source, saved, score):
                    rank = (not (has_its_name and score > SAME_FOLDER), -score, not has_its_name, bool(saved.absent))
                    scored.append((*rank, -_likeness(match.source, saved), abs(new - old), new, old))
    for *_, new, old in sorted(scored):
        if matching.matches[new].saved is None and not matching.match_of(matching.saved[old]):
            matching.matches[new].saved = matching.saved[old]
    for match in matching.matches:
        if match.saved is None:
            match.saved = _only_namesake(match.source, matching)


def _only_namesake(source: PlacedSource, matching: Matching) -> SavedSource | None:
    """For the only source with its name, or with none, in both plans, when no data is known to be in both."""
    present = [each for each in matching.matches if each.source.name == source.name]
    earlier = [each for each in matching.in_plan if each.name == source.name]
    if len(present) != 1 or len(earlier) != 1 or matching.match_of(saved := earlier[0]):
        return None
    if isinstance(source.node, Pinned) or isinstance(saved.node, Pinned):
        return None
    return saved if source.node.may_be(saved.node, is_listed=saved.shards is not None) else None


def _may_be_renamed(present: PlacedSource, saved: SavedSource, score: float) -> bool:
    """Map-style data and generators can look alike and be different, so there two names mean two sources."""
    if not (saved.name and present.name):
        return True
    old, new = sources_in(saved.node), sources_in(present.node)
    has_files = all(each.corpus and each.corpus.config.summary["root"] for each in old)
    samples = [each.config.content_sample for each in old]
    has_same_items = all(samples) and samples == [each.config.content_sample for each in new]
    return score > SAME_FOLDER and (has_files or has_same_items)


def shared_data(present: PlacedSource, saved: PlacedSource, manifest: Mapping[str, str]) -> float:
    """How much of its data the saved source had, from 0 to about 1 for each list of files."""
    return sum(source.overlap(old, manifest) for source in sources_in(present.node) for old in sources_in(saved.node))


def _likeness(present: PlacedSource, saved: PlacedSource) -> int:
    own = (present.node.kind == saved.node.kind) + (present.node.selected_rows == saved.node.selected_rows)
    stages = sum(one.identity == other.identity for one, other in zip(present.above, saved.above))
    return 100 * own + stages  # `take` and `skip` weigh most


def _mark_rewritten(matching: Matching, snapshot: Snapshot) -> None:
    """Find the begun files that have other bytes at the same size. All ranks must agree, so this takes every lane."""
    opened: dict[tuple[str, int], Mark] = {}
    for lane in snapshot.lanes.values():
        for anchor in open_files(snapshot.plan.root, lane.position):
            if mark := anchor["place"].get("mark"):
                opened.setdefault((anchor["file"], anchor["size"]), mark)
    for match in matching.matches:
        saved, corpus, earlier = match.saved, match.source.corpus, match.earlier
        if not (saved and saved.divided_files and saved.shards and earlier and corpus):
            continue
        root, places = saved.divided_files["root"], match.kept_places
        marks = dict(_assigned_marks(saved, snapshot.lanes))
        for file, old in enumerate(saved.shards):
            if (root + old.name, old.size) in opened:
                marks[file] = opened[root + old.name, old.size]
        is_elsewhere = root != corpus.files.summary["root"]
        for file, mark in marks.items():
            # A listing's content hash has already told, where there is one.
            if (place := places[file]) is not None and (is_elsewhere or not earlier[file].tag):
                try:
                    File(corpus.files.shards[place], corpus.reader.store).verify(mark)
                except DataChangedError:
                    if is_elsewhere:  # other data in another place can have the same names and sizes
                        earlier[:] = [each._replace(tag="rewritten") for each in earlier]
                    else:
                        earlier[file] = earlier[file]._replace(tag="rewritten")


def _assigned_marks(saved: SavedSource, lanes: Mapping[int, LaneSnapshot]) -> Iterator[tuple[int, Mark]]:
    """Of the files that were begun before an earlier change, and have not been opened since."""
    if saved.absent:
        assignments = [each for entry in saved.absent.values() for each in entry.assignments[0]]
    else:
        by_route = (item for lane in lanes.values() for item in lane.carryover.assignments.items())
        assignments = [each for name, each in by_route if route_named(name).branches == saved.branches]
    for assignment in assignments:
        for _, _, slice_ in assignment.listed():
            if slice_.place and slice_.place.get("mark"):
                yield slice_.file, slice_.place["mark"]


def _claim_files(match: Match, corpus: Corpus, matching: Matching, manifest: Mapping[str, str]) -> None:
    taken: set[int | None] = {None}
    if match.saved:
        match.claims.append(Claim(match.saved, corpus, match.kept_places))
        taken.update(match.claims[0].places)
    for saved in matching.saved:
        if saved is match.saved or not saved.corpus or len(taken) > len(corpus.files.shards):
            continue
        places = _places_by_path(corpus.files, saved, saved.corpus.config.summary, manifest)
        if saved.name and match.source.name not in ("", saved.name) and (other := matching.match_of(saved)):
            # Two names can read the same files, through other filters. Then each has a place of its own.
            places = [place if stays is None else None for place, stays in zip(places, other.kept_places)]
        places = [None if place in taken else place for place in places]
        if not taken.issuperset(places):
            match.claims.append(Claim(saved, corpus, places))
            taken.update(places)


def _places_by_path(
    files: FileList, saved: SavedSource, summary: FileSummary, manifest: Mapping[str, str]
) -> list[int | None]:
    root = files.summary["root"]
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
