"""A partly used document goes on where it was after a change."""

import random
from collections import Counter
from itertools import count, islice

import pytest

import resumable_streams as rs
from tests.support.data import load, through_json, write_shards

LONG, ROWS = 900, 60


def tokens(row):
    """Each is unique."""
    size = LONG if row["id"] % 20 == 7 else 5 + row["id"] * 7 % 40
    return {"input_ids": list(range(1 + row["id"] * 1000, 1 + row["id"] * 1000 + size))}


def trained(make, allow, steps=5):
    counts, state = Counter(), None
    for change in count():
        loader = rs.ResumableLoader(make(change), 4)
        if state:
            loader.load_state_dict(state, allow=allow)
        batches = list(islice(loader, steps))
        counts.update(token for batch in batches for token in batch["input_ids"].flatten().tolist() if token)
        if len(batches) < steps:
            return counts
        assert change < 200
        state = through_json(loader.state_dict())


def every_token(rows):
    return Counter(token for row in rows for token in tokens({"id": row})["input_ids"])


@pytest.mark.parametrize("kind", ["jsonl", "parquet", "map-style"])
@pytest.mark.parametrize("strategy", ["concatenate", "best_fit"])
@pytest.mark.parametrize(("changes", "shuffles_rows"), [("weights", False), ("weights", True), ("lanes", True)])
def test_with_a_change_every_5_steps_each_token_comes_once(tmp_path, kind, strategy, changes, shuffles_rows):
    starts = {"a": 0, "b": ROWS}
    if kind == "map-style":
        data = {name: [{"id": start + row} for row in range(ROWS)] for name, start in starts.items()}
    else:
        data = {name: load(write_shards(tmp_path / name, kind, [ROWS], start)) for name, start in starts.items()}

    def make(change):
        sources = {name: rs.resumable(each).shuffle(seed=0, buffer_size=8).map(tokens) for name, each in data.items()}
        weights = {"a": 1 + change % 2 * (changes == "weights"), "b": 1}
        lanes = 1 + change % 3 if changes == "lanes" else 2
        stream = rs.mix(sources, weights, by="tokens", lanes=lanes, max_epochs=1)
        stream = stream.pack(32, strategy=strategy, pad_token_id=0, labels=False)
        return stream.shuffle(seed=0, buffer_size=12) if shuffles_rows else stream

    assert trained(make, {changes}) == every_token(range(2 * ROWS))


def test_it_goes_on_when_files_are_added(tmp_path):
    files = write_shards(tmp_path, "jsonl", [20] * 6)

    def make(change):
        return rs.resumable(load(files[: 2 + change])).map(tokens).pack(32, pad_token_id=0, labels=False)

    assert trained(make, {"files"}) == every_token(range(120))


def test_a_document_that_an_edit_has_given_another_length_starts_again():
    def make(size, length):
        return rs.resumable([{"n": 1}]).map(lambda row: {"input_ids": list(range(1, size + 1))}).pack(length)

    next(iter(stream := make(40, 8)))
    for size, first in ((40, 9), (41, 1)):
        (resumed := make(size, 4)).load_state_dict(stream.state_dict(), allow={"pipeline"})
        assert next(iter(resumed))["input_ids"][0] == first


def test_a_random_length_does_not_hold_a_lane_in_one_document():
    def make(change):
        stream = rs.resumable([{"n": 1}], lanes=1 + change % 2)
        return stream.map(lambda row: {"input_ids": list(range(1, 2000 + random.randrange(50)))}).pack(
            32, pad_token_id=0
        )

    counts = trained(make, {"lanes"})
    assert set(counts.values()) == {1} and len(counts) >= 1999
