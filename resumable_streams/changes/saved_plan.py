"""The nodes of a saved plan, built from its description so that its lanes' positions can be read."""

from dataclasses import dataclass, replace
from typing import Any

from ..core.description import Description
from ..core.node import Node, walk
from ..core.rules import Rules
from ..formats.base import Reader
from ..sources.base import Divisible
from ..sources.files.file_list import FileList
from ..sources.files.node import Files
from ..sources.files.span_reader import GONE
from ..sources.indexed import Indexed
from ..stages.concat import Concat
from ..stages.convert import Convert
from ..stages.interleave.node import Interleave
from ..stages.map import Map
from ..stages.mix.node import Mix
from ..stages.mix.schedule import Schedule
from ..stages.mix.source import Unit
from ..stages.mixture import Mixture
from ..stages.repeat import Repeat
from ..stages.select import Select
from ..stages.shard_by_row import FixedRows, ShardByRow
from ..stages.shuffle import Shuffle
from ..stages.take_in_order import TakeInOrder
from ..stages.tokenize.base import Tokenize
from ..storage.settings import Shard, Store
from ..storage.stream import codec_by_name
from .matching import Matching
from .sources import Path, SavedSource, counts_rows, described, node_at, under
from .wording import arguments_of, mixes_by_size


def with_saved_facts(node: Node, saved: Description, rules: Rules, epoch: int) -> Node:
    """`node`, which is what `saved` describes, with all that the saved one had found out by reading."""
    node, conversions = described(node)
    parents = tuple(with_saved_facts(each, old, rules, epoch) for each, old in zip(node.parents, saved.get("from", [])))
    return under(conversions, _with_inferred(replace(node, parents=parents), saved, rules, epoch))


def _with_inferred(node: Node, saved: Description, rules: Rules, epoch: int) -> Node:
    facts: dict[str, Any] = dict(saved.get("facts", {}))
    if "history" in facts and facts["history"]["epoch"] != epoch:
        del facts["history"]
    if isinstance(node, Interleave) and node.by_size:
        facts["rows"] = saved["weights"]
    return replace(node, resolved=facts)


@dataclass(frozen=True, kw_only=True, eq=False)
class Unknown(Map):
    """Stands for a stage whose function is gone. Its positions can be followed, but it cannot be run."""

    stands_for: str


class Untokenized(Convert):
    """Stands for `tokenize`, whose positions are its parent's."""


def _reader_that_left(saved: Description) -> Reader:
    """It knows only how the files were divided among the lanes."""
    inferred: Any = saved.get("facts", {}).get("format", {})
    is_json_lines = saved["format"] == "jsonl" and inferred.get("by_line", True)
    can_split = saved["format"] in ("parquet", "text") or inferred.get("file_format", is_json_lines)

    class Left(Reader):
        name = saved["format"]
        seeks = name not in ("replay", "iterable")
        offsets_are_bytes = name in ("jsonl", "text")
        binary = name in ("parquet", "arrow", "webdataset")

        def splits(self, shard: Shard) -> bool:
            return can_split and not (self.offsets_are_bytes and codec_by_name(shard.name))

    return Left(store=Store())


