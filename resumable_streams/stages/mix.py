"""`interleave_datasets`. Every source is dealt to every lane, and the stopping strategy holds per lane."""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any, ClassVar

from ..core.block import START, Block, Cursor, Lane, Position
from ..core.node import Description, Move, Node, RestoreContext
from ..core.randomness import uniform
from ..errors import StateMismatchError
from ..state.changes.sources import match_sources

# "spent": has been read to its end once. "closed": gives no more rows.
_UNREAD = {"position": START, "lap": 0, "rows": 0, "spent": False, "closed": False}


@dataclass(frozen=True, kw_only=True, eq=False)
class Mix(Node):
    """Without `probabilities` or `by_size`, the sources take turns."""

    kind: ClassVar[str] = "interleave"

    strategy: str
    probabilities: tuple[float, ...] | None = None
    by_size: bool = False
    seed: int | None = None

    @property
    def in_turn(self) -> bool:
        return self.probabilities is None and not self.by_size

    @property
    def weights(self) -> list[float]:
        if self.by_size:
            return [float(parent.weight) for parent in self.parents]
        return list(self.probabilities or [1.0] * len(self.parents))

    def blocks(self, lane: Lane, anchor: Any) -> Iterator[Block]:
        anchor = anchor or {"draw": 0, "last": None, "sources": [_UNREAD] * len(self.parents)}
        return _Mixer(self, replace(lane, even=lane.even or not self.by_size), anchor).blocks()

    def shuffled(self, seed: int | None, streams: int) -> Node:
        # `datasets` replaces the mix's generator by the shuffle's, so its own seed is gone.
        return replace(self, parents=tuple(parent.shuffled(seed, streams) for parent in self.parents), seed=seed)

    def arguments(self) -> Description:
        return {"stopping_strategy": self.strategy, **({} if self.in_turn else {"seed": self.seed})}

    def metadata(self) -> Description:
        return {"weights": self.weights}

    def fit(self, saved: Description, context: RestoreContext) -> tuple[Node, Move]:
        self.compare(saved)
        match = match_sources(self, saved.get("from", []), context)
        earlier = [0.0 if old is None else saved["weights"][old] for old in match.saved_index]
        if earlier != self.weights and match.same_sources and not self.by_size and "weights" not in context.allow:
            raise StateMismatchError(
                f"The mixture's weights were {earlier} when this state was saved and are {self.weights} now. "
                'Restore them, or pass allow={"weights"} to load_state_dict to go on with these.'
            )

        def in_new_order(values: list[Any], added: Any) -> list[Any]:
            return [added if old is None else values[old] for old in match.saved_index]

        def move(position: Position) -> Position:
            if not (anchor := position["at"]):
                return position
            sources, disturbed = [], anchor.get("disturbed", False) or _reordered(match.saved_index, match.lost)
            for source, inner, changed in zip(in_new_order(anchor["sources"], _UNREAD), match.moves, match.changed):
                reopened = {"closed": False, "spent": False} if changed and source["closed"] else {}
                sources.append({**source, "position": inner(source["position"]), **reopened})
                disturbed |= bool(reopened)
            eras = [{**era, "weights": in_new_order(era["weights"], 0.0)} for era in anchor.get("earlier", [])]
            eras += [{"weights": earlier, "until": None}] if earlier != self.weights else []
            last = anchor["last"]
            while last in match.lost:
                last = last - 1 if last else None
            last = None if last is None else match.saved_index.index(last)
            extras = {name: value for name, value in (("earlier", eras), ("disturbed", disturbed)) if value}
            return {**position, "at": {"draw": anchor["draw"], "last": last, "sources": sources, **extras}}

        return replace(self, parents=match.parents, facts={}), move

    def explain(self, lanes: int) -> str | None:
        if lanes == 1 or self.by_size:
            return None
        return "interleave: lanes share a file that cannot be split by rows, so each may read two such files in full"


def _reordered(saved_index: list[int | None], lost: list[int]) -> bool:
    kept = [old for old in saved_index if old is not None]
    return bool(lost) or kept != sorted(kept)


