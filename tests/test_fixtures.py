"""Orders and saved states that every later release must keep.

The files in fixtures/ are promises to users: add to them, and never write one again. For a new format version, run
`python -m tests.test_fixtures`, which writes its states beside the old ones.
"""

import json
import random
import shutil
import tempfile
from itertools import islice
from pathlib import Path

import pytest
from datasets import concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.state.schema import VERSION
from resumable_streams.storage import chunks
from resumable_streams.storage.compression import gzip
from tests.support.data import ids, load

FIXTURES = Path(__file__).parent / "fixtures"


def source(kind):
    return load(sorted((FIXTURES / "data").glob(f"{kind.partition('.')[0]}-*.{kind}")))


def tokens(row):
    return {"input_ids": [row["id"]] * random.randint(1, 9)}


STREAMS = {
    **{
        kind: lambda kind=kind: rs.resumable(source(kind))
        for kind in ("jsonl", "txt", "csv.gz", "parquet", "arrow", "tar.gz")
    },
    "feather": lambda: rs.resumable(source("feather.arrow"), lanes=2),
    "inside a gzip member": lambda: rs.resumable(source("long.jsonl.gz")),
    "shuffle": lambda: rs.resumable(source("jsonl").shuffle(seed=7, buffer_size=8), lanes=3),
    "stratified shuffle": lambda: rs.resumable(source("jsonl").repeat(3).shuffle(seed=7, buffer_size=100)),
    "mix": lambda: rs.resumable(interleave_datasets([source("jsonl"), source("parquet")], [0.7, 0.3], seed=1), lanes=2),
    "concatenate": lambda: rs.resumable(
        concatenate_datasets([source("jsonl"), source("parquet")]).shuffle(seed=2, buffer_size=5)
    ),
    "skip": lambda: rs.resumable(source("parquet").filter(lambda row: row["id"] % 4).skip(5), lanes=2),
    "pack": lambda: rs.resumable(source("jsonl").shuffle(seed=0, buffer_size=8).map(tokens), lanes=2).pack(5),
    "map-style": lambda: rs.resumable([{"id": i} for i in range(50)], lanes=2).shuffle(seed=3),
}
STOP = 13


def outline(rows):
    return [row["input_ids"].tolist() if "input_ids" in row else ids([row])[0] for row in rows]


def second_epoch(name):
    stream = STREAMS[name]()
    stream.set_epoch(1)
    return stream


# A new run has another order in these. Their old orders are pinned below.
REORDERED = ("concatenate", "pack", "shuffle", "stratified shuffle", "mix")


@pytest.mark.parametrize("name", [name for name in STREAMS if name not in REORDERED])
def test_the_order_is_pinned(name):
    assert outline(second_epoch(name)) == json.loads((FIXTURES / "orders.json").read_text())[name]


def test_a_shuffle_of_whole_files_has_the_first_order():
    stream = rs.resumable(source("jsonl"), lanes=3).shuffle(seed=7, buffer_size=8, slice_bytes=0)
    stream.set_epoch(1)
    assert outline(stream) == json.loads((FIXTURES / "orders.json").read_text())["shuffle"]


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("name", STREAMS)
def test_a_saved_state_goes_on_with_the_same_rows(name, version):
    state, stream = json.loads((FIXTURES / f"states-v{version}.json").read_text())[name], STREAMS[name]()
    stream.load_state_dict(state)
    assert outline(stream) == json.loads((FIXTURES / "orders.json").read_text())[name][state["rows"] :]


def write_states():
    """From a copy of the data under a neutral path, since a state records where its files were."""
    global FIXTURES
    target = FIXTURES / f"states-v{VERSION}.json"
    FIXTURES = Path(tempfile.gettempdir(), "fixtures")
    shutil.copytree(target.parent, FIXTURES, dirs_exist_ok=True)
    gzip.CHECKPOINT_EVERY = chunks.CHUNK = 1 << 12
    states = {}
    for name in STREAMS:
        stream = second_epoch(name)
        list(islice(stream, 450 if "member" in name else STOP))
        states[name] = stream.state_dict()
    assert "window" in json.dumps(states)
    with target.open("x") as file:
        json.dump(states, file)


if __name__ == "__main__":
    write_states()
