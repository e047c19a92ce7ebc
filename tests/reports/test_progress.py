"""`progress()`, against counts of what was handed out."""

import json
from itertools import islice

import pytest
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.cli import main
from tests.support.data import FORMATS, NEW_DATASETS, load, write_shards
from tests.support.marks import shares_files
from tests.support.ranks import results_on_ranks
from tests.support.tokens import by_words, documents, worded


def worst_miss(make):
    """Of `share`, from the share of the epoch's rows."""
    count, stream, worst = sum(1 for _ in make()), make(), 0
    for number, _ in enumerate(stream, 1):
        if number % (count // 25) == 0 or number == count:
            worst = max(worst, abs(stream.progress().share - number / count))
    assert stream.progress().share == 1
    return worst


@pytest.fixture(scope="module")
def parts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return [
        load(write_shards(folder / "web", "jsonl.zst", [500] * 6, 100_000, rows=worded(40))),
        load(write_shards(folder / "code", "parquet", [700, 900], 200_000, rows=worded(15), group=300)),
        load(write_shards(folder / "math", "jsonl.zst", [1200], 300_000, rows=worded(60))),
    ]


def interleaved(strategy):
    return lambda parts, lanes: rs.resumable(
        interleave_datasets(parts, [0.5, 0.3, 0.2], 0, stopping_strategy=strategy), lanes=lanes
    ).shuffle(seed=0, buffer_size=500)


def by_tokens(parts, lanes):
    named = {
        name: rs.resumable(each).shuffle(0, buffer_size=500).tokenize(by_words) for name, each in zip("abc", parts)
    }
    stream = rs.mix(named, {"a": 7, "b": 2, "c": 1}, by="tokens", max_epochs={"a": 1, "b": 2, "c": 3}, lanes=lanes)
    return stream.pack(256, strategy="best_fit", window=20)


EPOCHS = {
    "by tokens": by_tokens,
    "by rows": lambda parts, lanes: rs.mix(
        dict(zip("abc", parts)), {"a": 1, "b": 1, "c": 1}, max_epochs=2, lanes=lanes
    ),
    "first exhausted": interleaved("first_exhausted"),
    "all exhausted": interleaved("all_exhausted"),
    **({"without replacement": interleaved("all_exhausted_without_replacement")} if NEW_DATASETS else {}),
    "concatenated": lambda parts, lanes: rs.resumable(concatenate_datasets(parts).shuffle(seed=0), lanes=lanes),
    "repeated": lambda parts, lanes: rs.resumable(parts[0].shuffle(seed=0).repeat(3), lanes=lanes),
    "skipped": lambda parts, lanes: rs.resumable(parts[1].skip(900), lanes=lanes),
    "taken": lambda parts, lanes: rs.resumable(parts[1].take(500), lanes=lanes),
}


@pytest.mark.parametrize("lanes", [1, 2])
@pytest.mark.parametrize("name", EPOCHS)
@shares_files
def test_share_through_an_epoch(parts, name, lanes):
    # Lanes and slices divide few rows by bytes, and each takes whole row groups.
    assert worst_miss(lambda: EPOCHS[name](parts, lanes)) <= (0.05 if name in ("skipped", "first exhausted") else 0.03)


@pytest.mark.parametrize("kind", [*FORMATS, "jsonl.gz", "jsonl.zst", "jsonl.bz2", "jsonl.xz", "jsonl.lz4"])
def test_share_within_one_small_file(tmp_path, kind):
    rows = 300 if kind == "tar" else 9000
    dataset = load(write_shards(tmp_path, kind, [rows], 100_000, rows=worded(30), group=rows))
    assert worst_miss(lambda: rs.resumable(dataset)) <= 0.03


def test_progress_is_still_five_numbers():
    stream = rs.mix({"a": documents(3, 10)}, {"a": 1}, max_epochs=1)
    list(islice(stream, 4))
    progress = stream.progress()
    assert (progress.rows, progress.read, progress.total, progress.bad_rows, progress.bad_files) == (4, 4, 10, 0, 0)
    assert "epochs=0.4" in repr(progress)


def mixed(lanes=None):
    parts = {"a": documents(4, 300), "b": documents(20, 50, 1000)}
    return rs.mix(parts, {"a": 1, "b": 1}, by="tokens", max_epochs={"a": 1, "b": 2}, lanes=lanes)


def counted(rows):
    tokens = {name: [len(row["input_ids"]) for row in rows if (row["id"] < 1000) == (name == "a")] for name in "ab"}
    return {name: (len(each), sum(each)) for name, each in tokens.items()}


def given(progress):
    return {name: each[:2] for name, each in progress.sources.items()}


def test_only_rows_that_were_handed_out_count():
    def make():
        return mixed(3).filter(lambda row: row["id"] % 5).shuffle(seed=0, buffer_size=40).map(dict)

    rows, seen, state = list(make()), 0, make().state_dict()
    for count in (7, 1, 30, 22, 60):
        loader = rs.ResumableLoader(make(), collate_fn=list)
        loader.load_state_dict(state)
        list(islice(loader, count))
        seen += count + loader.skip(count // 2)
        state = loader.state_dict()
        assert given(loader.progress()) == counted(rows[:seen])


def test_the_whole_jobs_counts_on_each_rank_and_in_inspect(tmp_path, capsys):
    def job(rank):
        with rs.ResumableLoader(mixed(4), 2, num_workers=1, collate_fn=list) as loader:
            first = [row for batch in islice(loader, 30) for row in batch]
            loader.save(tmp_path)
        with rs.ResumableLoader(mixed(), 2, num_workers=1, collate_fn=list) as loader:
            loader.load(tmp_path)
            at_load = given(loader.progress())
            return first, at_load, [row for batch in loader for row in batch], given(loader.progress())

    first, at_load, rest, at_end = zip(*results_on_ranks(2, job))
    expected = counted([*first[0], *first[1]])
    assert at_load == (expected, expected) and at_end == (counted([*first[0], *first[1], *rest[0], *rest[1]]),) * 2
    main(["inspect", "--json", str(tmp_path)])
    assert json.loads(capsys.readouterr().out)["mix"]["b"]["tokens"] == expected["b"][1]
    main(["inspect", str(tmp_path)])
    assert f"b: {expected['b'][0]} rows, {expected['b'][1]} tokens, 0." in capsys.readouterr().out
