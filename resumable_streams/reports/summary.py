"""The `repr` of a stream."""

from collections.abc import Iterator

from ..core.node import Node, described


def summary_of(root: Node, columns: list[str] | None, lanes: int | None) -> str:
    head = [f"columns: {columns or 'unknown'}", f"lanes: {lanes or 'ranks times workers'}"]
    return "\n".join(["ResumableStream(", *(f"    {line}" for line in [*head, *_lines(root)]), ")"])


def _lines(node: Node) -> Iterator[str]:
    """The source, and then its stages in their order."""
    node = described(node)
    if not node.parents:
        yield node.config.call
    elif len(node.parents) == 1 and not node.parent_names:
        yield from _lines(node.parents[0])
        if node.config.as_written(above=()):
            yield f".{node.config.call}"
    else:
        yield f"{node.config.call} of"
        for index, parent in enumerate(node.parents):
            yield f"    {node.parent_label(index)}: " + " ".join(line.strip() for line in _lines(parent))
