"""Both strategies of `pack`, against plain counts of the tokens."""

from collections import Counter
from itertools import islice, pairwise

import numpy as np
import pytest
import torch

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.tokens import documents, lengths_around

STRATEGIES = ["concatenate", "best_fit"]
PAD, EOS = -1, -2


def numbered(lengths):
    """Each token is unique, and each third is masked."""
    edges = np.cumsum([0, *lengths])
    tokens = [np.arange(start, stop) for start, stop in pairwise(edges)]
    return [{"input_ids": each, "loss_mask": each % 3 > 0, "weight": each / 2} for each in tokens]


def segments(row):
    return [row["input_ids"][row["segment_ids"] == number] for number in range(1, row["segment_ids"].max() + 1)]


@pytest.mark.parametrize(
    ("mean", "length", "sigma"), [(600, 2048, 1.0), (600, 8192, 1.3), (100, 512, 0.8), (1500, 2048, 1.2)]
)
def test_best_fit_on_log_normal_lengths(mean, length, sigma):
    lengths = lengths_around(mean, 3_000_000 // mean, sigma=sigma)
    options = {"columns": {"loss_mask": 0, "weight": -0.5}, "pad_token_id": PAD, "segment_ids": True}
    stream = rs.resumable(numbered(lengths)).pack(length, strategy="best_fit", **options)
    rows = list(stream)
    tokens, mask, weight = (np.stack([row[name] for row in rows]) for name in ("input_ids", "loss_mask", "weight"))
    assert tokens.shape[1] == length and (tokens == PAD).mean() <= 0.01
    assert np.array_equal(np.sort(tokens[tokens != PAD]), np.arange(lengths.sum()))
    assert np.array_equal(mask, (tokens % 3 > 0) & (tokens != PAD)) and np.array_equal(weight, tokens / 2)
    found = {(part[0], len(part)) for row in rows for part in segments(row)}
    assert found >= {(start, size) for start, size in zip(np.cumsum(lengths) - lengths, lengths) if size <= length}
    assert stream.progress().pack == (lengths.sum(), (tokens == PAD).sum(), np.maximum(0, lengths - length).sum(), 0)


def test_best_fit_gives_rows_in_no_order_of_length():
    stream = rs.resumable(documents(60, 3000, sigma=0.5)).pack(512, strategy="best_fit", window=400, segment_ids=True)
    counts = [row["segment_ids"].max() for row in stream]
    assert abs(np.corrcoef(counts, range(len(counts)))[0, 1]) < 0.15


@pytest.mark.parametrize("lanes", [1, 3])
@pytest.mark.parametrize("overflow", ["split", "truncate", "drop"])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_overflow_and_its_counts_through_resumes(strategy, overflow, lanes):
    lengths = [*lengths_around(6, 40), 0, 10, 11, 45, 30]
    window = {"window": 3} if strategy == "best_fit" else {}

    def make():
        stream = rs.resumable(numbered(lengths), lanes=lanes).select_columns("input_ids")
        return stream.pack(10, strategy=strategy, overflow=overflow, pad_token_id=PAD, labels=False, **window)

    rows = assert_resumes(make)
    kept = {
        "split": lambda size: size,
        "truncate": lambda size: min(size, 10),
        "drop": lambda size: size * (size <= 10),
    }
    expected = [
        token for row in numbered(lengths) for token in row["input_ids"][: kept[overflow](len(row["input_ids"]))]
    ]
    found = Counter(np.concatenate([row["input_ids"] for row in rows]).tolist())
    padding = found.pop(PAD, 0)
    assert found == Counter(expected)
    stream = make()
    while list(islice(stream, 2)) and not (state := stream.state_dict())["finished"]:
        (stream := make()).load_state_dict(state)
    packed, padded, _, dropped = stream.progress().pack
    assert (packed, padded, dropped) == (len(expected), padding, sum(lengths) - len(expected))


def test_a_last_partial_row_counts_as_padded():
    stream = rs.resumable(documents(5, 9)).pack(16)
    rows, total = list(stream), sum(len(row["input_ids"]) for row in documents(5, 9))
    packed, padded, _, dropped = stream.progress().pack
    assert (packed, padded, dropped) == (total, 16 * len(rows) - total, 0) and total % 16


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_labels_and_masks_at_the_end_of_a_document_and_on_padding(strategy):
    rows = [
        {"input_ids": [5, 6, 1], "labels": [5, -100, 1], "mask": [1, 0, 1]},
        {"input_ids": [8, 9], "labels": [8, -100], "mask": [1, 0]},
    ]
    options = {"columns": {"labels": -100, "mask": 0}, "labels": True, "position_ids": True, "segment_ids": True}
    stream = rs.resumable(rows).pack(9, strategy=strategy, eos_token_id=EOS, pad_token_id=PAD, **options)
    (row,) = stream
    assert {name: values.tolist() for name, values in row.items()} == {
        "input_ids": [5, 6, 1, EOS, 8, 9, EOS, PAD, PAD],
        "labels": [-100, -100, 1, EOS, -100, -100, -100, -100, -100],
        "mask": [1, 0, 1, 1, 1, 0, 0, 0, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0, 1],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0, 0],
    }
    assert stream.column_names == list(row)


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_mistakes_with_columns_are_named(strategy):
    def packed(row, **options):
        return list(rs.resumable([{"input_ids": [1, 2], **row}]).pack(2, strategy=strategy, **options))

    for row, message in (({"mask": [1]}, "has 1 of"), ({}, "has None"), ({"mask": [0.5, 1]}, "fractions")):
        with pytest.raises(rs.BadDataError, match=f"index 0, column 'mask'.*{message}"):
            packed(row, columns={"mask": 0})
    for options in ({"columns": ["mask"]}, {"overflow": "wrap"}, {"window": 0}, {"columns": {"input_ids": 0}}):
        with pytest.raises(ValueError, match=next(iter(options))):
            packed({}, **options)


