"""`stream.tokenize`, against the tokenizers themselves."""

import copy
import os
import random
import subprocess
import sys
from itertools import islice

import numpy as np
import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import ids, load, make_rows, text_rows, write_shards
from tests.support.marks import skips_over_1_percent
from tests.support.tokens import by_words, worded

ROWS = list(text_rows(12, 200))


def tokens_of(stream):
    return [row["input_ids"].tolist() for row in stream]


def with_bos(gpt2):
    from tokenizers.processors import TemplateProcessing

    tokenizer = copy.deepcopy(gpt2)
    tokenizer.post_processor = TemplateProcessing("<|endoftext|> $A", special_tokens=[("<|endoftext|>", 50256)])
    return tokenizer


def test_each_kind_of_tokenizer(gpt2):
    transformers = pytest.importorskip("transformers")
    expected, backend = [gpt2.encode(row["text"]).ids for row in ROWS], with_bos(gpt2)
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
    for tokenizer in (backend, fast, lambda texts: fast(texts)):
        assert tokens_of(rs.resumable(ROWS).tokenize(tokenizer)) == [[50256, *each] for each in expected]
    assert tokens_of(rs.resumable(ROWS).tokenize(fast, add_special_tokens=False)) == expected
    slow = transformers.ByT5Tokenizer()
    assert tokens_of(rs.resumable(ROWS).tokenize(slow)) == [slow(row["text"]).input_ids for row in ROWS]
    (row,) = rs.resumable([{"id": 1, "body": ""}]).tokenize(gpt2, "body")
    assert list(row) == ["id", "input_ids"] and row["input_ids"].dtype == np.int64


def test_a_tokenizer_that_was_left_truncating_and_padding_does_neither(gpt2):
    tokenizer = copy.deepcopy(gpt2)
    stream = rs.resumable(ROWS).tokenize(tokenizer)
    tokenizer.enable_truncation(5), tokenizer.enable_padding(length=500)
    assert tokens_of(stream) == [gpt2.encode(row["text"]).ids for row in ROWS]
    assert tokenizer.truncation["max_length"] == 5


def test_another_tokenizer_needs_allow(gpt2):
    from tokenizers.normalizers import Lowercase

    larger, lowercase = copy.deepcopy(gpt2), copy.deepcopy(gpt2)
    larger.add_tokens(["<new>"])
    lowercase.normalizer = Lowercase()
    stream = rs.resumable(ROWS).tokenize(gpt2)
    list(islice(stream, 5))
    rs.resumable(ROWS).tokenize(copy.deepcopy(gpt2)).load_state_dict(stream.state_dict())
    for other in (larger, lowercase, by_words):
        changed = rs.resumable(ROWS).tokenize(other)
        with pytest.raises(rs.StateMismatchError, match=r'tokenizer of tokenize was .* allow={"pipeline"}'):
            changed.load_state_dict(stream.state_dict())
        changed.load_state_dict(stream.state_dict(), allow={"pipeline"})
        assert ids(changed) == list(range(5, 12))


@pytest.mark.parametrize("shuffles_first", [True, False])
def test_a_resume_tokenizes_only_what_it_uses_and_batches_grow(tmp_path, shuffles_first):
    dataset, calls = load(write_shards(tmp_path, "jsonl", [3000, 3000], rows=worded(20))), []

    def tokenizer(texts):
        calls.append(len(texts))
        return by_words(texts)

    def make():
        stream = rs.resumable(dataset)
        if shuffles_first:
            return stream.shuffle(0, buffer_size=2000).tokenize(tokenizer)
        return stream.tokenize(tokenizer).shuffle(0, buffer_size=2000)

    stream, resumed = make(), make()
    rows = iter(stream)
    list(islice(rows, 2900))
    resumed.load_state_dict(stream.state_dict())
    expected, again = ids(rows), iter(resumed)
    calls.clear()
    assert ids(islice(again, 40)) == expected[:40] and sum(calls) <= 50
    assert ids(again) == expected[40:] and max(calls) >= 400 and sum(calls) == len(expected)


@pytest.mark.parametrize("text", [None, 7, "a lone \ud800"])
@skips_over_1_percent
def test_a_bad_text_is_named_or_skipped(gpt2, text):
    rows = make_rows(30)
    rows[17]["text"] = text
    stream = iter(rs.resumable(rows).tokenize(gpt2))
    assert ids(islice(stream, 17)) == list(range(17))
    with pytest.raises(rs.BadDataError, match="index 17, column 'text'"):
        next(stream)
    skipping = rs.resumable(rows, on_bad_row="skip").tokenize(by_words if text is None else gpt2)
    assert ids(skipping) == [*range(17), *range(18, 30)] and skipping.progress().bad_rows == 1
    if text is None:
        assert_resumes(lambda: rs.resumable(rows, on_bad_row="skip", lanes=2).tokenize(by_words))


