import json
from itertools import islice
from pathlib import Path

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from resumable_streams.cli import main
from tests.support.data import load, write_shards


@pytest.fixture
def files(tmp_path):
    files = write_shards(tmp_path / "data", "jsonl", [9000, 9000, 9000])
    loader = rs.ResumableLoader(rs.resumable(load(files), lanes=2), 100)
    list(islice(loader, 100))
    loader.save(tmp_path / "saved")
    return list(map(Path, files))


def test_inspect(files, tmp_path, capsys):
    assert main(["inspect", str(tmp_path / "saved"), "--json"]) == 0
    summary = json.loads(capsys.readouterr().out)
    assert (summary["step"], summary["rows"]) == (100, 10_000) and summary["share"] == pytest.approx(0.37, abs=0.09)
    assert [(lane["rows"], lane["open"][0]["file"]) for lane in summary["lanes"]] == [
        (5000, str(files[0])),
        (5000, str(files[2])),
    ]
    offset = summary["lanes"][0]["open"][0]["offset"]
    assert 3500 < json.loads(files[0].read_bytes()[offset:].splitlines()[0])["id"] <= 5000
    main(["inspect", str(tmp_path / "saved")])
    text = capsys.readouterr().out
    assert "step 100, epoch 0, 10,000 rows" in text and f"{files[0]}  offset {offset:,}" in text


def test_inspect_a_stock_loaders_state(files, tmp_path, capsys):
    loader = StatefulDataLoader(rs.resumable(load(files)), 10)
    list(islice(loader, 3))
    torch.save(loader.state_dict(), tmp_path / "state.pt")
    assert main(["inspect", str(tmp_path / "state.pt")]) == 0 and "30 rows" in capsys.readouterr().out


def test_inspect_finds_the_state_in_a_folder_of_accelerate_and_names_trainers_checkpoints(files, tmp_path, capsys):
    (folder := tmp_path / "out" / "checkpoint-100").mkdir(parents=True)
    (tmp_path / "saved").rename(folder / "data_loader")
    assert main(["inspect", str(folder)]) == 0 and "10,000 rows" in capsys.readouterr().out
    assert main(["inspect", str(folder.parent)]) == 2 and "checkpoint-100" in capsys.readouterr().err


def test_verify(files, tmp_path, capsys):
    command = ["verify", str(tmp_path / "saved")]
    assert main(command) == 0 and "3 files fit" in capsys.readouterr().out
    files[0].write_bytes(files[0].read_bytes().replace(b"row", b"Row"))
    files[1].unlink()
    assert main(command) == 1
    text = capsys.readouterr().out
    assert "part-000.jsonl has the size it had" in text and "part-001.jsonl was there" in text
    assert main(["verify", str(tmp_path)]) == 2 and "data_state.json is missing" in capsys.readouterr().err


def test_a_progress_bar(files, capsys):
    assert sum(1 for _ in rs.with_progress(rs.resumable(load(files)))) == 27_000
    assert "100%" in capsys.readouterr().err


@pytest.mark.parametrize("content", [Path("object"), b"", b"not a pickle", b"PK\3\4 cut off"])
def test_a_pt_file_that_cannot_be_loaded_safely(tmp_path, capsys, content):
    path = tmp_path / "state.pt"
    path.write_bytes(content) if isinstance(content, bytes) else torch.save({"state": content}, path)
    assert main(["inspect", str(path)]) == 2
    assert "cannot be loaded safely" in (message := capsys.readouterr().err) and message.count("\n") == 1