def test_an_edit_that_only_changes_lengths_is_noticed():
    def make(lengths):
        return rs.resumable(range(4)).map(lambda row: {"input_ids": [0] * lengths[row]}).pack(10, strategy="best_fit")

    stream = make([6, 4, 7, 3])
    next(iter(stream))
    (other := make([6, 3, 7, 4])).load_state_dict(stream.state_dict())
    with pytest.raises(rs.StateMismatchError, match="gives other rows than"):
        list(other)


@pytest.fixture(scope="module")
def llama():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=500, initializer_range=0.5, **sizes))


def packed_rows(strategy):
    stream = rs.resumable(numbered(lengths_around(7, 30))).select_columns("input_ids")
    return list(islice(stream.pack(24, strategy=strategy, labels=True, position_ids=True), 3))


def sees_other_documents(model, batch):
    logits, starts = model(**batch).logits.flatten(0, 1), (batch["position_ids"].flatten() == 0).nonzero()[1:, 0]
    alone = [model(each[None]).logits[0] for each in batch["input_ids"].flatten().tensor_split(starts)]
    return not torch.allclose(logits, torch.cat(alone), atol=1e-3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_document_cannot_see_another(llama, strategy, flatten, attention):
    llama.set_attn_implementation(attention)
    batch = rs.collate_packed(packed_rows(strategy), flatten=flatten)
    assert not sees_other_documents(llama, batch)
    assert sees_other_documents(llama, {**batch, "use_cache": True})


def test_the_offsets_for_flash_attention_are_those_of_transformers():
    transformers = pytest.importorskip("transformers")
    batch = rs.collate_packed(packed_rows("best_fit"), flatten=True)
    parts = batch["input_ids"][0].tensor_split(batch["cu_seq_lens_q"][1:-1].long())
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True)
    for name, expected in collator([{"input_ids": part.tolist()} for part in parts]).items():
        if name.startswith("max_length"):
            assert batch[name] == expected and type(batch[name]) is int
        elif name != "labels":  # ours also mask the padding
            assert torch.equal(batch[name], expected) and batch[name].dtype == expected.dtype


def test_the_rows_of_a_token_file():
    assert [row["input_ids"].tolist() for row in rs.resumable(np.arange(6).reshape(3, 2)).pack(3)] == [
        [0, 1, 2],
        [3, 4, 5],
    ]
