"""`rs.mix`: named sources, drawn so that their rows or tokens keep to a schedule of weights."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar, TypedDict, cast

from ...core.block import Block, Row, resume
from ...core.lane import Lane
from ...core.node import Node, nodes_in
from ...core.position import START, Position
from ...core.progress import Reached, mean
from ...core.sample import Sample
from ...core.shuffling import MemoryPart
from ...core.size import Size
from ...ledger.counters import INNER_SOURCE, SOURCE
from ...randomness import key_of
from ...sources.base import corpora_in
from ...storage.background import Task
from ..laps import epochs_in
from ..mixture import Mixture
from ..tokenize.base import Tokenize
from .config import MixConfig
from .memory import BUDGET, parts_of
from .mixer import AT_ONCE, MixAnchor, Mixer
from .schedule import Schedule, SteeredSchedule
from .source import MixSource, SourceAnchor, Unit, check_source, tokens_in

_BLOCK_TOKENS = 1 << 15
_RARE = 1e-4  # a source with a smaller share is not due in a run's first minutes


class MixFacts(TypedDict, total=False):
    parts: list[MemoryPart]
    """Of a lane's memory, if the sources ask for more than it has. Later weights leave them as they are."""
    waits: bool
    """Whether a source is first opened when it is due."""


@dataclass(frozen=True, kw_only=True, eq=False)
class Mix(Mixture):
    counts: ClassVar[bool] = True

    config: MixConfig
    is_inner: bool = False
    """Whether it is part of a source of another mix."""
    memory: MemoryPart = BUDGET

    @property
    def found(self) -> MixFacts:
        return cast(MixFacts, self.facts or {})

    @property
    def parent_names(self) -> Sequence[str]:
        return self.config.names

    @cached_property
    def schedule(self) -> Schedule:
        return Schedule.of(self.config.schedule)

    @property
    def unit(self) -> Unit:
        return Unit(self.config.by, self.config.column)

    @property
    def depends_on_values(self) -> bool:
        return self.config.by == "tokens"

    def open(self, lane: Lane, position: Position) -> Iterator[Block]:
        anchor = cast(MixAnchor | None, position["at"]) or self._first_anchor(lane)
        sources = [self._source(index, lane, each) for index, each in enumerate(anchor["sources"])]
        # A resume tokenizes the used part of one block again.
        most_tokens = _BLOCK_TOKENS if any(isinstance(each, Tokenize) for each in nodes_in(self)) else math.inf
        schedule = SteeredSchedule(self.schedule, self.config.names, lane.switches)
        return resume(Mixer(schedule, sources, lane.count, anchor, most_tokens).blocks(lane.probe), position, lane)

    def _first_anchor(self, lane: Lane) -> MixAnchor:
        count = 0.0 if self.is_inner else lane.carryover.scheduled
        sources = [
            SourceAnchor(position=START, lap=place["lap"], closed=False, ahead=0.0, has_given=False)
            for place in self.first_places(lane)
        ]
        for source in sources if self.found.get("waits") else ():
            source["waits"] = True
        return MixAnchor(count=count, since=count, sources=sources)

    def _source(self, index: int, lane: Lane, anchor: SourceAnchor) -> MixSource:
        name, below = self.config.names[index], self.lane_for(index, lane)
        counter = (INNER_SOURCE if self.is_inner else SOURCE) + name
        node, limit, is_among_many = self.parents[index], self.config.max_epochs[index], len(self.parents) > AT_ONCE
        return MixSource(
            name, node, self.unit, limit, counter, below, anchor, is_among_many=is_among_many, tapes=lane.tapes
        )

    def lane_for(self, index: int, lane: Lane) -> Lane:
        # Also in a run that began with format 1, or a lane with an empty share of a source would lose that source.
        lane = replace(lane, even=True, rules=replace(lane.rules, rotates_shares=True))
        lane = replace(lane, switches=(), probe=None, tapes=None)
        return lane.on_branch(index, key_of(self.config.names[index]))

    def most_laps(self, index: int) -> float | None:
        return self.config.max_epochs[index]

    def size(self, of_parents: Sequence[Size]) -> Size:
        last, sources = self.schedule.last_shares, zip(self.config.names, of_parents, self.config.max_epochs)
        is_endless = any(last.get(name) and (limit is None or size.is_endless) for name, size, limit in sources)
        return super().size(of_parents)._replace(is_endless=is_endless)

    def sampled(self, of_parents: Sequence[Sample]) -> Sample:
        def units_in(row: Row) -> float:
            return tokens_in(row, self.config.column) if self.config.by == "tokens" else 1

        names, limits = self.config.names, {}
        for name, sample, most in zip(names, of_parents, self.config.max_epochs):
            limits[name] = math.inf if most is None or sample.is_endless else most * sample.total(units_in).value
        drawn = self.schedule.drawn(limits)
        is_endless = math.inf in drawn.values()
        amounts = self.schedule.at(0) if is_endless else drawn
        resized = [sample.resized(amounts.get(name, 0), units_in) for name, sample in zip(names, of_parents)]
        return replace(Sample.mixed(resized), is_endless=is_endless)

    def within_memory(self, part: MemoryPart) -> Node:
        return replace(self, memory=part)

    def resolve(self, lanes: int) -> Node:
        facts, parents = self._first_facts() if self.facts is None else self.found, self.parents
        if "parts" in facts:
            parents = tuple(parent.within_memory(MemoryPart(*part)) for parent, part in zip(parents, facts["parts"]))
        parents, shares = _resolved(parents, lanes), self.schedule.at(0)
        for name, parent in zip(self.config.names, parents if self.facts is None else ()):
            if shares.get(name, 0) < _RARE:  # else its fault could show weeks into the run
                check_source(name, parent, self.unit)
        return replace(self, parents=parents, facts=facts)

    def _first_facts(self) -> MixFacts:
        facts = MixFacts(waits=True) if len(self.parents) > AT_ONCE else MixFacts()
        shares = [self.schedule.at(count) for count in self.schedule.points]
        weights = [max(each.get(name, 0) for each in shares) for name in self.config.names]
        if parts := parts_of(self.parents, weights, self.memory):
            facts["parts"] = parts
        return facts

    def after_change(self, saved: Node, *, present_rules: bool) -> Node:
        return replace(self, facts=saved.facts)

    def share(self, reached: Reached) -> float:
        names, most_passes = self.config.names, self.config.max_epochs
        passes = list(map(epochs_in, reached.passes(self), most_passes))
        if reached.has_run_out:  # a position after a source's last row need not show that it is the last
            final, sources = self.schedule.last_shares, zip(names, passes, most_passes)
            passes = [max(math.floor(done), most) if most and name in final else done for name, done, most in sources]
        reached.epochs.update(zip(names, map(float, passes)))
        given = [reached.given(name)[self.config.by == "tokens"] for name in names]
        sizes = self.filled_in([units / done if units and done else None for units, done in zip(given, passes)])
        limits = {name: size * most if most else math.inf for name, size, most in zip(names, sizes, most_passes)}
        in_all = sum(self.schedule.drawn(limits).values())
        if in_all == math.inf:  # there is no end, so this is the share of the data that has come at least once
            return mean([min(1.0, each) for each in passes], [parent.data_size for parent in self.parents])
        return sum(size * done for size, done in zip(sizes, passes)) / in_all if in_all else 1.0

    def parent_label(self, index: int) -> str:
        name, limit = self.config.names[index], self.config.max_epochs[index]
        weights = " then ".join(f"{weights.get(name, 0):g}" for weights in self.schedule.points.values())
        return f"{name} (weight {weights}{f', max_epochs={limit}' if limit else ''})"

    def explain(self, lanes: int) -> str | None:
        opens = "when it is due" if len(self.parents) > AT_ONCE else "that has weight"
        return f"mix of {', '.join(self.config.names)} by {self.unit.by}: a resume opens each source {opens}"


def _resolved(sources: Sequence[Node], lanes: int) -> tuple[Node, ...]:
    """Side by side, since each takes a few requests. But one that may call a user's function stays on this thread."""
    jobs = []
    for source in sources:
        job: Callable[[], Node] = partial(source.resolve, lanes)
        is_plain = all(
            len(node.links) <= 1 and not any(link.numbers_rows for link in node.links) for node in nodes_in(source)
        )
        is_remote = any("://" in corpus.files.root for corpus in corpora_in(source))
        jobs.append(Task(job, decodes=True).result if is_plain and is_remote else job)
    return tuple(job() for job in jobs)


def refuse_schedules(node: Node, place: str) -> None:
    if any(isinstance(each, Mix) and len(each.schedule.points) > 1 for each in nodes_in(node)):
        raise ValueError(
            f"A Schedule follows the count of the whole job, so its mix cannot go into {place}. Put the schedule on "
            "the outermost mix, and repeat its sources with max_epochs."
        )
