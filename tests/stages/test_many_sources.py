"""A mix of more sources than a block draws from."""

import re
from collections import Counter
from itertools import islice

import pytest

import resumable_streams as rs
from resumable_streams.testing import assert_resumes
from tests.support.data import load, through_json, write_shards

COUNT = 40
WEIGHTS = {f"s{number}": 1 + number % 7 for number in range(COUNT)}


class Source:
    def __init__(self, number, loaded=None, rows=None):
        self.number, self.rows = number, 3 + number % 9 if rows is None else rows
        self.note = loaded.add if loaded is not None else int

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        self.note(self.number)
        return {
            "id": 1000 * self.number + index,
            "input_ids": [self.number] * (100 + (index * 7 + self.number) % 5 * 90),
        }


def mixed(by="tokens", weights=WEIGHTS, **options):
    return rs.mix({f"s{number}": Source(number) for number in range(COUNT)}, weights, by=by, **options)


@pytest.mark.parametrize("by", ["rows", "tokens"])
@pytest.mark.parametrize("lanes", [1, 5])
def test_it_resumes_exactly_while_sources_start_again_and_leave(by, lanes):
    schedule = rs.Schedule({0: WEIGHTS, 200 if by == "rows" else 50_000: dict.fromkeys(WEIGHTS, 1)})
    found = assert_resumes(lambda: mixed(by, schedule, max_epochs=2, lanes=lanes), stops=range(1, 520, 111))
    assert Counter(row["id"] for row in found) == {1000 * n + i: 2 for n in range(COUNT) for i in range(3 + n % 9)}


def test_the_order_does_not_depend_on_how_many_sources_a_block_has(monkeypatch):
    expected = list(mixed(max_epochs=3, lanes=4))
    for count in (1, 1000):
        monkeypatch.setattr("resumable_streams.stages.mix.mixer.AT_ONCE", count)
        assert list(mixed(max_epochs=3, lanes=4)) == expected


def test_each_source_is_within_a_row_of_its_share():
    tokens = Counter(token for row in islice(mixed(), 2000) for token in row["input_ids"])
    shares = {number: tokens.total() * weight / sum(WEIGHTS.values()) for number, weight in enumerate(WEIGHTS.values())}
    assert tokens == pytest.approx(shares, abs=460)


def test_a_source_is_read_only_when_it_is_near_its_turn_also_after_a_resume():
    def make():
        sources = {f"s{number}": Source(number, loaded, 500) for number in range(200)}
        return rs.mix(sources, {name: 1 if number else 2000 for number, name in enumerate(sources)}, by="tokens")

    loaded = set()
    stream = make()
    loaded.clear()
    list(islice(stream, 50))
    assert loaded == {0}
    list(islice(stream, 5000))
    (resumed := make()).load_state_dict(through_json(stream.state_dict()))
    loaded.clear()
    assert list(islice(resumed, 5))
    assert len(loaded) <= 20


def test_a_lanes_memory_is_divided_by_weight_and_stays_so_under_other_weights(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [300] * 2))

    def make(weights):
        sources = {name: rs.resumable(dataset).shuffle(0, buffer_size=25_000) for name in weights}
        return rs.mix(sources, weights)

    def windows(stream):
        return [int(size.replace(",", "")) for size in re.findall(r"one window of ([\d,]+) rows", stream.explain())]

    stream = make({"a": 90, "b": 7.5, "c": 2.5, "d": 0})
    assert windows(stream) == [25_000, 11_250, 3750, 128]
    list(islice(stream, 20))
    (later := make({"a": 1, "b": 1, "c": 1, "d": 1})).load_state_dict(stream.state_dict(), {"weights"})
    assert windows(later) == windows(stream)
    assert windows(make({"a": 1})) == [25_000]
