"""Changing an `rs.mix`: its schedule, its names and its sources."""

from collections import Counter
from itertools import islice

import pytest

import resumable_streams as rs
from resumable_streams.state.schema import sealed
from tests.support.data import ids, load, make_rows, through_json, write_shards
from tests.support.marks import blurs_a_schedule, shares_files
from tests.support.recipes import EVERYTHING, reports
from tests.support.tokens import by_words, documents, worded

PAST = {0: {"a": 3, "b": 1}, 500: {"a": 1, "b": 1}}


@pytest.fixture
def parts(tmp_path):
    files = {
        name: write_shards(tmp_path / name, "jsonl", [200, 100], 1000 * n, rows=worded(5))
        for n, name in enumerate("abc")
    }
    return {
        name: rs.resumable(load(each)).shuffle(0, buffer_size=20).tokenize(by_words) for name, each in files.items()
    }


def mix(parts, weights, lanes=2, **options):
    schedule = weights if isinstance(weights, rs.Schedule) else rs.Schedule(weights if 0 in weights else {0: weights})
    return rs.mix({name: parts[name] for name in schedule.names}, schedule, by="tokens", lanes=lanes, **options)


def stopped(stream, count):
    return list(islice(stream, count)), through_json(stream.state_dict())


def loaded(stream, state, allow=()):
    stream.load_state_dict(state, allow)
    return stream


def tokens_by_source(rows):
    return Counter(token // 1000 for row in rows for token in row["input_ids"].tolist())


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (PAST, {**PAST, 2000: {"b": 1}}),
        ({**PAST, 1800: {"a": 1}}, {**PAST, 2000: {"b": 1}}),
        ({"a": 1, "b": 1}, {0: {"a": 2, "b": 2}, 2000: {"b": 1}}),
        (rs.Schedule(PAST, ramp=True), rs.Schedule({**PAST, 1500: PAST[500], 2500: {"b": 1}}, ramp=True)),
    ],
)
def test_a_schedule_that_differs_only_ahead_resumes_as_if_it_had_been_so(parts, old, new):
    before, state = stopped(mix(parts, old), 200)
    with reports() as reported:
        after = list(islice(loaded(mix(parts, new), state), 500))
    assert ids(before + after) == ids(islice(mix(parts, new), 700)) and not reported


@pytest.mark.parametrize(
    "above", [lambda each: each.shuffle(1, buffer_size=150), lambda each: each.pack(50, strategy="best_fit", window=20)]
)
@blurs_a_schedule
def test_an_edit_that_reaches_into_a_block_in_hand_loses_nothing(parts, above):
    stream = above(mix(parts, {"a": 1, "b": 1}, max_epochs=1))
    before, state = stopped(stream, 10)
    count = sum(each.tokens for each in stream.progress().sources.values())
    edited = above(mix(parts, {0: {"a": 1, "b": 1}, count + 10: {"a": 1, "b": 9}}, max_epochs=1))
    found = Counter(token for row in [*before, *loaded(edited, state)] for token in row["input_ids"].tolist() if token)
    assert found == Counter(
        token for name in "ab" for row in parts[name] for token in row["input_ids"].tolist() if token
    )


@pytest.mark.parametrize(
    ("new", "options", "message"),
    [
        (
            {0: PAST[0], 400: PAST[500]},
            {},
            r'differs from 400 tokens on, and the run has had [\d,]+\. .*allow={"weights"}',
        ),
        (rs.Schedule(PAST, ramp=True), {}, "differs from 0 tokens on"),
        (PAST, {"max_epochs": {"b": 2}}, "max_epochs of 'b' was None and is 2 now"),
    ],
)
def test_another_past_needs_allow(parts, new, options, message):
    _, state = stopped(mix(parts, PAST), 200)
    with pytest.raises(rs.StateMismatchError, match=message):
        loaded(mix(parts, new, **options), state)
    loaded(mix(parts, new, **options), state, {"weights"})


