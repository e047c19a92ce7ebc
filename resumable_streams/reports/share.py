"""How much of its epoch a plan has given. Sources go by their bytes, and the stages above say what that means."""

import math
from collections.abc import Iterator, Sequence
from typing import cast

from ..core.description import Description, sources_of
from ..core.node import within
from ..ledger.counters import INNER_SOURCE, NONE, SOURCE
from ..ledger.route import Route
from ..stages.concat import Concat
from ..stages.interleave.node import Interleave
from ..stages.mix.node import Mix
from ..stages.mix.schedule import Schedule
from ..stages.repeat import Repeat
from ..stages.select import Select
from ..stages.shard_by_row import ShardByRow
from ..stages.take_in_order import TakeInOrder
from ..stages.zip import Zip
from ..state.counts import Counts, Measure, key_at


def size_of(node: Description) -> int:
    """The bytes of its files and the items of its map-style data."""
    return sum(map(_size_of_source, sources_of(node)))


def _size_of_source(source: Description) -> int:
    if "files" in source:
        return cast(int, source.get("facts", {}).get("bytes", source["files"]["bytes"]))
    first, last = source["rows"]
    start, stop = within((0, source["items"]), first or 0, last)
    return (stop or 0) - start


class Shares:
    def __init__(self, counts: Counts, lanes: int, *, is_over: bool) -> None:
        self._counts, self._lanes = counts, lanes
        self._has_run_out = is_over and not any(measure == "numbered" for measure, _, _ in counts.measures)
        """Whether the stream has ended, and not through a `take`."""
        self.epochs: dict[str, float] = {}
        """Of each named source, once `of` has come to it."""

    def _get(self, measure: Measure, route: Route) -> float:
        return self._counts.measures.get(key_at(measure, route), 0.0)

    def given(self, name: str) -> tuple[float, float]:
        """A named source's rows and tokens."""
        counters = self._counts.counters
        return counters.get(SOURCE + name) or counters.get(INNER_SOURCE + name, NONE)

    def of(self, node: Description, route: Route) -> float:
        """The share of the node's present pass. In `route`, only the number of laps counts."""
        parents = node.get("from", [])
        if not parents:
            return self._of_source(node, route)
        match node["kind"]:
            case Mix.kind:
                return self._of_mix(node, route)
            case Interleave.kind:
                return self._of_interleave(node, route)
            case Concat.kind | Zip.kind:
                shares = [self.of(parent, route.into(index)) for index, parent in enumerate(parents)]
                return _mean(shares, list(map(size_of, parents)))
            case Repeat.kind:
                passes, times = self._passes(parents[0], route), node["num_times"]
                return min(1.0, passes) if times is None else passes / max(1, times)
            case Select.kind if "rows" in node.get("facts", {}):  # it reads the head of its source, and then the rest
                return (self._get("read", route.into(0).into(0)) + self._get("read", route.into(1))) / max(
                    1, size_of(node)
                )
            case Select.kind:
                by_rows = self._get("numbered", route.into(0)) / (node["rows"][1] or math.inf)
                return max(by_rows, self.of(parents[0], route.into(0)))
            case TakeInOrder.kind:
                return max(self._get("numbered", route) / max(1, node["count"]), self.of(parents[0], route.into(0)))
            case kind:
                return self.of(parents[0], route.into(0) if kind == ShardByRow.kind else route)

    def _of_source(self, source: Description, route: Route) -> float:
        size, (start, stop) = size_of(source), source.get("rows", [0, None])
        share = self._get("read", route) / size if size else 1.0
        return share if stop is None else max(share, self._get("rows", route) / max(1, stop - (start or 0)))

    def _passes(self, node: Description, route: Route) -> float:
        return self._get("lap", route.on_lap(0)) / self._lanes + self.of(node, route.on_lap(0))

    def _passes_of_sources(self, node: Description, route: Route) -> list[float]:
        return [self._passes(parent, route.into(index)) for index, parent in enumerate(node["from"])]

    def _of_interleave(self, node: Description, route: Route) -> float:
        passes, weights = self._passes_of_sources(node, route), node["weights"]
        drawn = [each for each, weight in zip(passes, weights) if weight]
        if node["stopping_strategy"] != "all_exhausted_without_replacement":
            return (max if node["stopping_strategy"] == "first_exhausted" else min)(drawn, default=1.0)
        if not node.get("by_size"):  # else the weights are the sources' rows
            rows = [self._rows_in(parent, route.into(index).on_lap(0)) for index, parent in enumerate(node["from"])]
            weights = [size if weight else 0 for size, weight in zip(_filled_in(rows, node["from"]), weights)]
        return _mean(passes, weights)

    def _rows_in(self, node: Description, route: Route) -> float | None:
        """In one pass, going by the bytes of those that were read."""
        read = sum(self._below("read", route)) - sum(self._below("read_before", route))
        return sum(self._below("rows", route)) * size_of(node) / read if read > 0 else None

    def _below(self, measure: Measure, route: Route) -> Iterator[float]:
        for (name, branches, _), value in self._counts.measures.items():
            if name == measure and branches[: len(route.branches)] == route.branches:
                yield value

    def _of_mix(self, node: Description, route: Route) -> float:
        names, passes, parents = node["names"], self._passes_of_sources(node, route), node["from"]
        schedule = Schedule.of(node["schedule"])
        if self._has_run_out:  # a position after a source's last row need not show that it is the last
            final = schedule.last_shares
            ended = zip(names, passes, node["max_epochs"])
            passes = [max(round(done), most) if most and name in final else done for name, done, most in ended]
        self.epochs |= zip(names, map(float, passes))
        given = [self.given(name)[node["by"] == "tokens"] for name in names]
        sizes = _filled_in([units / done if units and done else None for units, done in zip(given, passes)], parents)
        limits = {name: size * most if most else math.inf for name, size, most in zip(names, sizes, node["max_epochs"])}
        in_all = sum(schedule.drawn(limits).values())
        if in_all == math.inf:  # there is no end, so this is the share of the data that has come at least once
            return _mean([min(1.0, each) for each in passes], list(map(size_of, parents)))
        return sum(size * done for size, done in zip(sizes, passes)) / in_all if in_all else 1.0


def _filled_in(sizes: Sequence[float | None], nodes: Sequence[Description]) -> list[float]:
    """An unknown size is taken to have the others' ratio to its bytes."""
    known = [(size, size_of(node)) for size, node in zip(sizes, nodes) if size]
    ratio = sum(size for size, _ in known) / max(1, sum(size for _, size in known)) if known else 1.0
    return [size or ratio * size_of(node) for size, node in zip(sizes, nodes)]


def _mean(values: Sequence[float], weights: Sequence[float]) -> float:
    return sum(value * weight for value, weight in zip(values, weights)) / sum(weights) if any(weights) else 1.0
