"""A run of format 2 keeps its order, also in later epochs, until its pipeline is changed."""

import json

import pytest

from tests.compat.old_orders import FIXTURE, STREAMS, rest_of
from tests.support.data import ids, through_json
from tests.support.marks import leaves_shards_in_order, numbers_all_rows

SAVED = json.loads(FIXTURE.read_text())


@pytest.mark.parametrize("name", STREAMS)
@numbers_all_rows
@leaves_shards_in_order
def test_it_goes_on_with_the_same_rows_also_after_a_second_save(name):
    first, second = STREAMS[name](), STREAMS[name]()
    first.load_state_dict(SAVED[name]["state"])
    second.load_state_dict(through_json(first.state_dict()))
    assert rest_of(first) == rest_of(second) == SAVED[name]["rows"]


def test_it_reads_slices_once_its_pipeline_has_changed(caplog):
    make, state = STREAMS["a shuffle"], SAVED["a shuffle"]["state"]
    (kept := make()).load_state_dict(state)
    assert "This run keeps the order that it began with" in kept.explain()
    assert caplog.text.count("the earlier rules of shuffle until its pipeline is changed") == 1
    (changed := make().map(dict)).load_state_dict(state, {"pipeline"})
    assert " slices of " in changed.explain() and sorted(ids(changed)) == sorted(ids(kept))
