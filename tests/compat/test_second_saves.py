"""A state that 9e57db3 saved after a load goes on with the rows that 9e57db3 gave after it."""

from itertools import islice

import datasets
import pytest
from packaging.version import Version

from tests.compat.cases import outline
from tests.compat.second_saves import ROWS, SECOND_SAVES, saved
from tests.support.data import through_json

SAVED = saved("v2/second_saves.json")


@pytest.mark.parametrize("name", SECOND_SAVES)
@pytest.mark.filterwarnings("ignore::resumable_streams.ResumableWarning")
def test_a_stream(name):
    case, expected = SECOND_SAVES[name], SAVED[name]
    if Version(datasets.__version__) < Version(case.since):
        pytest.skip(f"needs datasets {case.since}")
    stream = case.make()
    stream.load_state_dict(expected["state"])
    rows = list(islice(stream, min(2, len(expected["rows"]))))

    resumed = case.make()
    resumed.load_state_dict(through_json(stream.state_dict()))
    assert outline(rows + list(islice(resumed, ROWS - len(rows)))) == expected["rows"]
    resumed.set_epoch(1)
    assert outline(list(islice(resumed, 10))) == expected["next epoch"]
