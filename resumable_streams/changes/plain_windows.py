"""Sealing the windows of a state of format 1 or 2, so that later states may hold them."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import cast

from ..core.node import Node
from ..core.walk import walk
from ..ledger.route import route_named
from ..sources.base import Source
from ..sources.files.corpus import Corpus
from ..state.lane_snapshot import LaneSnapshot
from ..state.snapshot import Snapshot
from ..state.windows import HintedRestart, window_in
from ..storage.anchors import Anchor, Restart
from ..storage.background import Task
from ..storage.compression.sealing import sealed_restart
from ..storage.settings import Shard
from .leaves import leaves_of


def with_sealed_windows(snapshot: Snapshot, opened: Iterable[int]) -> Snapshot:
    """For the lanes that this process reads. It costs a request for each of their open gzip and zstd files."""
    lanes, tasks = dict(snapshot.lanes), {}
    own = lanes.keys() & opened
    for corpus, shard, place in (each for number in own for each in _begun_files(snapshot.plan.root, lanes[number])):
        restart = place.get("restart", {})
        if window_in(restart) and "sealed" not in restart.get("inner", restart):
            tasks[_name(restart)] = Task(partial(sealed_restart, restart, shard, corpus.reader.store))
    if not tasks:
        return snapshot
    sealed = {name: task.result() for name, task in tasks.items()}

    def change(restart: HintedRestart) -> HintedRestart:
        return cast(HintedRestart, sealed.get(_name(restart), restart))

    return replace(snapshot, lanes=lanes | {number: lanes[number].with_restarts(change) for number in own})


def _name(restart: Restart) -> tuple[str | None, int | None]:
    return window_in(restart), restart.get("out")


def _begun_files(root: Node, lane: LaneSnapshot) -> Iterator[tuple[Corpus, Shard, Anchor]]:
    for node, position, _, _ in walk(root, lane.position):
        if isinstance(node, Source) and (corpus := node.corpus):
            for anchor in (each for each in node.open_files(position) if "restart" in each["place"]):
                # The files may have moved to another root.
                fitting = (each for each in corpus.files.shards if anchor["file"].endswith(each.name))
                if shard := max(fitting, key=lambda each: len(each.name), default=None):
                    yield corpus, shard, anchor["place"]
    corpora = {leaf.branches: leaf.node.corpus for leaf in leaves_of(root)} if lane.carryover.assignments else {}
    for name, assignment in lane.carryover.assignments.items():
        if corpus := corpora.get(route_named(name).branches):
            yield from ((corpus, corpus.shard(each), each.place) for _, _, each in assignment.listed() if each.place)
