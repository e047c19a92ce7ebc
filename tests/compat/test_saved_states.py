"""A state of any released format goes on with the rows that its own release gave after it."""

import json
import shutil
from itertools import islice

import datasets
import pytest
from packaging.version import Version

import resumable_streams as rs
from resumable_streams.state.schema import VERSION
from resumable_streams.storage.settings import HEAD
from tests.compat import cases
from tests.compat.cases import MOST_ROWS, outline
from tests.support.data import flat, ids, through_json
from tests.support.marks import has_empty_shares, ranks_end_apart, shares_files, skips_over_1_percent

RELEASED = ["v1", "v2", "v3"]
each_version = pytest.mark.parametrize("version", RELEASED)
since_version_2 = pytest.mark.parametrize("version", RELEASED[1:])


def fixture_path(version, name):
    return cases.CORPUS.parent / version / name


def fixture(version, name):
    return json.loads(fixture_path(version, name).read_text())


def saved_cases(file):
    """Each version has the cases that existed when it was released."""
    versions = [version for version in RELEASED if fixture_path(version, file).exists()]
    return [(version, name) for version in versions for name in fixture(version, file)]


def test_each_case_and_each_released_format_have_fixtures():
    assert {name for _, name in saved_cases("streams.json")} == set(cases.STREAMS)
    assert {name for _, name in saved_cases("changes.json")} == set(cases.CHANGES)
    assert [f"v{number}" for number in range(1, VERSION + 1)] == RELEASED


@pytest.mark.parametrize(("version", "name"), saved_cases("streams.json"))
@skips_over_1_percent
@has_empty_shares
@shares_files
@ranks_end_apart
@pytest.mark.filterwarnings("ignore:.* those may repeat", "ignore:take.* counts along the global order")
@pytest.mark.filterwarnings("ignore:.* taken for row labels")
def test_a_stream(version, name):
    case, saved = cases.STREAMS[name], fixture(version, "streams.json")[name]
    if Version(datasets.__version__) < Version(case.since):
        pytest.skip(f"needs datasets {case.since}")
    stream = case.make()
    stream.load_state_dict(saved["state"])
    assert outline(list(islice(stream, MOST_ROWS))) == saved["rows"]
    stream.set_epoch(1)
    assert outline(list(islice(stream, 30))) == saved["next epoch"]

    # The states that today's code saves along the way go on alike.
    state, rows = saved["state"], []
    for count in (0, 2, 9, MOST_ROWS - 11):
        stream = case.make()
        stream.load_state_dict(state)
        rows += (part := list(islice(stream, count)))
        state = through_json(stream.state_dict())
        if len(part) < count:
            break
    assert outline(rows) == saved["rows"]


@pytest.mark.parametrize(("version", "name"), saved_cases("changes.json"))
def test_a_load_with_a_change_gives_the_unread_rows(version, name):
    """Their order is the loading release's to choose."""
    change, saved = cases.CHANGES[name], fixture(version, "changes.json")[name]
    stream = change.make()
    stream.load_state_dict(saved["state"], allow=change.allow)
    assert sorted(ids(stream)) == saved["ids"]


@since_version_2
def test_a_folder_with_window_files(version, tmp_path, monkeypatch):
    folder, batches = fixture_path(version, "windows"), fixture(version, "windows/batches.json")
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("data_windows"))
    shutil.copytree(cases.CORPUS / "windows", tmp_path / "windows")
    monkeypatch.setattr(cases, "CORPUS", tmp_path)
    with cases.loader_with_windows() as loader:
        with pytest.warns(rs.ResumableWarning, match="Windows of open gzip or zstd files are missing"):
            loader.load(bare)
        assert outline(list(loader)) == batches

    with cases.loader_with_windows() as loader:
        for path in (tmp_path / "windows").iterdir():  # now only the windows lead to the rows
            data = path.read_bytes()
            path.write_bytes(data[:HEAD] + bytes(900) + data[HEAD + 900 :])  # a load compares the heads
        loader.load(folder)
        if version != "v2":  # its state has the checksum so far
            assert outline(list(loader)) == batches
            return
        found = []
        with pytest.raises(rs.BadDataError, match="zstd data is corrupt"):  # the frame's checksum needs all of it
            found.extend(loader)
        assert len(found) > 0.9 * len(batches) and outline(found) == batches[: len(found)]


@each_version
@pytest.mark.parametrize("workers", [0, 3])
def test_a_folder_of_our_loader(version, workers):
    with cases.our_loader(workers) as loader:
        assert loader.load(fixture_path(version, "loader")) == {"step": 7}
        assert outline(list(loader)) == fixture(version, "loader/batches.json")


@pytest.mark.parametrize("version", RELEASED[2:])
def test_a_folder_with_weights_that_were_set(version):
    with cases.steered_loader() as loader:
        loader.load(fixture_path(version, "weights"))
        assert outline(list(loader)) == fixture(version, "weights/batches.json")


@each_version
def test_torchdatas_loader_with_workers(version):
    saved, loader = fixture(version, "torchdata.json"), cases.torchdata_loader()
    loader.load_state_dict(saved["state"])
    assert outline(list(loader)) == saved["batches"]

    # The next epoch has new workers, which were never given the state, and must still follow its rules.
    stream = rs.resumable(cases.for_loaders())
    stream.load_state_dict(saved["state"])
    stream.set_epoch(1), loader.dataset.set_epoch(1)
    assert sorted(flat(loader), key=str) == sorted(stream, key=str)


@pytest.mark.parametrize("version", ["v1", *(pytest.param(each, marks=pytest.mark.heavy) for each in RELEASED[1:])])
def test_a_trainer_checkpoint(version, tmp_path):
    pytest.importorskip("transformers")
    from resumable_streams.integrations.trainer.mixin import takes_short_steps
    from tests.support.training import finished, rows_by_step, shuffled, train

    dataset = shuffled(sorted(cases.CORPUS.glob("plain/*")))
    finished(train(tmp_path, dataset, ranks=2, max_steps=4))  # for the model's part of a checkpoint
    shutil.copy(fixture_path(version, "trainer/data_state.json"), tmp_path / "checkpoint-4")
    steps, _ = finished(train(tmp_path, dataset, ranks=2, max_steps=12, resume=True))
    expected = list(fixture(version, "trainer/steps.json").values())
    if not takes_short_steps():  # the fixture's step 9 is its epoch's last, and is short
        expected[4:6] = [sorted(expected[4] + expected[5])]
    assert list(rows_by_step(steps).values())[: len(expected)] == expected
