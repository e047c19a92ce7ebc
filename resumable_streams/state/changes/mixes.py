"""Going on with other weights, or after sources have left or joined a mix or a concatenation."""

from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import TypedDict, cast

from ...core.block import Block
from ...core.branches import BranchesResolved
from ...core.description import Description
from ...core.lane import Lane
from ...core.position import START, Position
from ...errors import StateMismatchError
from ...stages.concat import Concat, ConcatAnchor
from ...stages.mix import UNREAD, Mix, MixAnchor, Mixer, size_of
from .. import version1
from .context import Fitted, RestoreContext
from .sources import Matching


class Era(TypedDict):
    """Earlier weights. Blocks in hand above the mix were drawn with them, so they hold until those are rebuilt."""

    weights: list[float]
    until: int | None
    """The draw at which they end; None until the rebuilding has reached it."""


class ChangedMixAnchor(MixAnchor, total=False):
    earlier: list[Era]
    disturbed: bool


@dataclass(frozen=True, kw_only=True, eq=False)
class LoadedMix(Mix):
    """A mix whose anchors may hold earlier weights."""

    def mixer(self, lane: Lane, anchor: MixAnchor) -> Mixer:
        changed = "earlier" in anchor or "disturbed" in anchor
        return _ChangedMixer(self, lane, cast(ChangedMixAnchor, anchor)) if changed else Mixer(self, lane, anchor)


class _ChangedMixer(Mixer):
    def __init__(self, mix: Mix, lane: Lane, anchor: ChangedMixAnchor) -> None:
        super().__init__(mix, lane, anchor)
        # All positions share these records, so the draw at which they end shows in every later state.
        self._eras, self._disturbed = anchor.get("earlier", []), anchor.get("disturbed", False)
        self.use_weights(self._eras[0]["weights"] if self._eras else mix.weights)

    def anchor(self) -> MixAnchor:
        anchor = cast(ChangedMixAnchor, super().anchor())
        if self._eras:
            anchor["earlier"] = self._eras
        return anchor

    def blocks(self) -> Iterator[Block]:
        self.lane.rebuilding.disturbances += self._disturbed
        self.lane.rebuilding.when_done(self._end_eras)
        yield from super().blocks()

    def _end_eras(self) -> None:
        for era in self._eras:
            era["until"] = self.draw if era["until"] is None else era["until"]

    def next_source(self) -> int | None:
        if self._eras and self._eras[0]["until"] is not None and self._eras[0]["until"] <= self.draw:
            self._eras = [era for era in self._eras if era["until"] is None or era["until"] > self.draw]
            self.use_weights(self._eras[0]["weights"] if self._eras else self.mix.weights)
        return super().next_source()


def fit_mix(mix: Mix, saved: Description, match: Matching, context: RestoreContext) -> Fitted:
    earlier = match.in_new_order(saved["weights"], 0.0)
    resolved, parents = match.resolved, match.parents
    if mix.by_size:  # a source keeps the size that the epoch began with
        parents = tuple(parent.resolve(context.lanes) for parent in parents)
        measure = size_of if context.rules.draws_by_rows_left else version1.size_of
        resolved = resolved | BranchesResolved(rows=[size or measure(each) for size, each in zip(earlier, parents)])
    settings = {field.name: getattr(mix, field.name) for field in fields(mix)}
    loaded = LoadedMix(**{**settings, "parents": parents, "resolved": resolved})
    if earlier != loaded.weights and match.same_sources and not mix.by_size and "weights" not in context.allow:
        raise StateMismatchError(
            f"The mixture's weights were {earlier} when this state was saved and are {mix.weights} now. "
            'Restore them, or pass allow={"weights"} to load_state_dict to go on with these.'
        )

    def move(position: Position) -> Position:
        if not (anchor := cast(ChangedMixAnchor | None, position["at"])):
            return position
        sources, disturbed = [], anchor.get("disturbed", False) or match.reordered
        for source, inner, changed in zip(match.in_new_order(anchor["sources"], UNREAD), match.moves, match.changed):
            source = source.copy()
            source["position"] = inner(source["position"])
            if changed and source["closed"]:
                source["closed"] = source["spent"] = False
                disturbed = True
            sources.append(source)
        eras = [Era(weights=match.in_new_order(e["weights"], 0.0), until=e["until"]) for e in anchor.get("earlier", [])]
        eras += [Era(weights=earlier, until=None)] if earlier != loaded.weights else []
        last = anchor["last"]
        while last in match.lost:
            last = last - 1 if last else None
        last = None if last is None else match.saved_index.index(last)
        moved = ChangedMixAnchor(draw=anchor["draw"], last=last, sources=sources)
        if eras:
            moved["earlier"] = eras
        if disturbed:
            moved["disturbed"] = True
        return {**position, "at": moved}

    return loaded, move


def fit_concat(concat: Concat, match: Matching) -> Fitted:
    def move(position: Position) -> Position:
        if not (anchor := cast(ConcatAnchor | None, position["at"])):
            return position
        todo = [None if old is None or old in match.lost else match.saved_index.index(old) for old in anchor["todo"]]
        again = [new for new, old in enumerate(match.saved_index) if old is None or match.changed[new]]
        if again := [new for new in again if new not in todo]:
            todo += [None, *again]
        sources = [inner(each) for inner, each in zip(match.moves, match.in_new_order(anchor["sources"], START))]
        return {**position, "at": ConcatAnchor(todo=todo, sources=sources)}

    return replace(concat, parents=match.parents, resolved=match.resolved), move