class _Mixer:
    """One lane of a mix. Each row is a block, so a position never has to be rebuilt from the sources."""

    def __init__(self, mix: Mix, lane: Lane, anchor: dict[str, Any]) -> None:
        self.mix, self.lane, self.anchor = mix, lane, anchor
        self.draw, self.last, self.sources = anchor["draw"], anchor["last"], list(anchor["sources"])
        self.key = mix.key(lane, lane.index)
        self.cursors: dict[int, Cursor] = {}
        # Blocks in hand above this mix were drawn with earlier weights, which hold until those are rebuilt.
        # The positions share these records, so the draw at which they end shows in every later state.
        self.eras: list[dict[str, Any]] = anchor.get("earlier", [])
        self._choose_among_open()

    def blocks(self) -> Iterator[Block]:
        self.lane.rebuilding.disturbances += self.anchor.get("disturbed", False)
        self.lane.rebuilding.when_done(self._end_eras)
        for choice in self.choices:
            self._cursor(choice)  # starts their downloads together
        position = {"at": self.anchor}
        while (index := self._next_source()) is not None:
            cursor, source = self.cursors[index], self.sources[index]
            rows, origins = cursor.take(1)
            self.sources[index] = {**source, "position": cursor.position(), "rows": source["rows"] + 1}
            self.draw, self.last = self.draw + 1, index
            anchor = {"draw": self.draw, "last": index, "sources": self.sources.copy()}
            start, position = position, {"at": {**anchor, "earlier": self.eras} if self.eras else anchor}
            yield Block(rows, origins, start, position)

    def _end_eras(self) -> None:
        for era in self.eras:
            era["until"] = self.draw if era["until"] is None else era["until"]

    def _next_source(self) -> int | None:
        if self.eras and self.eras[0]["until"] is not None and self.eras[0]["until"] <= self.draw:
            self.eras = [era for era in self.eras if era["until"] is None or era["until"] > self.draw]
            self._choose_among_open()
        # As in `datasets`, a source counts as exhausted the moment its last row is out.
        if self.last in self.choices and not self._cursor(self.last).ready():
            self._ran_out(self.last)
        while self.choices:
            if self.mix.in_turn:
                place = 0 if self.last is None else bisect_right(self.choices, self.last) % len(self.choices)
            else:
                place = bisect_right(
                    self.bounds, uniform(self.key, self.draw) * self.bounds[-1], hi=len(self.bounds) - 1
                )
            if self._cursor(index := self.choices[place]).ready():
                return index
            self._ran_out(index)
        return None

    def _cursor(self, index: int) -> Cursor:
        if index not in self.cursors:
            source = self.sources[index]
            self.cursors[index] = self.mix.parents[index].cursor(self.lane.on_lap(source["lap"]), source["position"])
        return self.cursors[index]

    def _ran_out(self, index: int) -> None:
        source, position = self.sources[index], self.cursors.pop(index).position()
        if source["rows"] and self.mix.strategy == "all_exhausted":
            self.sources[index] = {**_UNREAD, "lap": source["lap"] + 1, "spent": True}
        else:
            # A share that is empty only because there are many lanes must not end the lane.
            spent = source["spent"] or bool(source["rows"]) or self.lane.count == 1
            self.sources[index] = {**source, "position": position, "spent": spent, "closed": True}
        self._choose_among_open()

    def _choose_among_open(self) -> None:
        weights = self.eras[0]["weights"] if self.eras else self.mix.weights
        weighted = [(index, source) for index, source in enumerate(self.sources) if weights[index] > 0]
        self.choices = [index for index, source in weighted if not source["closed"]]
        if self.mix.strategy == "first_exhausted":
            over = any(source["spent"] for _, source in weighted)
        else:
            over = all(source["spent"] or source["closed"] for _, source in weighted)
        self.choices = [] if over else self.choices
        self.bounds = list(accumulate(weights[index] for index in self.choices))