def test_mistakes_are_named(tmp_path):
    stream = rs.resumable(load(write_shards(tmp_path, "parquet", [5])))
    with pytest.raises(ValueError, match="needs the column 'content'"):
        stream.tokenize(by_words, "content")
    with pytest.raises(rs.ResumableError, match="needs the column 'content'"):
        list(rs.resumable(ROWS, on_bad_row="skip").tokenize(by_words, "content"))
    with pytest.raises(TypeError, match="Got a str"):
        stream.tokenize("gpt2")
    with pytest.raises(rs.ResumableError, match="other ids for the same text"):
        list(stream.tokenize(lambda texts: [[random.getrandbits(60)] for _ in texts]))
    with pytest.raises(rs.ResumableError, match="a list of ids for each text"):
        list(stream.tokenize(lambda texts: [text.split() for text in texts]))
    with pytest.raises(rs.ResumableError, match="gave 0 lists"):
        list(stream.tokenize(lambda texts: []))


@pytest.mark.parametrize("form", ["$A", "<s> $A", "$A </s>", "<s> $A </s>", "<s> $A <s>"])
def test_special_tokens_come_once(form):
    from tests.support.models import byte_tokenizer

    tokenizer, start, end = byte_tokenizer(form), *form.replace(" ", "").split("$A")
    texts = ["", "plain", f"{start}own", f"own{end}", f"{start}own{end}", "a <s> b </s> c"]
    expected = tokenizer(["", "plain", "own", "own", "own", texts[-1]]).input_ids
    assert tokens_of(rs.resumable([{"text": text} for text in texts]).tokenize(tokenizer)) == expected


def test_a_tokenizer_that_samples_is_refused_by_its_settings(gpt2):
    import tokenizers

    transformers = pytest.importorskip("transformers")
    bpe, slow = copy.deepcopy(gpt2), transformers.ByT5Tokenizer()
    bpe.model.dropout, slow.sp_model_kwargs = 1e-9, {"enable_sampling": True}
    unigram = tokenizers.Tokenizer(tokenizers.models.Unigram([("a", 0.0)], 0))
    unigram.model.alpha = 0.1
    for tokenizer, setting in ((bpe, "dropout"), (unigram, "alpha"), (slow, "enable_sampling")):
        with pytest.raises(rs.ResumableError, match=f"Turn .*{setting}"):
            rs.resumable(ROWS).tokenize(tokenizer)


def test_a_batch_is_bounded_in_characters_when_long_documents_follow_short_ones():
    sizes = []

    def tokenizer(texts):
        sizes.append((len(texts), sum(map(len, texts))))
        return [[1]] * len(texts)

    rows = [{"text": "short"}] * 5000 + [{"text": "long " * 20_000}] * 20 + [{"text": "x" * 300_000}] * 3
    assert len(list(rs.resumable(rows).tokenize(tokenizer))) == len(rows)
    assert all(size <= 2**18 or count == 1 for count, size in sizes) and max(sizes)[0] > 500


class Panic(BaseException):
    """As from a Rust extension."""


@pytest.mark.parametrize("kind", [KeyError, Panic])
@skips_over_1_percent
def test_a_text_that_the_tokenizer_fails_on_is_named_or_skipped(tmp_path, kind):
    def tokenizer(texts):
        if any(text.startswith("row 17 ") for text in texts):
            raise kind("no such word")
        return by_words(texts)

    dataset = load(write_shards(tmp_path, "parquet", [30]))
    with pytest.raises(rs.BadDataError, match=r"part-000.parquet, row 17, column 'text'.*no such word"):
        list(rs.resumable(dataset).tokenize(tokenizer))
    assert ids(rs.resumable(dataset, on_bad_row="skip").tokenize(tokenizer)) == [*range(17), *range(18, 30)]


def test_a_failure_of_the_machine_is_no_bad_row():
    def tokenizer(texts):
        raise ConnectionError("the tokenizer's server is down")

    with pytest.raises(ConnectionError):
        list(rs.resumable(ROWS, on_bad_row="skip").tokenize(tokenizer))


def test_above_a_mix_a_bad_row_is_treated_as_its_own_source_would():
    def mixed(bad):
        rows = {name: [{"text": "1"}, {"other": 1} if name == bad else {"text": "2"}] for name in ("lax", "strict")}
        sources = {"lax": rs.resumable(rows["lax"], on_bad_row="skip"), "strict": rows["strict"]}
        return tokens_of(rs.mix(sources, {"lax": 1, "strict": 1}, max_epochs=1).tokenize(by_words))

    assert mixed("lax") == [[1], [1], [2]]
    with pytest.raises(rs.BadDataError, match="index 1: tokenize needs the column 'text'"):
        mixed("strict")


@pytest.mark.heavy
def test_forked_workers_do_not_wait_for_the_threads_of_a_tokenizer():
    script = """
import resumable_streams as rs
from tokenizers import Tokenizer, models
tokenizer = Tokenizer(models.WordLevel({"a": 0}, unk_token="a"))
stream = rs.resumable([{"text": "a"}] * 400).tokenize(tokenizer)
for look in (stream.estimate, lambda: loader.peek(), lambda: tokenizer.encode_batch(["a"] * 9)):
    with rs.ResumableLoader(stream, 4, num_workers=1, timeout=20) as loader:
        look()
        assert len(list(loader)) == 100
"""
    threaded = {**os.environ, "TOKENIZERS_PARALLELISM": "true", "RAYON_NUM_THREADS": "2"}
    subprocess.run([sys.executable, "-c", script], env=threaded, check=True)
