"""Runs that 9e57db3 saved over files which are now read in another way, or refused."""

import json
from pathlib import Path

import pytest

import resumable_streams as rs
from tests.support.data import load

CASES = json.loads((Path(__file__).parents[1] / "fixtures" / "v2" / "reading.json").read_text())
pytestmark = pytest.mark.filterwarnings("ignore::resumable_streams.ResumableWarning")


def stream_of(name, folder):
    (folder / name).write_text(CASES[name]["content"])
    return rs.resumable(load(folder / name)).shuffle(0, buffer_size=2)


@pytest.mark.parametrize("name", CASES)
def test_a_run_goes_on_with_the_same_rows(tmp_path, name):
    if name == "array.json" and not hasattr(pytest.importorskip("datasets"), "Json"):
        pytest.skip("this release of datasets cannot read a column of several types")
    stream = stream_of(name, tmp_path)
    stream.load_state_dict(CASES[name]["state"])
    assert list(stream) == CASES[name]["after"]


def test_a_change_of_the_pipeline_gives_the_files_own_values(tmp_path):
    case, stream = CASES["array.json"], stream_of("array.json", tmp_path).filter(bool)
    stream.load_state_dict(case["state"], allow={"pipeline"})
    assert sorted(str(row["answer"]) for row in stream) == sorted(row["answer"].strip('"') for row in case["after"])
