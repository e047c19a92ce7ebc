"""Finding the assistant's turns in the text that a chat template makes of a conversation.

Most templates do not mark them. Nor is a conversation's text a prefix of its continuation's: Qwen 3 drops the reasoning
of earlier turns, and Mistral moves the system prompt to the last one. So a marker goes into the last word of each
message, which shows where that message lies in the text. From there on, the text agrees with that of a shorter
conversation: up to the turn's first word with the prompt for that turn, and up to its end with one that ends in it.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from .encoders import Span

Message = Mapping[str, object]
Render = Callable[[Sequence[Message], bool], str]
"""Gives the text of some messages, with or without the prompt for the assistant's next turn."""

ASSISTANT = "assistant"
_SYSTEM = ("system", "developer")
_MARKER = re.compile(r"zqJx(\d+)xJqz")  # letters, which no template escapes
_TAG = r"<[^<>\s]*>|\[/?[A-Z_]+\]"
_PIECE = re.compile(rf"{_TAG}|\w+|.", re.DOTALL)
_NEXT_TAG = re.compile(rf"\s*(?:{_TAG})")
_ENDING = re.compile(rf"(?:\s|{_TAG}|/\w+)*\Z")  # templates look for endings such as </tool_response> and /nothink
_LONGEST_ENDING = 64
_QUESTION, _WORDS = "zqJxQUESTION", "zqJxWORDS"
_USER: Message = {"role": "user", "content": _QUESTION}
_ANSWER: Message = {"role": ASSISTANT, "content": _WORDS}


class TurnNotFoundError(Exception):
    """The message says why."""


class Habits(NamedTuple):
    """Of a template."""

    has_generation_prompt: bool
    closes_turns: bool
    """If not, as in GLM, a turn ends with the token that opens the next."""
    closes_last_turn_otherwise: bool
    """As gpt-oss does, with <|return|> in place of <|end|>."""
    unasked_prompt: str
    """The header of a next turn, if every text ends with it, as in an early template of Llama 3.1."""


def habits_of(render: Render, template: str) -> Habits:
    before, _, last = render([_USER, _ANSWER], False).rpartition(_WORDS)
    earlier = render([_USER, _ANSWER, _USER], False).rpartition(_WORDS)[2]
    header = _NEXT_TAG.sub("", before.rpartition(_QUESTION)[2], count=1)
    return Habits(
        has_generation_prompt="add_generation_prompt" in template,
        closes_turns=bool(last.strip()),
        closes_last_turn_otherwise=not _shared_length(last.lstrip(), earlier.lstrip()),
        unasked_prompt=header if header.strip() and last.endswith(header) else "",
    )


