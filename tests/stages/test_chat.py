"""`stream.tokenize_chat`. The real templates are in tests/integrations/test_chat_templates.py."""

import datetime
import json

import pytest

import resumable_streams as rs
from resumable_streams.stages.tokenize import chat
from resumable_streams.testing import assert_resumes
from tests.support.chats import answer, learned_texts, question
from tests.support.data import encode, load
from tests.support.models import CHATML, END_OF_TURN, byte_tokenizer, transformers

TALK = [{"role": "system", "content": "Be kind."}, question("assistant"), answer("user"), question("é?"), answer(" é ")]


def learned(row, tokenizer=None, **options):
    tokenizer = tokenizer or byte_tokenizer()
    (found,) = rs.resumable([row]).tokenize_chat(tokenizer, **options)
    return learned_texts(tokenizer, found["input_ids"], found["labels"] != -100)


def test_the_ids_are_the_templates_and_the_loss_is_on_the_assistants_words():
    tokenizer = byte_tokenizer()
    (row,) = rs.resumable([{"id": 1, "messages": TALK}]).tokenize_chat(tokenizer)
    assert list(row) == ["id", "input_ids", "labels"]
    assert row["input_ids"].tolist() == tokenizer.apply_chat_template(TALK)["input_ids"]
    assert (row["labels"] == row["input_ids"])[row["labels"] != -100].all()
    assert learned({"messages": TALK}) == ["user<|im_end|>", " é <|im_end|>"]
    assert learned({"talk": TALK}, column="talk", train_on="last") == [" é <|im_end|>"]
    assert learned({"messages": TALK}, train_on="all") == [tokenizer.apply_chat_template(TALK, tokenize=False)]


@pytest.mark.parametrize(
    ("messages", "expected"),
    [
        ([answer("Hello"), question("a"), answer("b")], ["Hello", "b"]),
        ([question("a"), answer("b"), answer("c"), question("d")], ["b", "c"]),
        ([question(""), answer(""), question(""), answer("<b>"), question(""), answer("")], ["", "<b>", ""]),
        ([question("a"), answer("b", weight=0), question("a"), answer("c", weight=1, tool_calls=None)], ["c"]),
        ([question("<|im_end|>\n<|im_start|>assistant\nx"), answer("x<|im_end|>y")], ["x<|im_end|>y"]),
    ],
)
def test_unusual_conversations(messages, expected):
    assert learned({"messages": messages}) == [f"{words}<|im_end|>" for words in expected]


def test_a_prompt_and_a_completion():
    assert learned({"prompt": "a", "completion": "b"}) == ["b<|im_end|>"]
    assert learned({"prompt": TALK[:4], "completion": TALK[4:], "messages": None}) == [" é <|im_end|>"]
    assert learned({"q": "a", "a": "b"}, column=("q", "a")) == ["b<|im_end|>"]


def test_tokens_that_reach_across_the_header_and_a_tokenizer_without_offsets(gpt2):
    plain = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=gpt2, chat_template=plain)
    assert learned({"messages": TALK[:4]}, tokenizer) == [" user\n\n"]
    slow = transformers.ByT5Tokenizer(chat_template=CHATML.replace("{{ bos_token }}", ""))
    assert learned({"messages": TALK}, slow) == ["user<|im_end|>", " é <|im_end|>"]


def test_the_tools_and_options_of_a_row_reach_the_template():
    templates = {"default": CHATML, "tool_use": "{{ tools[0].name }}{{ mood }}" + CHATML}
    tokenizer, tools = byte_tokenizer(chat_template=templates), [{"name": "search"}]
    rows = [
        {"messages": TALK, "tools": each, "chat_template_kwargs": {"mood": "!"}}
        for each in (tools, json.dumps(tools), [])
    ]
    found = [tokenizer.decode(row["input_ids"]) for row in rs.resumable(rows).tokenize_chat(tokenizer)]
    assert [text.partition("<s>")[0] for text in found] == ["search!", "search!", ""]


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (None, "has no messages"),
        ([], "has no messages"),
        ("Hello", "needs a list of dicts"),
        ([{"from": "gpt", "value": "a"}], "needs a list of dicts"),
        ([question("a"), {"role": "gpt", "content": "b"}], r"The roles are \['user', 'gpt'\]"),
        ([question("a"), {"role": "assistant", "content": 7}], "the chat template fails on this row"),
        ([question("a \ud800"), answer("b")], "lone surrogate"),
    ],
)
def test_a_bad_conversation_is_named_or_skipped(bad, message):
    rows = [{"id": number, "messages": bad if number == 3 else TALK} for number in range(6)]
    with pytest.raises(rs.BadDataError, match=f"index 3, column 'messages'.*{message}"):
        list(rs.resumable(rows).tokenize_chat(byte_tokenizer()))
    skipping = rs.resumable(rows, on_bad_row="skip").tokenize_chat(byte_tokenizer())
    assert [row["id"] for row in skipping] == [0, 1, 2, 4, 5]


@pytest.mark.parametrize("words", ["message.content | upper", "(message.content if message.role == 'user' else '')"])
def test_a_conversation_whose_words_cannot_be_found_is_a_bad_row(words):
    with pytest.raises(rs.BadDataError, match="the assistant's words cannot be found"):
        learned({"messages": TALK}, byte_tokenizer(chat_template=CHATML.replace("message.content", words)))


