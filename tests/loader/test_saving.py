"""Several saves, and killed ones, in one folder."""

import errno
import itertools
import json
import multiprocessing
import os
import random
import shutil
import signal
import warnings
from itertools import islice

import fsspec
import pytest

import resumable_streams as rs
from resumable_streams.cli import main
from tests.support.data import batch_ids, flat, load, write_shards
from tests.support.ranks import results_on_ranks


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [60] * 4)


@pytest.fixture
def dataset(files):
    return load(files)


def loaders_at(dataset, step, world_size):
    """Ranks without a process group. One writes data_state.json, and several write a file each."""
    streams = [rs.resumable(dataset, lanes=4, rank=rank, world_size=world_size) for rank in range(world_size)]
    loaders = [rs.ResumableLoader(stream, 4 // world_size) for stream in streams]
    for loader in loaders:
        list(islice(loader, step))
    return loaders


def save(loaders, folder, step):
    for loader in loaders:
        loader.save(folder, extra={"step": step})


def loaded_step(dataset, folder):
    loader = rs.ResumableLoader(dataset, 4)
    step = loader.load(folder)["step"]
    assert loader.progress().rows == 4 * step
    return step


def pile_up(dataset, folder, saves):
    """A folder as the first release left it, which removed nothing. `saves` has (step, world size, time)."""
    for step, world_size, time in saves:
        save(loaders_at(dataset, step, world_size), apart := folder.with_name(f"apart{step}"), step)
        for path in apart.iterdir():
            os.utime(path, (time, time))
        shutil.copytree(apart, folder, dirs_exist_ok=True)


@pytest.mark.parametrize(("before", "after"), list(itertools.permutations([1, 2, 4], 2)))
def test_a_finished_save_removes_the_one_before(dataset, tmp_path, before, after):
    save(loaders_at(dataset, 5, before), folder := tmp_path / "saved", 5)
    save(loaders_at(dataset, 50, after), folder, 50)
    assert loaded_step(dataset, folder) == 50 and len(os.listdir(folder)) == after


@pytest.mark.parametrize("sizes", [(1, 2), (2, 1), (4, 2)])
@pytest.mark.parametrize(("steps", "times"), [((5, 50), (1, 2)), ((5, 50), (2, 1)), ((5, 50), (1, 1))])
def test_the_furthest_of_several_saves_is_loaded(dataset, tmp_path, sizes, steps, times):
    pile_up(dataset, tmp_path / "saved", zip(steps, sizes, times))
    assert loaded_step(dataset, tmp_path / "saved") == steps[1]


@pytest.mark.parametrize("earlier", [[(5, 1, 2)], [(3, 2, 1), (5, 1, 2)]])
def test_a_save_that_one_rank_did_not_finish_is_passed_over(dataset, tmp_path, earlier):
    pile_up(dataset, folder := tmp_path / "saved", earlier)
    save(loaders_at(dataset, 50, 2)[:1], folder, 50)
    with pytest.warns(rs.ResumableWarning, match=r"the earlier data_state\.json is loaded"):
        assert loaded_step(dataset, folder) == 5


def save_until_killed(loaders, folder, calls):
    """Be killed just before a change to the disk, after `calls` of them."""
    count = itertools.count()

    def deadly(function):
        return lambda *args: os.kill(os.getpid(), signal.SIGKILL) if next(count) == calls else function(*args)

    os.fsync, os.replace, os.unlink = map(deadly, (os.fsync, os.replace, os.unlink))
    save(loaders, folder, 50)


@pytest.mark.parametrize(("before", "after"), [(1, 1), (1, 2), (2, 1)])
def test_a_kill_at_any_moment_leaves_a_state_and_the_next_save_cleans_up(dataset, tmp_path, before, after):
    old, new, steps = loaders_at(dataset, 5, before), loaders_at(dataset, 50, after), []
    for calls in itertools.count():
        save(old, folder := tmp_path / f"saved{calls}", 5)
        process = multiprocessing.get_context("fork").Process(target=save_until_killed, args=(new, folder, calls))
        process.start(), process.join()
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*the newest save lacks", rs.ResumableWarning)
            steps.append(loaded_step(dataset, folder))
        save(old, folder, 5)
        assert loaded_step(dataset, folder) == 5 and len(os.listdir(folder)) == before
        if process.exitcode != -signal.SIGKILL:
            break
    assert steps == sorted(steps) and set(steps) == {5, 50} and process.exitcode == 0


def test_a_writer_outlives_another_that_cleans_the_folder(dataset, tmp_path, monkeypatch):
    loaders, folder = loaders_at(dataset, 5, 1), tmp_path / "saved"

    def another_writer_comes_between(descriptor):
        monkeypatch.undo()
        save(loaders_at(dataset, 3, 1), folder, 3)

    monkeypatch.setattr(os, "fsync", another_writer_comes_between)
    save(loaders, folder, 5)
    assert loaded_step(dataset, folder) == 5 and os.listdir(folder) == ["data_state.json"]


def test_a_failed_write_is_raised_on_all_ranks_and_they_go_on(files, tmp_path):
    def run(rank):
        def full(descriptor):
            raise OSError(errno.ENOSPC, "No space left on device")

        loader = rs.ResumableLoader(load(files), 4, timeout=1000)
        seen = batch_ids(islice(loader, 3))
        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="No space left") as raised:
            patch.setattr(os, "fsync", full)
            loader.save(tmp_path / "saved")
        assert raised.value.errno == errno.ENOSPC
        with pytest.raises((TypeError, rs.ResumableError), match="not JSON serializable"):
            loader.save(tmp_path / "saved", extra={"step": object()})
        loader.save(tmp_path / "saved", extra={"step": 6})
        return flat(seen + batch_ids(loader))

    assert sorted(flat(results_on_ranks(2, run, 60))) == list(range(240))
    assert loaded_step(load(files), tmp_path / "saved") == 6


def test_ranks_that_save_at_their_own_pace_always_leave_a_save_and_no_pile(dataset, tmp_path):
    rng, folder = random.Random(0), tmp_path / "saved"
    loaders, steps = loaders_at(dataset, 1, 2), [1, 1]
    save(loaders, folder, 1)
    while min(steps) < 20:
        rank = rng.choice([rank for rank in range(2) if steps[rank] < 20])
        next(iter(loaders[rank]))
        steps[rank] += 1
        save([loaders[rank]], folder, steps[rank])
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*the newest save lacks", rs.ResumableWarning)
            assert loaded_step(dataset, folder) == min(steps)
        assert len(os.listdir(folder)) <= 3 + max(steps) - min(steps)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_save_after_going_back_replaces_the_one_that_was_further(dataset, tmp_path, world_size):
    for step in (50, 5):
        save(loaders_at(dataset, step, world_size), folder := tmp_path / "saved", step)
    assert loaded_step(dataset, folder) == 5 and len(os.listdir(folder)) == world_size


@pytest.mark.parametrize("step", [5, 50])
def test_in_a_checkpoint_of_trainer_the_save_of_its_step_is_loaded(dataset, tmp_path, step):
    pile_up(dataset, folder := tmp_path / "saved", [(5, 1, 1), (50, 2, 2)])
    (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
    assert loaded_step(dataset, folder) == step


@pytest.mark.parametrize("protocol", ["memory", "file"])
@pytest.mark.parametrize("world_size", [1, 2])
def test_a_save_goes_to_its_url(dataset, tmp_path, monkeypatch, protocol, world_size):
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    url = f"{protocol}://{tmp_path}/saved"
    for step in (5, 50):
        save(loaders_at(dataset, step, world_size), url, step)
    filesystem, path = fsspec.url_to_fs(url)
    assert loaded_step(dataset, url) == 50 and len(filesystem.ls(path)) == world_size and not os.listdir(here)
    assert main(["inspect", url]) == 0
