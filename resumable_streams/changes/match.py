"""Step 1 of a change: finding each saved source among the present ones, and each of its files among theirs."""

from collections import Counter
from collections.abc import Mapping
from itertools import groupby, takewhile
from operator import eq
from typing import cast

from ..core.config import Description
from ..core.node import Node, describe, nodes_in, saved_node
from ..core.plan import digest
from ..errors import DataChangedError
from ..sources.base import Pinned, Source, sources_in
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import SAME_FOLDER, FileList, FileSummary, listed_in
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from .matching import Claim, Match, Matching
from .rewritten import mark_by_open_files, mark_by_samples
from .sources import PlacedSource, SavedSource, placed_sources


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
            mark_by_samples(match)
    if checks_content:
        mark_by_open_files(matching, saved)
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
    scored, paired = [], _pair_by_name(matching, manifest)
    for new, match in enumerate(matching.matches):
        for old, saved in enumerate(matching.saved if match.saved is None else ()):
            if not saved.is_part and saved not in paired and (score := shared_data(match.source, saved, manifest)):
                has_its_name = bool(saved.name) and saved.name == match.source.name
                if has_its_name or _may_be_renamed(match.source, saved, score):
                    rank = (not (has_its_name and score > SAME_FOLDER), -score, not has_its_name, bool(saved.absent))
                    scored.append((*rank, -_likeness(match.source, saved), abs(new - old), new, old))
    for _, equals in groupby(sorted(scored), key=lambda each: each[:-3]):
        pairs = [(matching.matches[new], matching.saved[old]) for *_, new, old in equals]
        pairs = [(match, saved) for match, saved in pairs if match.saved is None and not matching.match_of(saved)]
        for match, saved in pairs:
            if match.saved is None and not matching.match_of(saved):
                match.saved, match.twin = saved, _twin(match, saved, pairs)
    for match in matching.matches:
        if match.saved is None:
            match.saved = _only_namesake(match.source, matching)


def _pair_by_name(matching: Matching, manifest: Mapping[str, str]) -> set[SavedSource]:
    """The usual case of a mix, so that hundreds of sources need not each be compared with all the others."""
    by_name = {each.name: each for each in matching.saved if each.name and not each.is_part}
    uses = Counter(each.name for each in (*matching.saved, *(match.source for match in matching.matches)))
    for match in matching.matches:
        saved = by_name.get(match.source.name)
        if saved and uses[saved.name] == 2 and shared_data(match.source, saved, manifest) > SAME_FOLDER:
            match.saved = saved
    return {match.saved for match in matching.matches if match.saved}


def _twin(match: Match, saved: SavedSource, equals: list[tuple[Match, SavedSource]]) -> PlacedSource | None:
    """It does not matter which of several sources is the match, where each gets its files' past by their paths."""
    for other, its_saved in equals:
        if other is match and its_saved is not saved:
            has_other_files = saved.corpus and its_saved.corpus and _digest_of(saved) != _digest_of(its_saved)
            if not (has_other_files or _are_one(saved, its_saved)):
                return its_saved
        elif other is not match and its_saved is saved:
            root = saved.corpus and saved.corpus.config.summary["root"]
            roots = [each.source.corpus and each.source.corpus.config.summary["root"] for each in (match, other)]
            has_its_files = root and all(each and (each.startswith(root) or root.startswith(each)) for each in roots)
            if not (has_its_files or _are_one(match.source, other.source)):
                return other.source
    return None


def _digest_of(source: PlacedSource) -> str | None:
    return source.corpus.config.summary["digest"] if source.corpus else None


def _are_one(one: PlacedSource, other: PlacedSource) -> bool:
    """Whether two sources of one plan are known to give the same rows, so that either may go on for the other."""
    shared = len(list(takewhile(bool, map(eq, one.path, other.path))))
    own_stages = [stage for each in (one, other) for stage in each.above[: max(0, len(each.above) - shared)]]
    nodes = [*nodes_in(one.node), *nodes_in(other.node)]
    if any(config.runs_function for config in (*own_stages, *(node.config for node in nodes))):
        return False
    return describe(one.node) == describe(other.node) and all(each.config.is_known for each in sources_in(one.node))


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
    own = (present.node.kind == saved.node.kind) + (present.node.selection == saved.node.selection)
    stages = sum(one.identity == other.identity for one, other in zip(present.above, saved.above))
    return 100 * own + stages  # `take` and `skip` weigh most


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
        raise DataChangedError(
            f"This state has no list of {summary['count']:,} files in {summary['root']}, so it is not known whether "
            f"files in {root} were read before. Pass manifest= what stream.manifest() gives for the old pipeline."
        )
    return files.places([each._replace(name=(summary["root"] + each.name).removeprefix(root)) for each in saved.shards])