class SavedPlan:
    """Has the present functions, files and readers wherever they are known to be the saved ones."""

    def __init__(
        self, plan: Description, present: Node, matching: Matching, rules: Rules, epoch: int, *, same_functions: bool
    ) -> None:
        self._present, self._matching, self._rules, self._epoch = present, matching, rules, epoch
        self._same_functions = same_functions
        self._sources = {source.path: source for source in matching.in_plan}
        self._cannot_run: set[int] = set()
        self._twins: dict[Path, Path] = {}
        for source in matching.in_plan:
            if same_functions and (match := matching.match_of(source)):
                for depth in range(len(source.path) + 1):
                    self._twins[source.path[:depth]] = match.source.path[:depth]
        self.root = self._node(plan, (), None)

    def can_run(self, node: Node) -> bool:
        """Whether `node` gives the rows that it gave in the saved run, as long as it meets no file that is gone."""
        below = list(walk(node))
        if any(isinstance(each, (Unknown, Untokenized)) or id(each) in self._cannot_run for each in below):
            return False
        # A description does not have the casts and decoders, which can skip rows too.
        skips = any(isinstance(each, Files) and each.reader.skip_bad for each in below)
        is_source = isinstance(node, Divisible)
        return self._same_functions or is_source or not skips

    def _node(self, saved: Description, path: Path, inside: SavedSource | None) -> Node:
        """`inside` is the stage that counts rows, if the node is at or below one that has left."""
        source = self._sources.get(path)
        match = source and self._matching.match_of(source)
        twin, conversions = node_at(self._present, self._twins[path]) if path in self._twins else (None, [])
        if match and counts_rows(saved):
            return under(conversions, with_saved_facts(match.node, saved, self._rules, self._epoch))
        inside = inside or (source if counts_rows(saved) else None)
        parents = tuple(self._node(each, (*path, index), inside) for index, each in enumerate(saved.get("from", [])))
        if "files" in saved:
            node: Node = self._files(saved, inside or source)
        elif twin and not isinstance(twin, Mixture):
            node = replace(twin, parents=parents)
        else:
            node = _stage(saved, parents)
        node = _with_inferred(node, saved, self._rules, self._epoch)
        if not parents and not match:
            self._cannot_run.add(id(node))
        return under(conversions, node)

    def _files(self, saved: Description, source: SavedSource | None) -> Files:
        arguments: dict[str, Any] = arguments_of(saved)
        shards = [each._replace(recipe=GONE) for each in (source and source.shards) or []]
        reader = _reader_that_left(saved)
        for match, claim in reversed(self._matching.claims_on(source)) if source else ():
            assert isinstance(match.node, Files)
            reader = match.node.reader
            for file, place in enumerate(claim.places):
                shards[file] = shards[file] if place is None else match.node.files.shards[place]
        return Files(
            files=FileList(saved["files"]["root"], shards),
            reader=reader,
            rows=tuple(arguments.get("rows", (0, None))),
            shuffle="seed" in arguments,
            seed=arguments.get("seed"),
            streams=arguments.get("streams", 1),
        )


def _stage(saved: Description, parents: tuple[Node, ...]) -> Node:
    """The node without any function of the user's."""
    given: dict[str, Any] = arguments_of(saved)
    match saved["kind"]:
        case Indexed.kind:
            order: dict[str, Any] = {"shuffle": "seed" in given, "seed": given.get("seed")}
            return Indexed(dataset=range(given["items"]), items=given["items"], rows=tuple(given["rows"]), **order)
        case Shuffle.kind:
            streams = given["max_buffer_input_shards"]
            return Shuffle(parents=parents, seed=given["seed"], size=given["buffer_size"], streams=streams)
        case Interleave.kind:
            by_size = mixes_by_size(saved)
            weights = tuple(saved["weights"]) if "seed" in given and not by_size else None
            strategy, seed = given["stopping_strategy"], given.get("seed")
            return Interleave(parents=parents, strategy=strategy, seed=seed, probabilities=weights, by_size=by_size)
        case Mix.kind:
            return Mix(
                parents=parents,
                names=tuple(saved["names"]),
                schedule=Schedule.of(saved["schedule"]),
                unit=Unit(given["by"], given["column"]),
                max_epochs=tuple(saved["max_epochs"]),
            )
        case Tokenize.kind:
            return Untokenized(parents=parents, transform=list)
        case Concat.kind:
            return Concat(parents=parents)
        case Repeat.kind:
            return Repeat(parents=parents, times=given["num_times"])
        case TakeInOrder.kind:
            return TakeInOrder(parents=parents, count=given["count"])
        case ShardByRow.kind:
            return (FixedRows if counts_rows(saved) else ShardByRow)(parents=parents, reason="")
        case Select.kind:
            return Select(parents=parents, start=given["rows"][0], stop=given["rows"][1])
        case Convert.kind:
            return Convert(parents=parents, transform=list, columns=given["change"])
        case Map.kind if not given.get("batched"):
            return Map(parents=parents, function=_same, size=given["batch_size"])
        case kind:
            return Unknown(parents=parents, function=_same, size=1, batched=True, stands_for=kind)


def _same(row: object) -> object:
    return row