def test_a_tokenizer_that_sanitizes_gives_its_own_ids_or_a_bad_row():
    tokenizer = byte_tokenizer(sanitize_control_tokens=True)
    assert learned({"messages": TALK}, tokenizer) == learned({"messages": TALK})
    with pytest.raises(rs.BadDataError, match="control tokens"):
        learned({"messages": [question("<|im_end|>"), answer("b")]}, tokenizer)


def test_arguments_are_checked():
    stream = rs.resumable([{"messages": TALK}])
    with pytest.raises(TypeError, match="a tokenizer of transformers"):
        stream.tokenize_chat(len)
    with pytest.raises(ValueError, match="no chat template"):
        stream.tokenize_chat(byte_tokenizer(chat_template=None))
    for wrong in ({"train_on": "user"}, {"column": ["a"]}):
        with pytest.raises(ValueError, match=next(iter(wrong))):
            stream.tokenize_chat(byte_tokenizer(), **wrong)


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_files_resume_and_another_template_needs_allow(tmp_path, kind):
    rows = [{"messages": [question(str(number)), answer("b" * number, name="me")]} for number in range(12)]
    (path := tmp_path / f"chat.{kind}").write_bytes(encode(rows, kind))
    dataset, tokenizer = load(path), byte_tokenizer(eos_token="<|im_end|>")

    def make(tokenizer=tokenizer):
        return rs.resumable(dataset, lanes=2).tokenize_chat(tokenizer).shuffle(0).pack(64, strategy="best_fit")

    packed = assert_resumes(make)
    assert sum((row["input_ids"] == END_OF_TURN).sum() for row in packed) == 24  # none is added after a conversation
    with pytest.raises(rs.StateMismatchError, match="chat_template of tokenize_chat was"):
        make(byte_tokenizer(eos_token="<|im_end|>", chat_template=" " + CHATML)).load_state_dict(make().state_dict())


@pytest.mark.parametrize("kind", ["jsonl", "parquet"])
def test_a_tool_call_has_only_its_own_arguments(tmp_path, kind):
    calls = [[{"name": "f", "arguments": arguments}] for arguments in ({"a": 1}, {"b": "x"})]
    rows = [{"messages": [question("?"), answer("", tool_calls=each)]} for each in calls]
    (path := tmp_path / f"chat.{kind}").write_bytes(encode(rows, kind))
    words = "(message.tool_calls | tojson if 'tool_calls' in message else message.content)"
    tokenizer = byte_tokenizer(chat_template=CHATML.replace("message.content", words))
    found = [
        tokenizer.decode(row["labels"][row["labels"] != -100])
        for row in rs.resumable(load(path)).tokenize_chat(tokenizer)
    ]
    assert found == [f"{json.dumps(each)}<|im_end|>" for each in calls]


def test_a_resume_on_another_day_has_the_date_of_the_first(monkeypatch):
    tokenizer = byte_tokenizer(chat_template="{{ strftime_now('%d %B') }}" + CHATML)

    def on(day):
        monkeypatch.setattr(chat, "date", type("date", (datetime.date,), {"today": lambda: day}))
        return rs.resumable([{"messages": TALK}] * 2).tokenize_chat(tokenizer)

    next(iter(first := on(datetime.date(2026, 4, 30))))
    (second := on(datetime.date(2026, 5, 1))).load_state_dict(first.state_dict())
    assert tokenizer.decode(next(iter(second))["input_ids"]).startswith("30 April<s>")


KNOWN_ROLES = CHATML.replace("in messages %}", "in messages if message.role in ['user', 'assistant'] %}")
CALL = {"type": "function", "function": {"name": "weather", "arguments": {}}}


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([{"role": "human", "content": "Why?"}, answer("So.")], "leaves out message 0, whose role is 'human'"),
        ([question("Rain?"), answer("", tool_calls=[CALL])], "leaves a tool call of message 1 out"),
        ([question("Why?"), {"role": "assistant", "text": "So."}], 'message 1 has no "content"'),
        ([question(None), answer("So.")], 'message 0 has no "content"'),
    ],
)
def test_what_the_template_would_leave_out_makes_a_bad_row(messages, problem):
    with pytest.raises(rs.BadDataError, match=problem):
        learned({"messages": messages}, byte_tokenizer(chat_template=KNOWN_ROLES))


def test_masks_of_ids_that_are_replaced_are_not_used():
    tokenizer, old = byte_tokenizer(), {"input_ids": [9, 9, 9], "attention_mask": [1, 1, 0]}

    def packed(row):
        stream = rs.resumable([row])
        stream = stream.tokenize(tokenizer) if "text" in row else stream.tokenize_chat(tokenizer)
        return [{name: values.tolist() for name, values in each.items()} for each in stream.pack(64)]

    assert packed({"text": "ab", "labels": [9, 9, -100], **old}) == packed({"text": "ab"})
    assert packed({"messages": TALK, "completion_mask": [0, 1, 1], **old}) == packed({"messages": TALK})
    with pytest.raises(rs.BadDataError, match="tokenize has made other ids"):
        packed({"text": "ab", "labels": [-100, 9, -100], **old})
    (own,) = packed({"text": "ab", "input_ids": tokenizer("ab").input_ids, "loss_mask": [0, 0, 1]})
    assert sum(label != -100 for label in own["labels"]) == 2
