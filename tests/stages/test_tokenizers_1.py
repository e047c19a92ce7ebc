"""`tokenizers` 1.x, which transformers does not allow yet. `make test-oldest` runs this in a venv that has it."""

import pickle

import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes

tokenizers = pytest.importorskip("tokenizers", minversion="1.0")
TEXTS = ["Hello, world!", "", "a <|endoftext|> b", "Gr\xf6\xdfe " * 40]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_it_gives_its_ids_whole_and_resumes(gpt2, is_compiled):
    expected = [gpt2.compile().encode(text).ids for text in TEXTS]
    gpt2 = pickle.loads(pickle.dumps(gpt2))
    gpt2.truncation, gpt2.padding = tokenizers.Truncation(3), tokenizers.Padding(length=9)
    source = rs.resumable([{"text": text} for text in TEXTS])
    stream = pickle.loads(pickle.dumps(source.tokenize(gpt2.compile() if is_compiled else gpt2)))
    assert [row["input_ids"].tolist() for row in stream] == expected
    assert len(assert_resumes(lambda: source.tokenize(gpt2).pack(32))) == -(-sum(map(len, expected)) // 32)


def test_another_vocabulary_is_noticed_and_an_upgrade_from_0_x_is_none(gpt2):
    source, other = rs.resumable([{"text": text} for text in TEXTS]), pickle.loads(pickle.dumps(gpt2))
    other.add_tokens(["<new>"])
    stream = source.tokenize(gpt2)
    with pytest.raises(rs.StateMismatchError, match="tokenize"):
        source.tokenize(other).load_state_dict(stream.state_dict())
    assert stream.state_dict()["plan"]["tokenizer"] == "a02385406eacf0cc"  # as under 0.23
