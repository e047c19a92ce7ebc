"""Reading a conversation from a row."""

import json
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np

from ...core.block import Row
from ...formats.values import MisfitError
from ..bad_rows import UnusableRowError
from .base import missing_column
from .turns import ASSISTANT, Message

MESSAGES = "messages"
PROMPT_AND_COMPLETION = ("prompt", "completion")
TOOLS, TEMPLATE_OPTIONS = "tools", "chat_template_kwargs"  # the names that TRL gives these columns
_WITH_WORDS = ("content", "tool_calls", "function_call", "reasoning_content", "reasoning", "thinking")
ChatColumn = str | tuple[str, str]
TrainOn = Literal["assistant", "last", "all"]


class Conversation(NamedTuple):
    columns: tuple[str, ...]
    """Those that the messages came from."""
    messages: list[Message]
    prompt_length: int
    """How many of the messages are a prompt, whose assistant turns are examples and get no loss."""
    options: Mapping[str, object]
    """For the template."""

    def learned(self, train_on: TrainOn) -> list[int]:
        """The indices of the messages that get a loss."""
        turns = [
            index
            for index, message in enumerate(self.messages)
            if index >= self.prompt_length and message["role"] == ASSISTANT and message.get("weight") != 0
        ]
        if not turns:
            roles = list(dict.fromkeys(message["role"] for message in self.messages[self.prompt_length :]))
            problem = f"no message with the role {ASSISTANT!r} is there to learn from. The roles are {roles}"
            raise UnusableRowError(self.columns[-1], problem)
        return turns[-1:] if train_on == "last" else turns


def columns_in(row: Mapping[str, object], column: ChatColumn) -> tuple[str, ...]:
    """A row without "messages" may have a prompt and a completion in their place."""
    if not isinstance(column, str):
        return column
    if column == MESSAGES and row.get(MESSAGES) is None and all(name in row for name in PROMPT_AND_COMPLETION):
        return PROMPT_AND_COMPLETION
    return (column,)


def conversation_in(row: Row, column: ChatColumn) -> Conversation:
    columns = columns_in(row if isinstance(row, Mapping) else {}, column)
    for name in columns:
        if not isinstance(row, Mapping) or name not in row:
            raise missing_column("tokenize_chat", name, row)
    if len(columns) == 1:
        return Conversation(columns, _messages(row, columns[0], None), 0, _options(row))
    prompt, completion = _messages(row, columns[0], "user"), _messages(row, columns[1], ASSISTANT)
    return Conversation(columns, prompt + completion, len(prompt), _options(row))


def _messages(row: Row, column: str, role_of_text: str | None) -> list[Message]:
    value = row[column]
    if isinstance(value, str) and role_of_text:
        return [{"role": role_of_text, "content": value}]
    if value is None or (isinstance(value, (list, tuple, np.ndarray)) and not len(value)):
        raise MisfitError(column, "the row has no messages")
    if not isinstance(value, (list, tuple, np.ndarray)) or not all(map(_is_message, value)):
        problem = f'tokenize_chat needs a list of dicts with "role" and "content", and this is {value!r:.100}'
        raise UnusableRowError(column, problem)
    # A table gives each message the keys of all, and templates ask whether a key is there.
    messages = [{key: item for key, item in message.items() if item is not None} for message in value]
    for index, message in enumerate(messages):
        if message["role"] in ("user", ASSISTANT) and message.keys().isdisjoint(_WITH_WORDS):
            raise UnusableRowError(column, f'message {index} has no "content", and only the keys {list(message)}')
    return list(messages)


def _is_message(value: object) -> bool:
    return isinstance(value, Mapping) and isinstance(value.get("role"), str)


def _options(row: Row) -> Mapping[str, object]:
    tools, options = _decoded(row, TOOLS), _decoded(row, TEMPLATE_OPTIONS) or {}
    if not isinstance(options, Mapping):
        raise UnusableRowError(TEMPLATE_OPTIONS, f"the template's options must be a dict, and are {options!r:.60}")
    given = {name: value for name, value in options.items() if value is not None}
    return {**given, TOOLS: tools} if tools else given  # Llama 3 writes its preamble about tools for an empty list too


def _decoded(row: Row, column: str) -> object:
    value = row.get(column)
    try:
        return json.loads(value) if isinstance(value, str) and value else value
    except ValueError as error:
        raise UnusableRowError(column, f"this text is no JSON ({error})") from None


def without_filled_keys(row: Row, columns: Collection[str]) -> Row:
    """A table of structs gives each tool call the arguments of all, with None for those that it did not have."""
    return {**row, **{name: _without_none(row[name]) for name in columns if name in row}} if columns else row


def _without_none(value: object) -> object:
    if isinstance(value, Mapping):
        return {key: _without_none(item) for key, item in value.items() if item is not None}
    return list(map(_without_none, value)) if isinstance(value, list) else value


def characters_in(value: object) -> int:
    if isinstance(value, str):
        return len(value)
    if isinstance(value, Mapping):
        return sum(map(characters_in, value.values()))
    return sum(map(characters_in, value)) if isinstance(value, Sequence) else 0
