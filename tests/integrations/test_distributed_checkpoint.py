import json
from itertools import islice

import pytest
import torch.distributed.checkpoint as dcp

import resumable_streams as rs
from tests.support.data import batch_ids, flat, load, write_shards

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def test_a_change_needs_allow_and_finds_the_files_of_a_long_list(tmp_path):
    files = write_shards(tmp_path, "jsonl", [2] * 300)  # too many for the state itself to list
    loader = rs.ResumableLoader(load(files[:-1]), 4)
    before = flat(batch_ids(islice(loader, 10)))
    dcp.save({"data": rs.CheckpointEntry(loader)}, checkpoint_id=tmp_path / "dcp")
    changed = rs.ResumableLoader(load([files[-1], *files[:100], *files[101:-1]]), 4)
    with pytest.raises(rs.StateMismatchError, match="manifest"):
        changed.load_state_dict(loader.gather_state(), allow={"files"})
    with pytest.raises(rs.DataChangedError, match=r"allow= goes to rs.CheckpointEntry"):
        dcp.load({"data": rs.CheckpointEntry(changed)}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"data": rs.CheckpointEntry(changed, allow={"files"})}, checkpoint_id=tmp_path / "dcp")
    assert sorted(before + flat(batch_ids(changed))) == [row for row in range(600) if row not in (200, 201)]


def test_an_entry_of_the_first_release_loads(tmp_path):
    files = write_shards(tmp_path, "jsonl", [30])
    loader, resumed = rs.ResumableLoader(load(files), 4), rs.ResumableLoader(load(files), 4)
    list(islice(loader, 3))
    dcp.save({"data": {"json": json.dumps(loader.gather_state())}}, checkpoint_id=tmp_path / "dcp")
    dcp.load({"data": rs.CheckpointEntry(resumed)}, checkpoint_id=tmp_path / "dcp")
    assert flat(batch_ids(resumed)) == list(range(12, 30))