class Turns:
    """The `text` of a conversation, and the characters that each assistant message gives the model to say."""

    def __init__(self, messages: Sequence[Message], render: Render, habits: Habits) -> None:
        self._messages, self._render, self._habits = messages, render, habits
        self.text = render(messages, False)
        self._marked = [self._with_markers(index) for index in range(len(messages))]
        bare, self._places = _without_markers(render(self._marked, False))
        """By marker: 2 * index for a message's content, and 1 more for its last tool call."""
        if bare != self.text:
            raise TurnNotFoundError("the template does not copy the words of the messages as they are")

    def check_questions(self) -> None:
        """A template passes over a role that it does not know, and the model would learn to answer nothing."""
        for index, message in enumerate(self._messages):
            is_question = message["role"] not in (ASSISTANT, *_SYSTEM)
            has_marker = self._marked[index].get("content") != message.get("content")
            if is_question and has_marker and 2 * index not in self._places:
                raise TurnNotFoundError(f"the template leaves out message {index}, whose role is {message['role']!r}")

    def spans_of(self, index: int) -> list[Span]:
        """From after the header through the end-of-turn token. That is one span, unless a tool's answer lies inside."""
        message, before = self._marked[index], self._before(index)
        start, words = self._start(index, before), self._places.get(2 * index)
        if words is None and not message.get("tool_calls") and _has_answer(self._messages[index]):
            raise TurnNotFoundError(f"the template leaves the words of message {index} out")
        if message.get("tool_calls") != self._messages[index].get("tool_calls") and 2 * index + 1 not in self._places:
            raise TurnNotFoundError(f"the template leaves a tool call of message {index} out")
        if words is not None and message.get("tool_calls") and self._others_within(index, start, words):
            # Gemma 4 writes the calls, the tools' answers, and only then the words that came with the calls.
            spans = [(start, self._stop([*before, {**message, "content": ""}])), self._span_of_words(index, words)]
        else:
            spans = [(start, self._stop([*before, message]))]
        for place in (self._places[marker] for marker in (2 * index, 2 * index + 1) if marker in self._places):
            if not any(start <= place <= stop for start, stop in spans):
                raise TurnNotFoundError(f"the words of message {index} lie outside its turn")
        for start, stop in spans:
            if start >= stop:
                raise TurnNotFoundError(f"the template leaves message {index} out")
            if self._others_within(index, start, stop):
                raise TurnNotFoundError(f"the template puts another message inside the turn of message {index}")
        return spans

    def _others_within(self, index: int, start: int, stop: int) -> bool:
        return any(start < place < stop for marker, place in self._places.items() if marker // 2 != index)

    def _span_of_words(self, index: int, place: int) -> Span:
        head, _, ending = _text_of(self._marked[index]["content"]).strip().rpartition(_marker(2 * index))
        if not self.text.startswith(head + ending, place - len(head)):
            raise TurnNotFoundError(f"the template does not copy the words of message {index} as they are")
        tag = _NEXT_TAG.match(self.text, place + len(ending))
        return place - len(head), tag.end() if tag and self._ends_turn(tag[0]) else place + len(ending)

    def _ends_turn(self, tag: str) -> bool:
        return self._render([_USER, _ANSWER], False).rstrip().endswith(tag.strip())

    def _is_assistant(self, index: int) -> bool:
        return 0 <= index < len(self._messages) and self._messages[index]["role"] == ASSISTANT

    def _with_markers(self, index: int) -> Message:
        message = dict(self._messages[index])
        if message["role"] in _SYSTEM and not self._is_assistant(index + 1):
            return message  # templates edit these, and no turn starts there
        message["content"] = _marked_content(message.get("content"), _marker(2 * index))
        if message["content"] is None:
            del message["content"]
        if isinstance(calls := message.get("tool_calls"), list) and calls:
            message["tool_calls"] = [*calls[:-1], _marked_call(calls[-1], _marker(2 * index + 1))]
        return message

    def _before(self, index: int) -> list[Message]:
        """The opening, and the exchange before the message. With all of them, the work would grow with the square."""
        opening = next(each for each in range(index + 1) if self._is_assistant(each))
        start = index
        while start > opening and not self._is_assistant(start - 1):
            start -= 1
        while start > opening and self._is_assistant(start - 1):
            start -= 1
        if not any(marker in self._places for marker in range(2 * start, 2 * index)):
            start = opening  # nothing would show which exchange it is
        return [*self._marked[:opening], *self._marked[start:index]]

    def _start(self, index: int, before: list[Message]) -> int:
        if before and self._habits.has_generation_prompt:
            prompt = self._render(before, True)
        else:
            prompt = self._render([*before, _ANSWER], False).rpartition(_WORDS)[0]
        start, rest = self._agreement(prompt)
        # A prompt can end in an empty reasoning block that the text lacks. But the messages before it must be there.
        if rest and before and rest > len(prompt) - _shared_length(prompt, self._render(before, False)):
            raise TurnNotFoundError(f"the template writes what comes before message {index} in two ways")
        return start

    def _stop(self, through: list[Message]) -> int:
        """Where the turn of the last of these messages ends."""
        stop, rest = self._agreement(self._render(through, False).removesuffix(self._habits.unasked_prompt))
        if not self._habits.closes_turns or (rest and self._habits.closes_last_turn_otherwise):
            tag = _NEXT_TAG.match(self.text, stop)
            return tag.end() if tag else stop
        while stop and self.text[stop - 1].isspace():  # a model stops before the line break after its last token
            stop -= 1
        return stop

    def _agreement(self, shorter: str) -> tuple[int, int]:
        """Up to where the text agrees with `shorter` after their last common marker, and how much of that is left."""
        shorter, places = _without_markers(shorter)
        common = [(place, self._places[marker]) for marker, place in places.items() if marker in self._places]
        there, here = max(common, default=(0, 0))
        count = _shared_length(shorter[there:], self.text[here : here + len(shorter) - there + _LONGEST_ENDING])
        return here + count, len(shorter) - there - count


def _marker(number: int) -> str:
    return f"zqJx{number}xJqz"


def _marked_content(content: object, marker: str) -> object:
    if isinstance(content, str):
        ending = _ENDING.search(content, max(0, len(content) - _LONGEST_ENDING))
        place = ending.start() if ending else 0
        return content[:place] + marker + content[place:] if place else content
    if isinstance(content, list):
        for index, part in reversed(list(enumerate(content))):
            if isinstance(part, Mapping) and isinstance(part.get("text"), str):
                marked = {**part, "text": _marked_content(part["text"], marker)}
                return [*content[:index], marked, *content[index + 1 :]]
    return content


def _text_of(content: object) -> str:
    if isinstance(content, list):
        return "".join(part.get("text") or "" for part in content if isinstance(part, Mapping))
    return content if isinstance(content, str) else ""


def _has_answer(message: Message) -> bool:
    """Whether it has words beyond its reasoning, which a template may drop."""
    answer = _text_of(message.get("content")).rpartition("</think>")[2]
    return _marked_content(answer, _WORDS) != answer


def _marked_call(call: object, marker: str) -> object:
    if isinstance(call, Mapping) and call.get("function"):
        return {**call, "function": _marked_call(call["function"], marker)}
    if isinstance(call, Mapping) and isinstance(call.get("name"), str):
        return {**call, "name": call["name"] + marker}
    return call


def _without_markers(marked: str) -> tuple[str, dict[int, int]]:
    """The text, and the first place of each marker in it."""
    parts, places, length = _MARKER.split(marked), dict[int, int](), 0
    for text, number in zip(parts[::2], parts[1::2]):
        length += len(text)
        places.setdefault(int(number), length)
    return "".join(parts[::2]), places


def _shared_length(one: str, other: str) -> int:
    """In whole words and tags: `<|end|>` and `<|endoftext|>` share nothing."""
    if other.startswith(one):
        return len(one)
    length = 0
    for piece, twin in zip(_PIECE.finditer(one), _PIECE.finditer(other)):
        if piece[0] != twin[0]:
            break
        length = piece.end()
    return length