def test_counts_and_the_schedule_carry_over_every_change(parts):
    def annealing(names, lanes):
        return mix(parts, {0: dict.fromkeys(names, 1), 4000: {"b": 1}}, lanes)

    stream, rows = parts["a"], []
    for changed in (
        annealing("ab", 2),
        annealing("bc", 5).shuffle(0, buffer_size=9),
        annealing("abc", 3),
        annealing("abc", 1),
    ):
        more, state = stopped(stream, 130)
        rows += more
        stream = loaded(changed, state, EVERYTHING)
        for name, (count, tokens, epochs) in stream.progress().sources.items():
            own = [len(row["input_ids"]) for row in rows if row["id"] // 1000 == "abc".index(name)]
            assert (count, tokens) == (len(own), sum(own)) and epochs == pytest.approx(count / 300, abs=0.08)
    rows += islice(stream, 500)
    last_of_others = max(number for number, row in enumerate(rows) if row["id"] // 1000 != 1)
    assert tokens_by_source(rows[:last_of_others]).total() == pytest.approx(4000, abs=30)


def test_a_renamed_source_keeps_its_place_and_its_counts(parts):
    before, state = stopped(mix(parts, {"a": 1, "b": 1}, max_epochs=1), 100)
    renamed = mix({"z": parts["a"], "b": parts["b"]}, {"z": 1, "b": 1}, max_epochs=1)
    with pytest.raises(rs.StateMismatchError, match="source 'a' is named 'z' now"):
        loaded(renamed, state)
    assert sorted(ids([*before, *loaded(renamed, state, {"pipeline"})])) == [*range(300), *range(1000, 1300)]
    assert renamed.progress().sources["z"].rows == 300


def test_map_style_sources_of_one_length_go_by_their_names():
    parts = {name: documents(3, 40, 1000 * number) for number, name in enumerate("abc")}
    before, state = stopped(mix(parts, {"b": 1, "c": 3}, max_epochs=1), 30)
    more, state = stopped(loaded(mix(parts, {"a": 1, "c": 1}, max_epochs=1), state, {"files"}), 30)
    rest = loaded(mix(parts, {"a": 1, "b": 1, "c": 1}, max_epochs=1), state, {"files"})
    assert sorted(ids([*before, *more, *rest])) == sorted(ids(row for each in parts.values() for row in each))


def test_two_names_on_the_same_files_have_places_of_their_own(tmp_path):
    dataset = load(write_shards(tmp_path, "parquet", [60, 60]))
    even, odd = (dataset.filter(lambda row, rest=rest: row["id"] % 2 == rest) for rest in (0, 1))
    before, state = stopped(rs.mix({"even": even}, {"even": 1}, max_epochs=1), 45)
    both = rs.mix({"even": even, "odd": odd}, {"even": 1, "odd": 1}, max_epochs=1)
    assert sorted(ids([*before, *loaded(both, state, {"files"})])) == list(range(120))


def test_more_epochs_for_a_source_that_had_left():
    def make(most):
        return rs.mix(
            {"a": make_rows(90), "b": make_rows(5, 100)}, {"a": 1, "b": 1}, max_epochs={"a": 1, "b": most}, lanes=2
        )

    before, state = stopped(make(2), 60)
    found = Counter(ids([*before, *loaded(make(4), state, {"weights"})]))
    assert found == dict.fromkeys(range(90), 1) | dict.fromkeys(range(100, 105), 4)


def test_a_mix_before_a_hold_out_cannot_change():
    def make(weight):
        return rs.mix({"a": make_rows(9), "b": make_rows(9, 100)}, {"a": 1, "b": weight}, max_epochs=1).skip(4)

    with pytest.raises(rs.StateMismatchError, match="leak a hold-out"):
        loaded(make(2), stopped(make(1), 3)[1], EVERYTHING)


def test_a_lower_limit_finishes_the_pass_under_way():
    def make(most):
        return rs.mix({"a": make_rows(10)}, {"a": 1}, max_epochs=most)

    before, state = stopped(make(3), 24)
    loader = rs.ResumableLoader(make(1), collate_fn=list)
    loader.load_state_dict(state, {"weights"})
    assert loader.progress().sources["a"].epochs == 2.4
    assert Counter(ids([*before, *(row for (row,) in loader)])) == dict.fromkeys(range(10), 3)
    assert loader.progress().sources["a"].epochs == 3


@shares_files
@pytest.mark.parametrize(("lanes", "stop", "version"), [(2, 5, 3), (3, 40, 3), (4, 130, 3), (2, 5, 2), (4, 130, 2)])
def test_a_source_in_another_encoding_leaves_and_returns(tmp_path, lanes, stop, version):
    """Such files are not split, so its lanes had other slices than they would have had of UTF-8."""
    for name in ("a0", "a1", "a2", "b0", "b1", "b2"):
        lines = [f"{name}-{line}\n" for line in range(20 + 30 * int(name[1]))]
        (tmp_path / f"{name}.txt").write_text("".join(lines), "utf-16")
    sources = {name: load(str(tmp_path / f"{name}?.txt"), "text", encoding="utf-16") for name in "ab"}

    def of(names):
        return rs.mix({name: sources[name] for name in names}, dict.fromkeys(names, 1), max_epochs=1, lanes=lanes)

    first, state = stopped(of("ab"), stop)
    if version == 2:
        assert all(source.pop("transcoded") for source in state["plan"]["from"])
        state = sealed({**state, "version": 2})
    second, state = stopped(loaded(of("a"), state, {"pipeline"}), 9)
    texts = Counter(row["text"] for row in [*first, *second, *loaded(of("ab"), state, {"pipeline"})])
    assert len(texts) == 300 and set(texts.values()) == {1}


GROUPINGS = {
    "flat": lambda a, b, c: {"a": a, "b": b, "c": c},
    "a and b": lambda a, b, c: {"web": rs.mix({"a": a, "b": b}, {"a": 1, "b": 1}), "c": c},
    "b and c": lambda a, b, c: {"a": a, "other": rs.mix({"b": b, "c": c}, {"b": 1, "c": 1})},
    "twice": lambda a, b, c: {
        "all": rs.mix({"web": rs.mix({"a": a, "b": b}, {"a": 1, "b": 1}), "c": c}, {"web": 1, "c": 1})
    },
}


@pytest.mark.parametrize("after", GROUPINGS)
@pytest.mark.parametrize("before", GROUPINGS)
def test_a_schedule_keeps_its_place_and_each_source_its_count_when_sources_are_regrouped(before, after):
    *data, late = ([{"source": name}] * (900 + size) for size, name in enumerate(["a", "b", "c", "late"]))
    sources = GROUPINGS[before](*data)
    old = rs.mix(sources, dict.fromkeys(sources, 1))
    counts = Counter(row["source"] for row in islice(old, 200))
    sources = GROUPINGS[after](*data)
    weights = dict.fromkeys(sources, 1)
    new = rs.mix({**sources, "late": late}, rs.Schedule({0: weights, 300: {**weights, "late": 50}}))
    new.load_state_dict(old.state_dict(), allow={"pipeline", "files", "weights"})
    given = new.progress().sources
    assert {name: given[name].rows for name in "abc"} == counts and sum(given[name].rows for name in sources) == 200
    assert next(number for number, row in enumerate(new) if row["source"] == "late") in (100, 101)
