"""`stream.tokenize_chat`."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property, partial
from typing import Protocol, get_args

import numpy as np

from ...core.block import Row
from ...core.node import Node
from ...core.plan import digest
from ...formats.values import MisfitError
from ..bad_rows import UnusableRowError
from ..marks import ATTENTION_MASK, IGNORED_LABEL, LABELS, LOSS_MASKS
from .base import TOKENS, Tokenize, TokenizeConfig, check_unicode, encoder_for
from .conversations import (
    ChatColumn,
    Conversation,
    TrainOn,
    characters_in,
    columns_in,
    conversation_in,
    without_filled_keys,
)
from .encoders import Ids, Span
from .turns import Habits, Message, TurnNotFoundError, Turns, habits_of

_TODAY = re.compile(r"""strftime_now\(\s*(["'])([^"'\\]*)\1\s*\)""")  # how a template asks for the date


class ChatTokenizer(Protocol):
    chat_template: str | Mapping[str, str]
    """Some tokenizers have a second template, for conversations with tools."""

    def apply_chat_template(self, conversation: Sequence[Message], **options: object) -> object: ...


def tokenize_chat(
    parent: Node, tokenizer: ChatTokenizer, column: ChatColumn, train_on: TrainOn, engine: bool
) -> "TokenizeChat":
    if not hasattr(tokenizer, "apply_chat_template") or not hasattr(tokenizer, "get_vocab"):
        raise TypeError(f"tokenize_chat takes a tokenizer of transformers. Got a {type(tokenizer).__name__}.")
    if not tokenizer.chat_template:
        raise ValueError(
            "This tokenizer has no chat template. Load that of the instruct model, or set tokenizer.chat_template."
        )
    is_pair = isinstance(column, (tuple, list)) and len(column) == 2 and all(isinstance(each, str) for each in column)
    if not (isinstance(column, str) or is_pair):
        raise ValueError(f'column must be a name, or two as in ("prompt", "completion"), and is {column!r:.60}.')
    if train_on not in get_args(TrainOn):
        raise ValueError(f'train_on must be "assistant", "last" or "all", and is {train_on!r:.60}.')
    encoder, saved_column = encoder_for(tokenizer, engine), column if isinstance(column, str) else list(column)
    template = digest(tokenizer.chat_template)
    return TokenizeChat(
        config=TokenizeConfig(
            saved_column,
            encoder.digest(False),
            chat_template=template,
            train_on=train_on,
            definition=encoder.definition,
        ),
        parents=(parent,),
        encoder=encoder,
        tokenizer=tokenizer,
        template=tokenizer.chat_template,
        column=column if isinstance(column, str) else (column[0], column[1]),
        train_on=train_on,
    )


@dataclass(frozen=True, kw_only=True, eq=False)
class TokenizeChat(Tokenize):
    tokenizer: ChatTokenizer
    template: str | Mapping[str, str]
    """As it was when the stage was added. TRL sets another on the tokenizer."""
    column: ChatColumn
    train_on: TrainOn
    struct_columns: tuple[str, ...] = ()
    """Those whose dicts have fixed keys, as in Parquet."""

    def convert(self, rows: list[Row]) -> list[Row]:
        conversations = [conversation_in(without_filled_keys(row, self.struct_columns), self.column) for row in rows]
        column = conversations[0].columns[-1]
        with self.failures_as_bad_rows(column, "the chat template"):
            texts, spans = map(list, zip(*map(self._text_and_spans, conversations)))
        check_unicode(column, texts)
        with self.failures_as_bad_rows(column, self.encoder.name):
            encoded = self.encoder.with_spans(texts, spans)
        return [self._row(row, each, *found) for row, each, found in zip(rows, conversations, encoded)]

    def _text_and_spans(self, conversation: Conversation) -> tuple[str, list[Span]]:
        render = partial(self._render, conversation.options)
        if self.train_on == "all":
            return render(conversation.messages, False), []
        learned = conversation.learned(self.train_on)
        try:
            turns = Turns(conversation.messages, render, self._habits)
            turns.check_questions()
            return turns.text, [span for index in learned for span in turns.spans_of(index)]
        except TurnNotFoundError as error:
            problem = f"the assistant's words cannot be found, since {error}"
            raise UnusableRowError(conversation.columns[-1], problem) from None

    def _row(self, row: Row, conversation: Conversation, ids: Ids, spans: list[Span]) -> Row:
        if getattr(self.tokenizer, "sanitize_control_tokens", False):
            own = self._apply(conversation.options, conversation.messages, tokenize=True, return_dict=False)
            if own != list(ids):
                raise MisfitError(conversation.columns[-1], "the messages hold control tokens of the template as text")
        tokens = self.as_array(ids)
        labels = tokens.copy() if self.train_on == "all" else np.full_like(tokens, IGNORED_LABEL)
        for start, stop in spans:
            labels[start:stop] = tokens[start:stop]
        stale = (ATTENTION_MASK, *LOSS_MASKS) if TOKENS in row else ()  # they were for the ids that are replaced
        others = {name: value for name, value in row.items() if name not in conversation.columns + stale}
        return {**others, TOKENS: tokens, LABELS: labels}

    def _render(self, options: Mapping[str, object], messages: Sequence[Message], prompts: bool) -> str:
        return str(self._apply(options, messages, tokenize=False, add_generation_prompt=prompts))

    def _apply(self, options: Mapping[str, object], messages: Sequence[Message], **how: object) -> object:
        templates = self._templates
        template = templates["tool_use" if "tools" in options and "tool_use" in templates else "default"]
        return self.tokenizer.apply_chat_template(list(messages), **{**options, "chat_template": template, **how})

    @cached_property
    def _templates(self) -> Mapping[str, str]:
        templates = {"default": self.template} if isinstance(self.template, str) else self.template
        if not self.facts:
            return templates
        day = date.fromisoformat(str(self.facts["date"]))
        return {name: _TODAY.sub(lambda call: repr(day.strftime(call[2])), text) for name, text in templates.items()}

    @cached_property
    def _habits(self) -> Habits:
        return habits_of(partial(self._render, {}), str(self.template))

    @property
    def blank_tokens(self) -> frozenset[int]:
        return frozenset(token for text in ("\n", "\n\n", " ") for token in self.encoder.ids_of(text))

    def characters_in(self, row: Row) -> int:
        if not isinstance(row, Mapping):
            return 0
        return sum(characters_in(row.get(name)) for name in columns_in(row, self.column))

    def resolve(self, lanes: int) -> Node:
        """Some templates write today's date. A run keeps that of its first day, or a resume would give other tokens."""
        node = super().resolve(lanes)
        if self.facts is not None or not any(map(_TODAY.search, self._templates.values())):
            return node
        return replace(node, facts={"date": date.today().isoformat()})
