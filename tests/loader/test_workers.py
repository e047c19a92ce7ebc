"""The loader's child processes, and collation wherever it runs."""

import ast
import ctypes
import multiprocessing
import os
import signal
import time
from collections import UserDict, namedtuple
from itertools import islice
from pathlib import Path

import pytest
from torch.utils.data import get_worker_info

import resumable_streams as rs
from resumable_streams.loader.pinning import pinned
from tests.support.data import flat, ids, load, write_shards

PLACES = ["main", "workers"]


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path / "data", "jsonl", [40, 40]))


def test_the_loader_imports_no_private_module_of_torch():
    paths = Path(rs.__file__).with_name("loader").glob("*.py")
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_bytes()))]
    names = [f"{node.module}.{each.name}" for node in nodes if isinstance(node, ast.ImportFrom) for each in node.names]
    assert [name for name in names if name.startswith("torch") and "._" in name] == []


def test_a_map_sees_its_worker(dataset):
    dataset = dataset.map(lambda row: {"worker": get_worker_info().id, "of": get_worker_info().num_workers})
    rows = flat(rs.ResumableLoader(dataset, 4, 2, list))
    assert {(row["worker"], row["of"]) for row in rows} == {(0, 2), (1, 2)}


@pytest.mark.parametrize(("holds_the_interpreter", "exit_code"), [(False, 0), (True, -signal.SIGKILL)])
def test_close_stops_a_worker_that_is_stuck(dataset, tmp_path, holds_the_interpreter, exit_code):
    def stick(rows):
        if rows["id"] == [9]:
            while not (tmp_path / "started").exists():
                time.sleep(0.01)
            (tmp_path / "stuck").touch()
            (ctypes.PyDLL if holds_the_interpreter else ctypes.CDLL)(None).sleep(1000)
        return rows

    others = set(multiprocessing.active_children())
    with rs.ResumableLoader(dataset.map(stick, batched=True, batch_size=1), 4, 1) as loader:
        next(iter(loader))
        (tmp_path / "started").touch()
        (worker,) = set(multiprocessing.active_children()) - others
        while not (tmp_path / "stuck").exists():
            time.sleep(0.01)
        time.sleep(0.1)
    assert worker.exitcode == exit_code


@pytest.mark.parametrize("context", ["fork", "forkserver"])
def test_collating_processes_outlive_sigterm_and_a_killed_one_is_reported(dataset, context):
    loader = rs.ResumableLoader(
        dataset.repeat(None), 4, 1, lambda rows: os.getpid(), collate_in="workers", multiprocessing_context=context
    )
    os.kill(pid := next(iter(loader)), signal.SIGTERM)
    assert set(islice(loader, 20)) == {pid}
    os.kill(pid, signal.SIGKILL)
    with pytest.raises(rs.ResumableError, match="runs collate_fn has exited or was killed"):
        list(islice(loader, 20))


def test_a_slow_collate_fn_stays_in_the_main_process(dataset):
    def collate(rows):
        time.sleep(0.003)
        return os.getpid()

    assert set(rs.ResumableLoader(dataset, 4, 1, collate)) == {os.getpid()}


@pytest.mark.parametrize(("place", "message"), [("workers", "needs num_workers"), ("thread", "must be")])
def test_a_place_that_cannot_collate_is_refused(dataset, place, message):
    with pytest.raises(ValueError, match=message):
        rs.ResumableLoader(dataset, collate_in=place)


@pytest.mark.parametrize("place", PLACES)
def test_stop_iteration_from_a_collate_fn_is_an_error_and_loses_no_row(dataset, place):
    loader = rs.ResumableLoader(dataset, 4, 1, lambda rows: next(iter([] if 9 in ids(rows) else [1])), collate_in=place)
    with pytest.raises(rs.ResumableError, match="collate_fn raised StopIteration"):
        list(loader)
    loader.collate_fn = ids
    assert flat(loader) == list(range(8, 80))


@pytest.mark.parametrize(
    ("first", "second", "problem"),
    [
        ({"a": 1, "b": 2}, {"a": 1}, "'b' is missing from 1 of the 2 rows"),
        ({"a": 1, "b": 2}, {"a": 1, "b": None}, "'b' is None in 1 of the 2 rows"),
        ({"a": 1}, {"a": "x"}, "'a' mixes the types int and str"),
        ({"a": {"b": None}}, {"a": {"b": 1}}, "'a.b' is None"),
        ({"a": [1]}, {"a": [1, 2]}, "'a' fails with .* equal size"),
    ],
)
def test_default_collation_names_the_column_that_fails(dataset, first, second, problem):
    rows = dataset.map(lambda row: [first, second][row["id"] % 2])
    with pytest.raises(rs.ResumableError, match=f"column {problem}.*select_columns.*features=.*collate_fn"):
        list(rs.ResumableLoader(rows, 2))


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(
    ("first", "second", "column"),
    [({}, {"b": 1}, "b"), ({"a": [{"x": 1}]}, {"a": [{"x": 1, "y": 2}]}, "a.y")],
)
def test_default_collation_refuses_to_drop_a_column(dataset, place, first, second, column):
    rows = dataset.map(lambda row: [first, second][row["id"] % 2])
    with pytest.raises(rs.BadDataError, match=f"only some have column '{column}'"):
        list(rs.ResumableLoader(rows, 2, 1, collate_in=place))


def test_pinning_reaches_every_value_and_keeps_the_containers():
    class Pinnable:
        def pin_memory(self):
            return "pinned"

    pair = namedtuple("pair", "left right")
    batch = pinned(UserDict(a=[Pinnable(), "text"], b=pair(Pinnable(), (Pinnable(), 1))))
    assert batch == {"a": ["pinned", "text"], "b": ("pinned", ("pinned", 1))}
    assert (type(batch), type(batch["b"])) == (UserDict, pair)
