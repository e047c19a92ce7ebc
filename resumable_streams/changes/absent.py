"""Keeping the remainder of a source that has left the plan, or of files that have left their source.

It stays in the lanes' states until the epoch ends, in case they return.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ..core.config import Fields
from ..core.node import describe
from ..errors import warn
from ..ledger.assignments import Absent, Assignment
from ..ledger.joining import joined
from ..ledger.slices import Slice
from ..ledger.unmet import Unmet
from ..sources.files.corpus import Corpus
from ..sources.files.file_list import FileList
from ..storage.settings import Shard
from .matching import Matching
from .remainder import Remainder, unmet_in
from .sources import SavedSource

_ALL = 1 << 62


class Departure(NamedTuple):
    source: Fields
    """As in a state's plan."""
    remainders: list[list[Remainder]]
    """For each of its leaves, the passes that were under way."""
    files: FileList | None = None
    """Those that have left, if the others stay."""

    def entry(self, name: str, copy: int, lane: int, lanes: int) -> Absent:
        """The part that one of `lanes` keeps."""

        def part(remainder: Remainder) -> Assignment:
            assignment = Assignment.of([remainder.slices[lane::lanes]], None, lambda each: each.hi == _ALL)
            hands = tuple(remainder.hands[lane::lanes])
            return assignment.but(number=remainder.number, hands=hands, unmet=remainder.unmet.text())

        assignments = [list(map(part, of_leaf)) for of_leaf in self.remainders]
        return Absent(source=self.source, assignments=assignments, copy=copy, name=name)


def remainders_in(entries: Sequence[Absent]) -> list[list[Remainder]]:
    """The reverse of `Departure.entry`."""

    def together(parts: tuple[Assignment, ...]) -> Remainder:
        slices = [slice_ for each in parts for slice_ in each.unread(_whole)]
        hands, number = [hand for each in parts for hand in each.hands], parts[0].number
        return Remainder(slices, number, hands=hands, unmet=unmet_in(parts[0], by_default=not number))

    return [list(map(together, zip(*of_leaf))) for of_leaf in zip(*(entry.assignments for entry in entries))]


def _whole(file: int) -> Slice:
    """Stands for all of a file whose size is not at hand."""
    return Slice(file=file, hi=_ALL)


def departure(
    saved: SavedSource, remainders: list[list[Remainder]], matching: Matching, *, knows_all_lanes: bool
) -> Departure | None:
    """What must be kept of a saved source. None if all of it is still in the plan."""
    if not saved.corpus and matching.match_of(saved):
        return None
    if not saved.is_listed and not saved.absent:
        warn(
            f"This state has no list of the files of {saved.title}, which is no longer a source, so it will start "
            "again if it returns. Pass manifest= what stream.manifest() gave with the state (loader.load does that)."
        )
        return None
    if not saved.corpus:
        return Departure(dict(describe(saved.node)), remainders)
    if matching.claims_on(saved):
        return _of_files(saved, saved.corpus, remainders[0], matching, knows_all_lanes)
    marked = [replace(each, slices=_whole_files_marked(each.slices, saved.shards)) for each in remainders[0]]
    return Departure({**saved.corpus.config.saved(), "facts": saved.corpus.lasting_facts}, [marked])


def _of_files(
    saved: SavedSource, corpus: Corpus, remainders: list[Remainder], matching: Matching, knows_all_lanes: bool
) -> Departure | None:
    shards = saved.shards or []
    gone = set(range(len(shards)))
    for match, claim in matching.claims_on(saved):
        names = {shard.name for shard in claim.present.files.shards}  # a rewritten file is not coming back
        known = match.earlier if match.saved is saved and match.earlier else shards
        gone -= {file for file, place in enumerate(claim.places) if place is not None or known[file].name in names}
    unread = [_whole_files_marked([part for part in each.slices if part.file in gone], shards) for each in remainders]
    if knows_all_lanes:  # a file that nobody has ever begun is the same as a new one
        whole = set.intersection(*({part.file for part in slices if part.hi == _ALL} for slices in unread))
        gone -= {file for file in whole if remainders[0].unmet.has(file)}
    if not gone:
        return None
    numbers = {file: number for number, file in enumerate(sorted(gone))}
    files = FileList(corpus.files.root, [shards[file]._replace(tag="") for file in numbers])
    left = replace(corpus, config=corpus.config.part(files), files=files, facts={"rules": corpus.reader.rules})
    renumbered = []
    for each, slices in zip(remainders, unread):
        own = [part.but(file=numbers[part.file]) for part in slices if part.file in gone]
        hands = saved.listed_corpus.renumbered(each.hands, numbers.get, left)
        unmet = Unmet(each.unmet.renumbered(gone, numbers.get))
        renumbered.append(replace(each, slices=own, hands=hands, unmet=unmet))
    return Departure({**left.config.saved(), "facts": left.facts}, [renumbered], files)


def _whole_files_marked(slices: list[Slice], shards: Sequence[Shard] | None) -> list[Slice]:
    if not shards:
        return slices
    return [
        _whole(each.file) if (each.lo, each.hi) == (0, shards[each.file].size) and each.is_untouched else each
        for each in joined(slices, lambda file: shards[file].size)
    ]
