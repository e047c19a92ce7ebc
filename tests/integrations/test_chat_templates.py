"""The chat templates that TRL ships. Many have a twin, such as qwen3_training.jinja, that marks the assistant's turns.

`pytest -m heavy -s tests/integrations/test_chat_templates.py` prints how many masks agree.
"""

import re
from collections import Counter
from importlib.resources import files

import pytest

import resumable_streams as rs
from tests.support.chats import answer, learned_texts, question
from tests.support.models import byte_tokenizer

pytestmark = pytest.mark.heavy


def call(name, city):
    return {"type": "function", "id": f"abcd{name}", "function": {"name": name, "arguments": {"city": city}}}


def result(name, words):
    return {"role": "tool", "name": name, "tool_call_id": f"abcd{name}", "content": words}


CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Looks it up.", "parameters": CITY}}
    for name in ("get_1", "get_2")
]
# A word that begins with "Say" is the assistant's, and one with "Hear" is not.
CONVERSATIONS = {
    "one turn": [question("Hear1?"), answer("Say1.")],
    "a system prompt": [
        {"role": "system", "content": "Hear0."},
        *(question("Hear1?"), answer("Say1."), question("Hear2?"), answer("Say2 <b>x</b>")),
        *(question("Hear3"), answer("Say3 é")),
    ],
    "reasoning": [
        *(question("Hear1?"), answer("Say1.", reasoning_content="Say2")),
        *(question("Hear2?"), answer("Say3", reasoning_content="Say4")),
    ],
    "reasoning in the text": [
        *(question("Hear1?"), answer("<think>\nSay1\n</think>\n\nSay2.")),
        *(question("Hear2?"), answer("<think>\nSay3\n</think>\n\nSay4")),
    ],
    "a tool call": [
        *(question("Hear1?"), answer("", tool_calls=[call("get_1", "Say1")]), result("get_1", "Hear2")),
        *(answer("Say2."), question("Hear3?"), answer("Say3")),
    ],
    "tool calls with words": [
        *(question("Hear1?"), answer("Say1", tool_calls=[call("get_1", "Say2"), call("get_2", "Say3")])),
        *(result("get_1", "Hear2"), result("get_2", "Hear3"), answer("", tool_calls=[call("get_1", "Say4")])),
    ],
}
MUST_WORK = "llama3|qwen2_5|qwen3|gemma$|gemma3|gemma4$|mistral|phi|smollm"
# Where the two masks differ, it is in these tags alone. docs/chat.md explains each case.
OTHER_TAGS = {
    "deepseekv4": "</think>",
    "nemotron_3": "<think>",
    "diffusion_gemma": r"<\|turn>model",
    "gemma4_v10": r"<\|channel>thought",
    "laguna": r"<think>.*?</think>",
}


def squeezed(texts):
    return "".join("".join(texts).split())


def outcome(tokenizer, path, messages):
    tools = TOOLS if any("tool_calls" in message for message in messages) else None
    tokenizer.chat_template = path.read_text()
    try:
        ids = tokenizer.apply_chat_template(messages, tools=tools)["input_ids"]
    except Exception:
        return "the template refuses the conversation"
    try:
        (row,) = rs.resumable([{"messages": messages, "tools": tools}]).tokenize_chat(tokenizer)
    except rs.BadDataError as error:
        if tools and "tool_calls" not in tokenizer.chat_template:
            assert re.search("leaves (a tool call|out message|the words)", str(error)), path.name
            return "the template has no tool calls"
        assert not re.match(MUST_WORK, path.stem), path.name
        return "a bad row"
    ours = squeezed(learned_texts(tokenizer, row["input_ids"], row["labels"] != -100))
    assert row["input_ids"].tolist() == ids, path.name
    assert re.findall(r"Say\d|Hear\d", ours) == re.findall(r"Say\d", tokenizer.decode(ids)), path.name
    twin = path.with_name(f"{path.stem}_training.jinja")
    if not twin.exists():
        return "no twin"
    marked = tokenizer.apply_chat_template(
        messages, tools=tools, chat_template=twin.read_text(), return_assistant_tokens_mask=True
    )
    if marked["input_ids"] != ids:
        return "the twin renders otherwise"
    theirs = squeezed(learned_texts(tokenizer, ids, marked["assistant_masks"]))
    if ours == theirs:
        return "agrees"
    family = next((name for name in OTHER_TAGS if path.stem.startswith(name)), None)
    assert family or not re.match(MUST_WORK, path.stem), (path.name, ours, theirs)
    if family:
        assert re.sub(OTHER_TAGS[family], "", ours) == re.sub(OTHER_TAGS[family], "", theirs), path.name
    return f"differs: {family or path.stem}"


def test_our_mask_of_a_plain_template_is_that_of_its_marked_twin():
    paths = sorted(path for path in (files("trl") / "chat_templates").iterdir() if path.suffix == ".jinja")
    tokenizer, plain = byte_tokenizer(), [path for path in paths if not path.stem.endswith("_training")]
    found = {
        (path.stem, name): outcome(tokenizer, path, each) for path in plain for name, each in CONVERSATIONS.items()
    }
    counts = Counter(found.values())
    print(len(plain), "templates:", dict(counts), [key for key, value in found.items() if value == "a bad row"])
    for family in MUST_WORK.split("|"):
        assert "agrees" in {value for (stem, _), value in found.items() if re.match(family, stem)}, family
    assert counts["agrees"] > 5 * sum(count for name, count in counts.items() if name.startswith("differs"))
