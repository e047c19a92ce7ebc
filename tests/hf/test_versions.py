"""A tree of `datasets` that is not the expected one is never translated in silence."""

import dataclasses
import json
import re
from pathlib import Path

import datasets
import pytest
from datasets import interleave_datasets
from datasets import iterable_dataset as hf

import resumable_streams as rs
from resumable_streams.hf import private
from tests.support.data import ids, load, write_shards


@pytest.fixture
def dataset(tmp_path):
    return load(write_shards(tmp_path, "parquet", [3] * 4))


def test_datasets_5_0_is_refused(dataset, monkeypatch):
    monkeypatch.setattr(datasets, "__version__", "5.0.1")
    with pytest.raises(rs.ResumableError, match=r"datasets 5\.0\.1.*datasets>=5\.1"):
        rs.resumable(dataset)


def test_a_shuffle_in_the_shape_of_5_0_is_refused_on_any_version(dataset):
    shuffled = dataset.shuffle(seed=0)
    parts = [dataset._ex_iterable.shard_data_sources(2, index) for index in range(2)]
    shuffled._ex_iterable.ex_iterable = hf.CyclingMultiSourcesExamplesIterable(parts, "all_exhausted")
    with pytest.raises(rs.ResumableError, match="mixes parts of one source"):
        rs.resumable(shuffled)
    halves = interleave_datasets([dataset.shard(2, index) for index in range(2)])
    assert len(set(ids(rs.resumable(halves.shuffle(seed=0))))) == len(ids(halves))


def test_a_new_setting_is_refused(dataset):
    taken = dataset.take(3)
    taken._ex_iterable.from_the_end = True
    with pytest.raises(rs.ResumableError, match="TakeExamplesIterable has the setting from_the_end=True"):
        rs.resumable(taken)


def test_a_missing_setting_is_refused(dataset):
    taken = dataset.take(3)
    del taken._ex_iterable.n
    with pytest.raises(rs.ResumableError, match="has a shape that this release does not know"):
        rs.resumable(taken)


def test_a_new_stopping_strategy_is_refused(dataset):
    mixed = interleave_datasets([dataset, dataset])
    mixed._ex_iterable.stopping_strategy = "half_exhausted"
    with pytest.raises(rs.ResumableError, match="half_exhausted"):
        rs.resumable(mixed)


def test_a_builder_option_that_is_unknown_replays_unless_it_has_its_default(tmp_path, monkeypatch):
    from datasets.packaged_modules.text.text import Text, TextConfig

    @dataclasses.dataclass
    class Config(TextConfig):
        skip_lines: int = 0

    cast = Text._cast_table
    monkeypatch.setattr(Text, "_cast_table", lambda self, table: cast(self, table).slice(self.config.skip_lines))
    monkeypatch.setattr(Text, "BUILDER_CONFIG_CLASS", Config)
    files = write_shards(tmp_path, "txt", [3])
    assert len(list(rs.resumable(load(files)))) == 3
    with pytest.warns(rs.ResumableWarning, match="the unknown option skip_lines=1: a resume REPLAYS"):
        assert list(rs.resumable(load(files, skip_lines=1))) == list(load(files))[1:]


@pytest.mark.filterwarnings("ignore:Exact, but not immediate")
@pytest.mark.parametrize("allow", [(), {"pipeline", "files"}])
def test_a_new_wrapper_node_never_starts_a_saved_run_again(dataset, allow):
    stream = rs.resumable(dataset)
    next(iter(stream))
    dataset._ex_iterable = type("NewIterable", (hf.SelectColumnsIterable,), {})(dataset._ex_iterable, ["id", "text"])
    with pytest.raises(rs.StateMismatchError, match=r"This state is good.*puts NewIterable over them.*4\.0 to"):
        rs.resumable(dataset).load_state_dict(stream.state_dict(), allow)


def test_a_private_name_that_is_gone_fails_where_it_is_needed(dataset, monkeypatch):
    monkeypatch.delitem(vars(private), "table_cast", raising=False)
    monkeypatch.delattr("datasets.table.table_cast")
    assert list(rs.resumable([1])) == [1]
    with pytest.raises(rs.ResumableError, match=r"datasets\.table\.table_cast is missing.*install datasets 4\.0 to"):
        rs.resumable(dataset)


def test_only_public_names_of_datasets_are_imported():
    sources = [path.read_text() for path in Path(rs.__file__).parent.rglob("*.py")]
    imports = [found for text in sources for found in re.findall(r"^ *from (datasets\S*) import (.*)", text, re.M)]
    assert imports and {module for module, _ in imports} == {"datasets"}
    assert all(name[0].isupper() for _, names in imports for name in names.split(", "))


@pytest.mark.filterwarnings("ignore:Exact, but not immediate")
def test_a_folder_with_several_metadata_files_is_read_in_the_order_of_their_names(tmp_path):
    image = pytest.importorskip("PIL.Image").new("L", (2, 2))
    for number in range(9):
        (folder := tmp_path / "train" / str(number)).mkdir(parents=True)
        image.save(folder / "0.png")
        (folder / "metadata.jsonl").write_text(json.dumps({"file_name": "0.png", "id": number}))
    images = datasets.load_dataset("imagefolder", data_dir=str(tmp_path), split="train", streaming=True)
    assert ids(rs.resumable(images.select_columns("id"))) == list(range(9))
