"""What `pack` gives the model when nothing is asked for, against plain counts of tokens and labels."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import flat, load, through_json, write_shards
from tests.support.marks import quick_first, skips_over_1_percent
from tests.support.models import BOS, END_OF_TURN, EOS, PAD, byte_tokenizer

each_strategy = pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
MASKS = ["completion_mask", "assistant_masks", "loss_mask"]
A, B = byte_tokenizer().convert_tokens_to_ids(["a", "b"])


def lists(stream):
    return [{name: values.tolist() for name, values in row.items()} for row in stream]


def texts(*texts, **options):
    return rs.resumable([{"text": text} for text in texts]).tokenize(byte_tokenizer(**options))


@each_strategy
def test_the_end_and_the_padding_are_the_tokenizers(strategy):
    def packed(stream, **options):
        (row,) = lists(stream.pack(8, strategy=strategy, **options))
        return row["input_ids"], row["labels"]

    ended = ([BOS, A, EOS, BOS, B, EOS, PAD, PAD], [-100, A, EOS, -100, B, EOS, -100, -100])
    assert (
        packed(texts("a", "b")) == packed(texts("a</s>", "b")) == packed(texts("a", "b", form="<s> $A </s>")) == ended
    )
    assert packed(texts("a", "b").map(dict).shuffle(0, buffer_size=1), eos_token_id=np.int64(EOS))[0].count(EOS) == 2
    assert packed(texts("a", "b"), eos_token_id=None)[0] == [BOS, A, BOS, B, *[PAD] * 4]
    assert packed(texts("a", pad_token=None)) == ([BOS, A, *[EOS] * 6], [-100, A, EOS, *[-100] * 5])
    assert packed(texts("a", eos_token=None), pad_token_id=9)[0] == [BOS, A, *[9] * 6]
    assert packed(rs.resumable([{"input_ids": [A, B]}]))[0] == [A, B, *[0] * 6]


def test_in_a_mix_each_source_ends_by_its_own_tokenizer():
    sources = {
        "base": texts("a"),
        "instruct": rs.mix({"inner": texts("b", eos_token="<|im_end|>")}, {"inner": 1}, max_epochs=1),
        "packed": texts("aa", form="$A").pack(2),
        "tokens": np.array([[B, B]], np.uint16),
    }
    (row,) = lists(rs.mix(sources, dict.fromkeys(sources, 1), max_epochs=1).pack(11))
    assert row["input_ids"] == [BOS, A, EOS, BOS, B, END_OF_TURN, A, A, B, B, PAD]


FORMS = [
    list,
    np.array,
    torch.tensor,
    lambda values: torch.tensor(values).bfloat16(),
    lambda values: np.array(values) > 0,
]


def random_document(rng, first):
    """Its tokens count up from `first`. Gives the row, its real tokens, and those of them that are to be learned."""
    tokens = list(range(first, first + rng.choice([0, 1, 2, 5, 9, 30])))
    row, learned, padding = {}, set(tokens), rng.choice([0, 0, 3])
    left = rng.randint(0, padding)

    def padded(values, filler):
        return [filler] * left + values + [filler] * (padding - left)

    for name in rng.sample(["labels", *MASKS], rng.choice([0, 0, 1, 2])):
        prompt = rng.randint(0, len(tokens))
        learned -= set(tokens[:prompt])
        if name == "labels":
            row[name] = rng.choice(FORMS[:3])(padded([-100] * prompt + tokens[prompt:], 7))
        else:
            row[name] = rng.choice(FORMS)(padded([0] * prompt + [1] * (len(tokens) - prompt), 1))
    if padding:
        row["attention_mask"] = rng.choice(FORMS)(padded([1] * len(tokens), 0))
    return {**row, "input_ids": rng.choice(FORMS[:3])(padded(tokens, 7))}, tokens, learned


@pytest.mark.parametrize("seed", quick_first(40, range(400)))
def test_random_recipes_keep_every_label_and_add_none(seed):
    rng = random.Random(seed)
    documents = [random_document(rng, 100 * number) for number in range(1, rng.randint(2, 40))]
    length, lanes, end = rng.choice([2, 7, 16, 64]), rng.choice([1, 2, 8]), rng.choice([None, 5])
    options = rng.choice([{}, {"strategy": "best_fit", "window": rng.choice([1, 4])}])
    parts = {
        name: [row for row, _, _ in documents[number::3]] for number, name in enumerate("abc") if documents[number:]
    }

    def make():
        sources = {name: rs.resumable(rows).shuffle(seed) for name, rows in parts.items()}
        stream = rs.mix(sources, dict.fromkeys(parts, 1), max_epochs=1, lanes=lanes)
        return stream.pack(length, eos_token_id=end, pad_token_id=6, position_ids=True, **options)

    rows = lists(assert_resumes(make, stops=rng.sample(range(40), 4)))
    assert all(len(row["labels"]) == length and set(row["labels"]) != {-100} for row in rows)
    tokens, labels, positions = (flat(row[name] for row in rows) for name in ("input_ids", "labels", "position_ids"))
    counts, real = Counter(token for token in tokens if token >= 100), set(flat(each for _, each, _ in documents))
    assert set(counts.values()) <= {1} and set(counts) <= real and 7 not in tokens
    # A token is learned if its marks say so and it follows the token before it. Only the start of a row may cut that.
    learned = set().union(*(each for _, _, each in documents))
    last_tokens = {each[-1] for _, each, _ in documents if each}
    for index, (token, label, position) in enumerate(zip(tokens, labels, positions)):
        is_end = token == end and tokens[index - 1] in learned & last_tokens
        assert label == (token if position and (token in learned or is_end) else -100)
        assert token < 100 or not position or tokens[index - 1] == token - 1
    lost = {token for token in learned - set(labels) if token % 100}
    assert len({token for token in lost if token in counts}) <= len(rows) + len(documents)
    assert all(token - 1 not in counts or _ends_a_row(token - 1, rows) for token in lost - set(counts))
    if length == 64 and options:  # no document is cut
        assert not lost


def _ends_a_row(token, rows):
    return any(row["input_ids"][-1] == token for row in rows)


@each_strategy
def test_rows_without_a_loss_are_counted_and_leave_no_trace_in_a_change(strategy):
    rows = [{"input_ids": [number] * 12, "loss_mask": [0] * 10 + [1] * 2} for number in range(1, 21)]

    def make(lanes):
        return rs.resumable(rows, lanes=lanes).pack(4, strategy=strategy)

    first, second = make(2), make(3)
    before = [row for _, row in zip(range(7), first)]
    second.load_state_dict(through_json(first.state_dict()), allow={"lanes"})
    assert sorted(row["labels"][-1] for row in [*before, *second]) == list(range(1, 21))
    whole = make(2)
    assert len(list(whole)) == 20 and whole.progress().pack == (80, 0, 80, 160)


def test_a_source_without_any_loss_is_refused():
    masked = [{"input_ids": [1, 2], "assistant_masks": [0, 0]}] * 300
    stream = rs.mix({"chat": masked, "web": [{"input_ids": [3, 4]}]}, {"chat": 1, "web": 1}).pack(8)
    with pytest.raises(rs.BadDataError, match="no token has a loss in this row, nor in the 199"):
        list(zip(range(1000), stream))


@each_strategy
def test_a_kept_mask_is_filled_in_for_a_plain_source(strategy):
    rows = [{"input_ids": [1, 2]}, {"input_ids": [3, 4], "loss_mask": [0, 0.5], "labels": None}]
    (row,) = lists(rs.resumable(rows).pack(5, strategy=strategy, columns={"loss_mask": np.float32(0)}))
    assert (row["loss_mask"], row["labels"]) == ([1, 1, 0, 0.5, 0], [-100, 2, -100, 4, -100])
    with pytest.raises(rs.BadDataError, match=r"index 1, column 'loss_mask'.*fractions"):
        list(rs.resumable(rows).pack(5, strategy=strategy))


@pytest.mark.parametrize("count", [1, 500])
@pytest.mark.parametrize(("name", "options"), [("token_type_ids", {}), ("completion_mask", {"labels": False})])
def test_another_column_along_the_tokens_is_refused_before_the_first_row(count, name, options):
    stream = rs.resumable([{"input_ids": [1] * 9, name: [0] + [1] * 8}] * count)
    with pytest.raises(rs.BadDataError, match=f"index 0, column '{name}'.*remove_columns"):
        next(iter(stream.pack(4, **options)))
    assert name not in next(iter(stream.remove_columns(name).pack(4, **options)))
    assert name in next(iter(stream.pack(4, columns={name: 0}, **options)))


@pytest.mark.parametrize("labels", [3, "news", ["news", "sport"]])
def test_columns_about_the_whole_document_are_dropped(labels):
    rows = [{"input_ids": [1] * size, "embedding": [0.5] * 4, "labels": labels} for size in (4, 4, 2, 4, 4, 4)]
    assert lists(rs.resumable(rows).pack(22))[0]["labels"].count(1) == 16


BAD = [
    {"input_ids": None},
    {"input_ids": [[1], [2, 3]]},
    {"input_ids": "text"},
    {"labels": [1]},
    {"loss_mask": [1, None]},
]


@each_strategy
@pytest.mark.parametrize("bad", BAD)
def test_a_bad_row_is_named_or_skipped(strategy, bad):
    rows = [{"input_ids": [number, number], **(bad if number == 7 else {})} for number in range(1, 13)]

    def make(**options):
        return rs.resumable(rows, **options).pack(4, strategy=strategy)

    with pytest.raises(rs.BadDataError, match=f"index 6, column '{next(iter(bad))}'"):
        list(make())
    found = lists(assert_resumes(lambda: make(on_bad_row="skip", lanes=2)))
    assert set(flat(row["input_ids"] for row in found)) - {0} == set(range(1, 13)) - {7}
    list(stream := make(on_bad_row="skip"))
    assert stream.progress().bad_rows == 1


@skips_over_1_percent
def test_skipping_does_not_hide_a_stream_that_was_never_tokenized(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "jsonl", [50])).map(dict), on_bad_row="skip")
    with pytest.raises(rs.BadDataError, match=r"part-000.jsonl.*Tokenize first\. All 10 rows"):
        list(stream.pack(8))


@pytest.mark.parametrize(
    "wrong",
    [
        {"length": int(1e30)},
        {"length": 1},
        {"length": "8"},
        {"eos_token_id": [1, 2]},
        {"eos_token_id": "</s>"},
        {"pad_token_id": 0.5},
        {"labels": "labels"},
        {"column": ["input_ids"]},
    ],
)
def test_arguments_are_checked_where_they_are_given(wrong):
    with pytest.raises(ValueError, match=next(iter(wrong))):
        texts("a").pack(**{"length": 8} | wrong)


def test_numpy_numbers_go_into_a_state():
    numbers = {"eos_token_id": np.int32(1), "pad_token_id": np.uint16(0), "window": np.int64(2)}
    stream = texts("a").pack(np.int64(8), strategy="best_fit", **numbers)
    assert through_json(stream.state_dict())["plan"]["eos_token_id"] == 1
