"""The engine gives the ids of the user's tokenizer, or is not used, or stops the run."""

import json
import pickle
from functools import cache
from itertools import islice, pairwise

import numpy as np
import pytest

import resumable_streams as rs
from resumable_streams.stages.tokenize import accelerator, engine, pieces
from resumable_streams.stages.tokenize.definition import PATTERNS
from tests.support.data import library_text
from tests.support.hard_strings import hard_strings

tokenizers = pytest.importorskip("tokenizers")
pytest.importorskip(engine.NAME)
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, processors, trainers  # noqa: E402
from tokenizers.pre_tokenizers import ByteLevel, Digits, Sequence, Split, Whitespace  # noqa: E402

BYTES, WORDS = ByteLevel(add_prefix_space=False, use_regex=False), ByteLevel(add_prefix_space=False)
SPLITS = {
    "gpt2": WORDS,
    "SmolLM": Sequence([Digits(individual_digits=True), WORDS]),
    **{name: Sequence([Split(Regex(pattern), "isolated"), BYTES]) for name, pattern in PATTERNS.items()},
}
ADDED = [
    AddedToken("<s>", special=True, normalized=False),
    AddedToken("</s>", special=True, normalized=True),
    AddedToken("<mask>", special=True, lstrip=True),
    AddedToken("<end>", special=True, rstrip=True),
    AddedToken("the cat", normalized=False),
]
SPACES = [*ADDED[:2], AddedToken("  "), AddedToken("   ")]  # as in GPT-NeoX
HARD = hard_strings(1500, [token.content for token in ADDED], longest_run=1000)
TEXTS = [library_text()[start : start + 1500] for start in range(0, 150_000, 1500)]


@cache
def model_file():
    """Its merges reach over the ends of words, so a text that is split in another place gets other ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = BYTES
    trainer = trainers.BpeTrainer(vocab_size=3000, initial_alphabet=ByteLevel.alphabet(), max_token_length=8)
    tokenizer.train_from_iterator([text[:200] for text in HARD + TEXTS], trainer)
    return tokenizer.to_str()


def tokenizer_of(split="gpt2", normalizer=None, ignore_merges=False, added=ADDED):
    file = json.loads(model_file())
    file["model"]["ignore_merges"] = ignore_merges
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.pre_tokenizer, tokenizer.normalizer = SPLITS.get(split, split), normalizer
    tokenizer.add_tokens(added)
    return tokenizer


@pytest.fixture
def calls(monkeypatch):
    """The texts of each call of the engine, which is there from a tokenizer's second batch on."""
    made, load, start = [], engine.load, accelerator.Accelerator._start_loading

    def watched(*arguments):
        encode = load(*arguments)
        return lambda texts: made.append(texts) or encode(texts)

    monkeypatch.setattr(engine, "load", watched)
    monkeypatch.setattr(accelerator, "WORTH_LOADING", 0)
    monkeypatch.setattr(accelerator, "_accelerators", {})
    monkeypatch.setattr(accelerator.Accelerator, "_start_loading", lambda *each: (start(*each), each[0].wait()))
    return made


def stream_of(texts):
    return rs.resumable([{"text": text} for text in texts])


def ids_in(stream):
    return [row["input_ids"].tolist() for row in stream]


def own_ids(tokenizer, texts):
    return [each.ids for each in tokenizer.encode_batch_fast(texts)]


@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.parametrize("is_other", [False, True], ids=["plain", "NFC and more"])
@pytest.mark.parametrize("splits_special_tokens", [False, True])
def test_each_kind_that_it_is_used_for_gives_the_same_ids(calls, split, is_other, splits_special_tokens):
    tokenizer = tokenizer_of(split, normalizers.NFC() if is_other else None, is_other, ADDED if is_other else SPACES)
    tokenizer.encode_special_tokens = splits_special_tokens
    stream = stream_of(TEXTS + HARD).tokenize(tokenizer)
    assert "tokenize by fastokens" in stream.explain()
    assert ids_in(stream) == own_ids(tokenizer, TEXTS + HARD)
    assert sum(map(len, calls)) == len(TEXTS + HARD) - 1


def test_gpt2_gives_the_same_ids(calls, gpt2):
    texts = TEXTS + hard_strings(1000, ["<|endoftext|>"])
    assert ids_in(stream_of(texts).tokenize(gpt2)) == own_ids(gpt2, texts) and calls


def test_special_tokens_go_around_its_ids_once(calls):
    tokenizer = tokenizer_of()
    special = [(token, tokenizer.token_to_id(token)) for token in ("<s>", "</s>")]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=special)
    found = ids_in(stream_of(["a", "", "b c", "<s>b c</s>"]).tokenize(tokenizer))
    assert found == own_ids(tokenizer, ["a", "", "b c", "b c"]) and len(calls) == 3


