"""The `repr` of a stream."""

from collections.abc import Iterator

from ..core.description import Description
from ..stages.mix import Mix
from ..stages.shard_by_row import ShardByRow
from ..state.changes.sources import title_of
from ..state.changes.wording import call_of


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
        for name, parent in zip(node.get("names", range(len(parents))), parents):
            yield f"    {name}: " + " ".join(line.strip() for line in _lines(parent))
