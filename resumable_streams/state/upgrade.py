"""The door: a state of any format becomes the present types here, and nothing behind it asks for the format.

A run also keeps what it began with, which `Rules` and each stage's `Defaults` hold from here on.
"""

from dataclasses import replace

from ..core.node import Node, saved_node
from ..core.plan import Plan
from ..core.position import Position
from ..core.rules import Rules
from ..core.walk import walk
from ..sources.base import Source
from ..stages import version1, version2
from .lane_snapshot import LaneSnapshot
from .schema import State
from .snapshot import Snapshot


def saved_plan(state: State) -> Node:
    """The state's own nodes. They tell what its positions mean, and cannot read."""
    root = saved_node(state["plan"])
    if state["version"] == 1:
        root = version1.with_sizes_marked(root)
    if state["version"] <= 2:
        root = _with_encodings_marked(root, [lane["position"] for lane in state["lanes"].values()])
    return root


def _with_encodings_marked(root: Node, positions: list[Position]) -> Node:
    """These formats show another encoding than UTF-8 only in an open file, which is decoded without a codec."""
    transcoded = set()
    for node, position, _, _ in (visit for each in positions for visit in walk(root, each)):
        if isinstance(node, Source) and node.corpus:
            places = [each["place"] for each in node.open_files(position)]
            if any("codec" in place and place["codec"] is None for place in places):
                transcoded.add(node.corpus.config.summary["digest"])

    def marked(node: Node) -> Node:
        if isinstance(node, Source) and node.corpus and node.corpus.config.summary["digest"] in transcoded:
            return replace(node, config=node.config.but(transcoded=True))
        return replace(node, parents=tuple(map(marked, node.parents)))

    return marked(root) if transcoded else root


def has_windows_in_its_body(state: State) -> bool:
    return state["version"] == 1


def saved_snapshot(state: State) -> Snapshot:
    plan = Plan(
        saved_plan(state),
        state["features"],
        lanes=state["lane_count"],
        seed=state["seed"],
        seed_is_shared=True,
        rules={1: version1.RULES, 2: version2.RULES}.get(state.get("rules", 1), Rules()),
        began=state.get("began", 2),
        excluded=state.get("excluded"),
        weights=state.get("weights"),
    )
    lanes = {int(number): LaneSnapshot.of(lane) for number, lane in state["lanes"].items()}
    order = (state["turn"], state["rows"], state["batches"], state["finished"])
    return Snapshot(plan, state["world_size"], state["epoch"], lanes, *order)