@pytest.mark.parametrize(
    "options",
    [
        {"split": Sequence([Whitespace(), BYTES])},
        {"split": ByteLevel(add_prefix_space=True)},
        {"split": Sequence([Split(Regex(r"\w+|\W"), "isolated"), BYTES])},
        {"normalizer": normalizers.Lowercase()},
        {"added": [AddedToken("the", single_word=True)]},
        {"added": ADDED + SPACES},
        {"added": [*ADDED, AddedToken("a <", normalized=True)]},
    ],
)
def test_any_other_kind_runs_by_itself(calls, options):
    stream = stream_of(TEXTS).tokenize(tokenizer := tokenizer_of(**options))
    assert "has not been shown to match its kind" in stream.explain()
    assert ids_in(stream) == own_ids(tokenizer, TEXTS) and not calls


@pytest.mark.parametrize("right_calls", [0, 30])
def test_a_wrong_engine_stops_the_run_and_it_resumes_without(calls, monkeypatch, right_calls):
    load, tokenizer, texts = engine.load, tokenizer_of(), TEXTS * 100

    def wrong(*arguments):
        encode = load(*arguments)
        return lambda texts: [ids + (len(calls) > right_calls) for ids in encode(texts)]

    monkeypatch.setattr(engine, "load", wrong)
    stream = stream_of(texts).tokenize(tokenizer)
    next(rows := iter(stream))
    state = stream.state_dict()
    with pytest.raises(rs.ResumableError, match=r"fastokens gives other ids.*engine=False"):
        list(rows)
    (resumed := stream_of(texts).tokenize(tokenizer, engine=False)).load_state_dict(state)
    assert ids_in(islice(resumed, 50)) == own_ids(tokenizer, texts[1:51]) and "(engine=False)" in resumed.explain()


def test_a_text_that_it_fails_on_gets_the_error_of_the_tokenizer(calls):
    with pytest.raises(rs.BadDataError, match=r"index 5.*lone surrogate"):
        list(stream_of([*TEXTS[:5], "\ud800"]).tokenize(tokenizer_of()))


def test_tokens_that_are_added_later_count(calls):
    stream = stream_of(["a", "b", "x<new>y"]).tokenize(tokenizer := tokenizer_of())
    list(stream), tokenizer.add_tokens(["<new>"])
    assert ids_in(stream) == ids_in(stream) == own_ids(tokenizer, ["a", "b", "x<new>y"])


def test_a_short_run_loads_none_and_workers_load_their_own(monkeypatch):
    stream = stream_of(TEXTS * 30).tokenize(tokenizer := tokenizer_of()).pack(512)
    with monkeypatch.context() as patch:
        patch.setattr(engine, "prepare", pytest.fail)
        list(islice(stream, 8))
    expected = np.concatenate(own_ids(tokenizer, TEXTS) * 30)
    with rs.ResumableLoader(pickle.loads(pickle.dumps(stream)), 16, num_workers=1) as loader:
        found = np.concatenate([batch["input_ids"].numpy().ravel() for batch in loader])
    assert np.array_equal(found[: len(expected)], expected) and found.dtype == np.int64


@pytest.mark.parametrize("uses_engine", [True, False])
@pytest.mark.parametrize("split", SPLITS)
def test_a_long_text_has_the_same_ids_in_pieces(calls, monkeypatch, split, uses_engine):
    monkeypatch.setattr(pieces, "PIECE", 50)
    tokenizer = tokenizer_of(split, normalizers.NFC())
    texts = ["a", " the cat ".join(HARD[-150:]), TEXTS[0], "\u4f60\u597d\u3002\n" * 100, "x" * 500]
    assert ids_in(stream_of(texts).tokenize(tokenizer, engine=uses_engine)) == own_ids(tokenizer, texts)
    assert not uses_engine or (len(calls) > 50 and max(len(text) for text, *_ in calls) < 1000)


@pytest.mark.parametrize("trims", [False, True])
def test_a_conversation_gets_the_same_labels(calls, trims):
    transformers = pytest.importorskip("transformers")
    backend = tokenizer_of("Qwen 2", normalizers.NFC())
    backend.post_processor = processors.ByteLevel(trim_offsets=trims)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    tokenizer.chat_template = (
        "{% for m in messages %}<s>{{ m.role }}: {{ m.content }}</s>\n{% endfor %}"
        "{% if add_generation_prompt %}<s>assistant: {% endif %}"
    )
    words = [f"{text} word" for text in HARD[-200:] if "<" not in text] + ["  two <mask> spaces"]
    turns = [[{"role": "user", "content": a}, {"role": "assistant", "content": b}] for a, b in pairwise(words)]
    source = rs.resumable([{"messages": each * 2} for each in turns])
    fast, plain = ([row["labels"].tolist() for row in source.tokenize_chat(tokenizer, engine=e)] for e in (True, False))
    assert fast == plain and bool(calls) != trims
