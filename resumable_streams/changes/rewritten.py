"""Finding the files that have the saved name and size, and other content. They then count as new files."""

from collections.abc import Iterator, Mapping

from ..errors import DataChangedError
from ..ledger.route import route_named
from ..sources.base import open_files
from ..sources.files.samples import rewritten_files
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from ..storage.anchors import Mark
from ..storage.file import File
from .matching import Match, Matching
from .sources import SavedSource

_REWRITTEN = "rewritten"  # as a tag, it is no file's


def mark_by_samples(match: Match) -> None:
    """One odd sample is one rewritten file. With more, the files that were not sampled cannot be trusted either."""
    saved, corpus, earlier = match.saved, match.source.corpus, match.earlier
    if not (saved and saved.corpus and corpus and earlier):
        return
    samples = saved.corpus.facts.get("samples", ())
    rewritten = set(rewritten_files(samples, corpus, match.kept_places))
    if len(rewritten) > 1:
        sampled = {file for file, _ in samples}
        rewritten.update(file for file, shard in enumerate(earlier) if file not in sampled and not shard.tag)
    for file in rewritten:
        earlier[file] = earlier[file]._replace(tag=_REWRITTEN)


def mark_by_open_files(matching: Matching, snapshot: Snapshot) -> None:
    """Compare the bytes at the place in each begun file. All ranks must agree, so this takes every lane."""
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
                        earlier[:] = [each._replace(tag=_REWRITTEN) for each in earlier]
                    else:
                        earlier[file] = earlier[file]._replace(tag=_REWRITTEN)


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
