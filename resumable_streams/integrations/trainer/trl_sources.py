"""The sources of a mix under TRL, which decides how to prepare all rows by looking at the first."""

from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Literal

from ...core.block import Row
from ...core.lane import Lane
from ...core.node import Node
from ...errors import ResumableError
from ...formats.values import MisfitError
from ...stages.pack.base import is_packed
from ...stages.tokenize.base import TOKENS
from ...stages.tokenize.conversations import MESSAGES, PROMPT_AND_COMPLETION, conversation_in
from ...stream.mix_sources import each_source, has_mix, heads_of_sources

Format = Literal["packed", "tokens", "text", "messages", "ShareGPT", "prompts as text", "prompts as messages"]
_MOST_ROWS_READ = 1000  # of a source, to find one that the stages above the mix keep


def formats_in(root: Node) -> dict[str, Format]:
    """By source of a mix, the format in which its first row reaches the top. Empty without a mix."""
    formats: dict[str, Format] = {}
    for name, source in heads_of_sources(root, _MOST_ROWS_READ).items():
        if is_packed(source):
            formats[name] = "packed"
        elif (row := _first_row(source)) is not None:
            formats[name] = _format_of(row)
    return formats


def each_prepared(node: Node, prepare: Callable[[Node], Node], formats: Mapping[str, Format]) -> Node:
    """`node`, with `prepare` applied to each source of its mix."""

    def prepared(part: Node) -> Node:
        if has_mix(part) and len(set(formats_in(part).values())) != 1:
            raise ResumableError(
                f"The sources of this mix have different formats, {dict(formats)}, so TRL must prepare each by itself. "
                f"It cannot, since a {part.kind} stage comes after the mix. Apply that stage to each source."
            )
        return prepare(part)

    return each_source(node, prepared)


def checked_rows(text_column: str, needs_an_answer: bool, rows: list[Row]) -> list[Row]:
    """TRL's own maps would fail on these without saying where, and could not pass them."""
    for row in rows:
        columns = next((each for each in (PROMPT_AND_COMPLETION, (MESSAGES,), (text_column,)) if each[0] in row), ())
        for name in columns:
            if name in row and row[name] is None:
                raise MisfitError(name, "TRL needs a text or messages, and this is None")
        if needs_an_answer and columns == (MESSAGES,):
            conversation_in(row, MESSAGES).learned("assistant")
    return rows


def _first_row(node: Node) -> Row | None:
    with closing(Lane()) as lane:
        return next(iter(node.resolve(1).cursor(lane).take(1).rows), None)


def _format_of(row: Row) -> Format:
    """In the order in which TRL looks."""
    if TOKENS in row:
        return "tokens"
    if isinstance(row.get("conversations"), list):
        return "ShareGPT"
    if "prompt" in row:
        return "prompts as messages" if isinstance(row["prompt"], list) else "prompts as text"
    return "messages" if isinstance(row.get("messages"), list) else "text"
