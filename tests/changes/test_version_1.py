"""States of the first release have no ledger. They take every change, and lose nothing."""

import json
import re
from collections import Counter
from itertools import islice

import pytest
from datasets import interleave_datasets

import resumable_streams as rs
from tests.compat import cases
from tests.compat.cases import outline
from tests.support.data import NEW_DATASETS, ids, through_json
from tests.support.recipes import EVERYTHING

SAVED = json.loads((cases.CORPUS.parent / "v1" / "streams.json").read_text())
# Their rows to the end are in the fixture, and do not depend on the number of lanes.
FINITE = [
    name
    for name, saved in SAVED.items()
    if len(saved["rows"]) < cases.MOST_ROWS
    and not re.search("mix|weights|rank|pack|^batch$|random maps|after a shuffle|empty lanes", name)
    and (NEW_DATASETS or cases.STREAMS[name].since == "4.0")
]
pytestmark = pytest.mark.filterwarnings("ignore::resumable_streams.ResumableWarning")


def keys(rows):
    return Counter(str(row.get("id", row.get("n"))) for row in outline(rows))


def announced(recwarn):
    return sum(
        int(count) for each in recwarn for count in re.findall(r"up to (\d+) rows may repeat", str(each.message))
    )


def on_lanes(stream, lanes):
    stream.run.lanes = lanes  # the cases fix theirs, and never change
    return stream


@pytest.mark.parametrize("name", FINITE)
@pytest.mark.parametrize("change", ["lanes", "pipeline", "both, after a resume"])
def test_a_saved_stream(name, change, recwarn):
    case, state, found = cases.STREAMS[name], SAVED[name]["state"], []
    if change == "both, after a resume":
        stream = case.make()
        stream.load_state_dict(state)
        found, state = list(islice(stream, state["lane_count"])), through_json(stream.state_dict())
    stream = (
        case.make()
        if change == "lanes"
        else case.make().shuffle(seed=9, buffer_size=3)
        if change == "pipeline" and "index" not in name
        else case.make().map(dict)
    )
    stream = stream if change == "pipeline" else on_lanes(stream, 7)
    stream.load_state_dict(state, allow={"lanes"} if change == "lanes" else EVERYTHING)
    got, expected = keys(found + list(stream)), keys(SAVED[name]["rows"])
    assert not expected - got
    # The two rules differ in which records of a dirty file are rows.
    assert (got - expected).total() <= announced(recwarn) or (name.startswith("skipped") and max(got.values()) <= 2)
    if change != "pipeline" and not re.search("files changed|skipped", name):
        assert got == expected


@pytest.mark.parametrize(
    "name", ["weights", "weights under a shuffle", "weights, saved at once", "source added to a mix"]
)
def test_a_saved_mix_with_other_weights_and_then_alone(name, recwarn):
    case, state = cases.STREAMS[name], SAVED[name]["state"]
    unbroken = case.make()
    unbroken.load_state_dict(state)
    coming = [row for row in ids(unbroken) if row in ids(cases.plain())]

    weights = [0.2, 0.4, 0.4] if "source" in name else [0.5, 0.5]
    mix = cases.mixed(weights)
    stream = rs.resumable(cases.batched(cases.shuffled(mix, 10)) if "shuffle" in name or "once" in name else mix)
    stream.load_state_dict(state, allow={"weights"})
    found = ids(islice(stream, 4))
    alone = rs.resumable(cases.plain())
    alone.load_state_dict(stream.state_dict(), allow={"pipeline"})
    counts = Counter(row for row in found + ids(alone) if row in ids(cases.plain()))
    assert set(coming) <= set(counts) and max(counts.values()) == 1 and not announced(recwarn)
    assert len(counts) <= len(ids(cases.plain())) - 3


def test_a_removed_file_under_a_shuffle_and_a_new_source(recwarn):
    saved = SAVED["column changes"]
    kept = cases.plain([0, 1, 3, 4]).rename_column("id", "n").remove_columns("text")
    mix = interleave_datasets(
        [kept, cases.files("other/*").rename_column("id", "n").remove_columns("text")], [1.0, 0.0]
    )
    stream = rs.resumable(cases.shuffled(mix), lanes=1)
    stream.load_state_dict(saved["state"], allow=EVERYTHING)
    got, expected = keys(list(stream)), keys(saved["rows"]) & keys(list(kept))
    assert not expected - got and 0 < (got - expected).total() <= announced(recwarn) <= 8


def test_a_change_of_the_pipeline_moves_on_to_the_present_reading_rules():
    stream = rs.resumable(cases.shuffled(cases.files("dirty/*.csv")).map(dict), on_bad_row="skip")
    stream.load_state_dict(SAVED["skipped csv rows"]["state"], allow={"pipeline"})
    (source,) = stream.state_dict()["plan"]["from"][0]["from"]
    assert source["facts"]["rules"] == 3
