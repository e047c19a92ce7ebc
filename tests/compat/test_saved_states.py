"""A state of any released format goes on with the rows that its own release gave after it."""

import json
import shutil
from itertools import islice

import datasets
import pytest
from packaging.version import Version

import resumable_streams as rs
from tests.compat import cases
from tests.compat.cases import MOST_ROWS, outline
from tests.support.data import flat, through_json
from tests.support.marks import has_empty_shares, ranks_end_apart, skips_over_1_percent

RELEASED = ["v1"]
pytestmark = pytest.mark.parametrize("version", RELEASED)


def fixture_path(version, name):
    return cases.CORPUS.parent / version / name


def fixture(version, name):
    return json.loads(fixture_path(version, name).read_text())


@pytest.mark.parametrize("name", cases.STREAMS)
@skips_over_1_percent
@has_empty_shares
@ranks_end_apart
@pytest.mark.filterwarnings("ignore:.* those may repeat", "ignore:take.* counts along the global order")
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


@pytest.mark.parametrize("workers", [0, 3])
def test_a_folder_of_our_loader(version, workers):
    with cases.our_loader(workers) as loader:
        assert loader.load(fixture_path(version, "loader")) == {"step": 7}
        assert outline(list(loader)) == fixture(version, "loader/batches.json")


def test_torchdatas_loader_with_workers(version):
    saved, loader = fixture(version, "torchdata.json"), cases.torchdata_loader()
    loader.load_state_dict(saved["state"])
    assert outline(list(loader)) == saved["batches"]

    # The next epoch has new workers, which were never given the state, and must still follow its rules.
    stream = rs.resumable(cases.for_loaders())
    stream.load_state_dict(saved["state"])
    stream.set_epoch(1), loader.dataset.set_epoch(1)
    assert sorted(flat(loader), key=str) == sorted(stream, key=str)


def test_a_trainer_checkpoint(version, tmp_path):
    pytest.importorskip("transformers")
    from tests.support.training import finished, rows_by_step, shuffled, train

    dataset = shuffled(sorted(cases.CORPUS.glob("plain/*")))
    finished(train(tmp_path, dataset, ranks=2, max_steps=4))  # for the model's part of a checkpoint
    shutil.copy(fixture_path(version, "trainer/data_state.json"), tmp_path / "checkpoint-4")
    steps, _ = finished(train(tmp_path, dataset, ranks=2, max_steps=12, resume=True))
    assert through_json(rows_by_step(steps)) == fixture(version, "trainer/steps.json")
