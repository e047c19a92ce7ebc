"""`profile()` names what was made slow. The delays are sleeps, so each gives a lower bound for its row."""

import time
from itertools import islice

import pytest
from datasets import interleave_datasets

import resumable_streams as rs
from tests.support.data import ids, load, write_shards
from tests.support.ranks import results_on_ranks


def quick(row):
    return row


def sluggish(row):
    time.sleep(0.01)
    return row


def seconds_by_row(profile):
    return {(source, stage): seconds for source, stage, seconds in profile.stages}


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [30, 30])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_slow_map_in_one_source_of_a_mix(files, workers, capsys):
    plain = rs.resumable(load(files)).map(quick)
    sources = {"web": plain, "books": plain, "code": plain.map(sluggish).shuffle(seed=0, buffer_size=5)}
    stream = rs.mix(sources, dict.fromkeys(sources, 1), max_epochs=1, lanes=2).map(quick)
    loader = rs.ResumableLoader(stream, 4, workers)
    began = time.perf_counter()
    assert len(list(loader)) == 45
    profile, elapsed = loader.profile(), time.perf_counter() - began
    seconds = seconds_by_row(profile)
    assert profile.stages[0][:2] == ("code", "map sluggish") and profile.stages[0].seconds >= 0.6
    assert {(name, stage) for name in sources for stage in ("decode", "map quick")} < seconds.keys()
    assert {("code", "shuffle"), ("all", "mix"), ("all", "map quick"), ("all", "collate")} < seconds.keys()
    assert sum(seconds.values()) < elapsed * (workers + 1), "no time counts twice"
    printed = capsys.readouterr().out
    assert printed == f"{profile}\n" and printed.splitlines()[3].split()[:3] == ["code", "map", "sluggish"]


@pytest.mark.parametrize(("kind", "workers"), [("jsonl", 0), ("jsonl.gz", 2), ("parquet", 0), ("parquet", 2)])
def test_a_slow_server(server, kind, workers):
    urls = server.urls(write_shards(server.root, kind, [30, 30], group=30))
    loader = rs.ResumableLoader(load(urls).map(quick), 4, workers)
    loader.state_dict()  # resolves the plan
    server.latency = 0.4
    list(loader)
    largest = loader.profile().stages[0]
    assert largest[:2] == (f"{server.address}/part-00*", "wait for storage") and largest.seconds > 0.3


def test_functions_without_names_and_those_under_take(files):
    dataset = load(files).map(lambda row: row).map(lambda row: sluggish(row)).filter(lambda row: True).take(30)
    loader = rs.ResumableLoader(dataset, 4)
    list(loader)
    assert loader.profile().stages[0][:2] == (files[0].removesuffix("0.jsonl") + "*", "map <lambda> #2")


def test_sources_without_names(files):
    loader = rs.ResumableLoader(interleave_datasets([load(files[0]), load(files[1])]), 4)
    list(loader)
    assert {(files[0], "decode"), (files[1], "decode"), ("all", "interleave")} < seconds_by_row(loader.profile()).keys()
    loader = rs.ResumableLoader([{"id": 1}], 4)
    list(loader)
    assert ("indexed data", "load items") in seconds_by_row(loader.profile())


@pytest.mark.parametrize("collate_in", ["main", "workers"])
def test_a_slow_collate_fn(files, collate_in):
    with rs.ResumableLoader(load(files), 1, 1, sluggish, collate_in=collate_in) as loader:
        list(loader)
    profile = loader.profile()
    assert profile.stages[0][:2] == ("all", "collate") and profile.stages[0].seconds >= 0.6


def test_the_wait_is_told_from_the_step_and_reset_starts_over(files):
    loader = rs.ResumableLoader(load(files), 1, 0, sluggish)
    assert str(loader.profile()) == "Rank 0 has read nothing yet."
    batches = iter(loader)
    for _ in islice(batches, 11):
        time.sleep(0.03)
    profile = loader.profile(reset=True)
    assert profile.steps == 10 and profile.start_seconds >= 0.01
    assert 0.1 <= profile.waiting_seconds <= profile.step_seconds - 0.3
    assert f"{profile.waiting_seconds / profile.step_seconds:.0%} of the time" in str(profile)
    assert loader.profile().stages == ()
    next(batches)
    assert (loader.profile().steps, loader.profile().start_seconds) == (1, 0)


def test_each_rank_has_its_own_and_rank_0_prints(files, tmp_path):
    def run(rank):
        dataset = load(files).map(lambda row: sluggish(row) if rank else row)
        with rs.ResumableLoader(dataset, 2, 0, ids, timeout=60) as loader, pytest.MonkeyPatch.context() as patch:
            list(loader)
            patch.setattr("builtins.print", lambda *_, **__: printed.append(show))
            printed = []
            for show in (None, True, False):
                profile = loader.profile(show=show)
        return profile.rank, profile.stages[0].stage, printed

    assert results_on_ranks(2, run) == [(0, "wait for other ranks", [None, True]), (1, "map <lambda>", [True])]
