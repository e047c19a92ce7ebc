"""The `repr` of a stream."""

from collections.abc import Iterator

from ..changes.sources import title_of
from ..changes.wording import call_of
from ..core.description import Description
from ..stages.mix.node import Mix
from ..stages.shard_by_row import ShardByRow


def summary_of(plan: Description, columns: list[str] | None, lanes: int | None) -> str:
    head = [f"columns: {columns or 'unknown'}", f"lanes: {lanes or 'ranks times workers'}"]
    return "\n".join(["ResumableStream(", *(f"    {line}" for line in [*head, *_lines(plan)]), ")"])


def _lines(node: Description) -> Iterator[str]:
    """The source, and then its stages in their order."""
    parents = node.get("from", [])
    if not parents:
        start, stop = node.get("rows", [0, None])
        selection = f", rows {start:,} to {'the end' if stop is None else format(stop, ',')}" if start or stop else ""
        yield title_of(node) + selection + (", shuffled" if "items" in node and "seed" in node else "")
    elif len(parents) == 1 and node["kind"] != Mix.kind:
        yield from _lines(parents[0])
        if node["kind"] != ShardByRow.kind:
            yield f".{call_of(node)}"
    else:
        yield f"{call_of(node)} of"
        for index, parent in enumerate(parents):
            yield f"    {_label(node, index)}: " + " ".join(line.strip() for line in _lines(parent))


def _label(node: Description, index: int) -> str:
    if node["kind"] != Mix.kind:
        return str(index)
    name, limit = node["names"][index], node["max_epochs"][index]
    weights = " then ".join(f"{weights.get(name, 0):g}" for _, weights in node["schedule"]["points"])
    return f"{name} (weight {weights}{f', max_epochs={limit}' if limit else ''})"
