"""With one lane and no random stage, the rows are those of `datasets`. CI runs this on the oldest one too."""

import asyncio
import io
import random

import datasets
import numpy as np
import PIL.Image
import pyarrow.compute as pc
import pytest
from datasets import ClassLabel, Features, Value, concatenate_datasets, interleave_datasets

import resumable_streams as rs
from resumable_streams.core.equality import same
from resumable_streams.testing import assert_resumes
from tests.support.data import NEW_DATASETS, ids, load, make_rows, write_shards
from tests.support.marks import numbers_all_rows, quick_first, replays_a_shard, shares_files


async def doubled(row):
    await asyncio.sleep(0.001 * (row["id"] % 3))
    return {"double": 2 * row["id"]}


def mutating(row):
    row["id"] += 1
    return row


def as_numbers(dataset):
    return dataset.map(lambda row: {"v": [row["id"], 1], "x": row["id"] / 3})


PIPELINES = {
    "map": lambda a, b: a.map(lambda row: {"n": len(row["text"])}),
    "map mutating": lambda a, b: a.map(mutating, remove_columns="text"),
    "map options": lambda a, b: a.map(lambda t, k: {"t": t * k}, input_columns="text", fn_kwargs={"k": 2}),
    "map features": lambda a, b: a.map(mutating, features=Features(id=Value("int32"), text=Value("string"))),
    "map indices": lambda a, b: a.map(lambda row, i: {"i": i}, with_indices=True),
    "map batched": lambda a, b: a.map(lambda c: {"n": [len(c["id"])] * len(c["id"])}, batched=True, batch_size=4),
    "map whole": lambda a, b: a.map(lambda c: {"id": c["id"][::-1]}, batched=True, batch_size=None),
    "map more rows": lambda a, b: a.map(
        lambda c: {"id": c["id"] * 2}, batched=True, batch_size=5, remove_columns="text"
    ),
    "map drop last": lambda a, b: a.map(lambda c, i: {"i": i}, True, batched=True, batch_size=5, drop_last_batch=True),
    "map async": lambda a, b: a.map(doubled),
    "filter": lambda a, b: a.filter(lambda row: row["id"] % 3),
    "filter batched": lambda a, b: a.filter(lambda c: [i % 2 == 0 for i in c["id"]], batched=True, batch_size=3),
    "filter indices": lambda a, b: a.filter(lambda i, k: k % 2 == 0, True, "id"),
    "rename": lambda a, b: a.rename_column("id", "number"),
    "remove": lambda a, b: a.remove_columns("text"),
    "select": lambda a, b: a.select_columns(["text", "id"]),
    "add column": lambda a, b: a.add_column("extra", list(range(100, 200))),
    "cast": lambda a, b: a.cast(Features(id=Value("float64"), text=Value("large_string"))),
    "cast label": lambda a, b: a.cast(Features(id=ClassLabel(num_classes=99), text=Value("string"))),
    "cast then map": lambda a, b: a.cast(Features(id=Value("string"), text=Value("string"))).map(dict),
    "torch": lambda a, b: a.with_format("torch"),
    "numpy": lambda a, b: a.with_format("numpy"),
    "torch after map": lambda a, b: as_numbers(a).with_format("torch"),
    "map in torch": lambda a, b: a.with_format("torch").map(lambda row: {"y": row["id"].float() / 2}),
    "batched in numpy": lambda a, b: a.with_format("numpy").map(lambda c: {"y": c["id"] * 2}, batched=True),
    "arrow": lambda a, b: a.with_format("arrow"),
    "pandas": lambda a, b: a.with_format("pandas"),
    "map in arrow": lambda a, b: a.with_format("arrow").map(
        lambda t: t.append_column("n", pc.utf8_length(t["text"])), batched=True, batch_size=4
    ),
    "map in pandas": lambda a, b: (
        a.with_format("pandas").map(lambda f: f.assign(y=f["id"] * 2), batched=True).with_format(None)
    ),
    "take": lambda a, b: a.take(11),
    "take none": lambda a, b: concatenate_datasets([a._resolve_features().take(0), b]),
    "take too many": lambda a, b: a.take(1000),
    "skip": lambda a, b: a.skip(9),
    "skip then take": lambda a, b: a.skip(3).map(mutating).take(9).skip(2),
    "filter skip take": lambda a, b: a.filter(lambda row: row["id"] % 2).skip(2).take(5),
    "repeat": lambda a, b: a.take(5).repeat(3),
    "repeat for ever": lambda a, b: b.repeat(None).take(17),
    "batch": lambda a, b: a.batch(4),
    "batch drop": lambda a, b: a.batch(4, drop_last_batch=True),
    "shard": lambda a, b: a.shard(2, 0, contiguous=False),
    "concatenate": lambda a, b: concatenate_datasets([a, b.map(mutating)]),
    "concatenate other columns": lambda a, b: concatenate_datasets([a, b.rename_column("text", "body")]),
    "columns side by side": lambda a, b: concatenate_datasets(
        [a.select_columns("id"), a.select_columns("text")], axis=1
    ),
    "first exhausted": lambda a, b: interleave_datasets([a, b]),
    "all exhausted": lambda a, b: interleave_datasets([b, a], stopping_strategy="all_exhausted"),
}
NEWER = {
    "concatenate shard": lambda a, b: concatenate_datasets([a, b]).shard(2, 1),
    "filter in arrow": lambda a, b: a.with_format("arrow").filter(lambda t: pc.greater(t["id"], 4), batched=True),
    "batch in torch": lambda a, b: a.with_format("torch").batch(4),
    "batch by column": lambda a, b: a.map(lambda row: {"g": row["id"] // 4}).batch(by_column="g"),
    "reshard": lambda a, b: a.reshard(),
    "reshard and shard": lambda a, b: a.reshard().shard(2, 1, contiguous=False),
    "without replacement": lambda a, b: interleave_datasets(
        [a, b], stopping_strategy="all_exhausted_without_replacement"
    ),
}
PIPELINES |= NEWER if NEW_DATASETS else {}


def rows_of_datasets(name, a, b):
    # On tables, `skip` of datasets 4.8 gives skipped rows, and its axis=1 drops a source. After a map they are right.
    if datasets.__version__.startswith("4.8.") and name in ("skip", "columns side by side"):
        a = a.map(dict)
    return list(PIPELINES[name](a, b))


@pytest.mark.parametrize("kind", quick_first(1, ["parquet", "jsonl", "csv"]))
@pytest.mark.parametrize("name", PIPELINES)
def test_rows_of_datasets(tmp_path, name, kind):
    a, b = load(write_shards(tmp_path, kind, [9, 1, 12])), load(write_shards(tmp_path, kind, [6], 50, "b"))
    dataset = PIPELINES[name](a, b)
    expected, rows = rows_of_datasets(name, a, b), assert_resumes(lambda: rs.resumable(dataset))
    assert "REPLAYS" not in rs.resumable(dataset).explain()
    assert expected and len(rows) == len(expected)
    for got, wanted in zip(rows, expected):
        if name == "pandas" and kind == "csv":  # `datasets` keeps pandas' own metadata there
            got, wanted = got.to_dict("records"), wanted.to_dict("records")
        elif "arrow" in name and kind == "csv":  # and, from pandas 3, large strings
            got, wanted = got.to_pylist(), wanted.to_pylist()
        assert same(got, wanted), (got, wanted)


@pytest.mark.parametrize(
    "name", ["map indices", "add column", "columns side by side", "filter skip take", "skip", "take"]
)
@numbers_all_rows
def test_stages_that_count_rows_agree_on_any_lanes(tmp_path, name):
    a, b = load(write_shards(tmp_path, "jsonl", [9, 1, 12])), load(write_shards(tmp_path, "jsonl", [6], 50, "b"))
    dataset = PIPELINES[name](a, b)
    rows = assert_resumes(lambda: rs.resumable(dataset, lanes=3))
    assert sorted(rows, key=lambda row: row["id"]) == rows_of_datasets(name, a, b)


def png(shade):
    sink = io.BytesIO()
    PIL.Image.new("L", (2, 2), shade).save(sink, "png")
    return sink.getvalue()


@pytest.mark.parametrize("threads", [0, 2])
def test_images_decode(tmp_path, threads):
    table = datasets.Dataset.from_dict({"image": [{"bytes": png(i), "path": None} for i in range(11)]})
    table.cast_column("image", datasets.Image()).to_parquet(path := str(tmp_path / "a.parquet"))
    dataset = load(path).decode(num_threads=threads)
    assert [row["image"].getpixel((0, 0)) for row in assert_resumes(lambda: rs.resumable(dataset))] == list(range(11))
    assert same(list(rs.resumable(load(path).decode(False))), list(load(path).decode(False)))
    assert same(list(rs.resumable(load(path).with_format("torch"))), list(load(path).with_format("torch")))


@replays_a_shard
def test_image_folder_replays(tmp_path):
    for i in range(6):
        (folder := tmp_path / f"class{i % 2}").mkdir(exist_ok=True)
        (folder / f"{i}.png").write_bytes(png(i))
    dataset = datasets.load_dataset("imagefolder", data_dir=str(tmp_path), split="train", streaming=True)

    def plain(rows):
        return [(row["image"].getpixel((0, 0)), row["label"]) for row in rows]

    assert plain(assert_resumes(lambda: rs.resumable(dataset))) == plain(dataset)


def numbers(shards):
    for shard in shards:
        for i in range(20):
            yield {"id": 20 * shard + i, "noise": random.random() + np.random.rand()}


@pytest.mark.parametrize("lanes", [1, 2, 5])
@replays_a_shard
@shares_files
def test_generators_replay_with_their_random_numbers(lanes):
    def make():
        dataset = datasets.IterableDataset.from_generator(numbers, gen_kwargs={"shards": [0, 1, 2]})
        return rs.resumable(dataset.shuffle(seed=1, buffer_size=7), lanes=lanes)

    rows = assert_resumes(make, stops=range(0, 61, 5))
    assert sorted(ids(rows)) == list(range(60))
    assert len({row["noise"] for row in rows}) == 60


@replays_a_shard
def test_a_generator_that_changes_is_refused():
    def make(start):
        return rs.resumable(datasets.IterableDataset.from_generator(lambda: iter(make_rows(40, start))))

    stream = make(0)
    rows = iter(stream)
    for _ in range(20):
        next(rows)
    resumed = make(1)
    resumed.load_state_dict(stream.state_dict())
    with pytest.raises(rs.DataChangedError, match="another row 16"):
        list(resumed)


@replays_a_shard
def test_in_memory_shards_with_an_unseeded_shuffle():
    def make():
        return rs.resumable(datasets.Dataset.from_list(make_rows(30)).to_iterable_dataset(6).shuffle(buffer_size=3))

    stream, resumed = make(), make()
    rows = iter(stream)
    head = [next(rows) for _ in range(11)]
    resumed.load_state_dict(stream.state_dict())
    assert sorted(ids([*head, *resumed])) == list(range(30))


def test_an_unknown_node_replays_and_says_so(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [9, 30])).map(mutating)._step(3, 1).map(mutating)
    with pytest.warns(rs.ResumableWarning, match="StepExamplesIterable is unknown"):
        assert assert_resumes(lambda: rs.resumable(dataset)) == list(dataset)


def test_a_file_listed_twice_is_read_twice(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [5]) * 2).shuffle(seed=0, buffer_size=3)
    assert sorted(ids(assert_resumes(lambda: rs.resumable(dataset, lanes=3)))) == sorted([*range(5)] * 2)


def test_a_shuffled_concatenation_keeps_its_sources_and_their_hold_out(tmp_path):
    a, b = load(write_shards(tmp_path, "jsonl", [9, 9, 9])), load(write_shards(tmp_path, "parquet", [9, 9], 50, "b"))
    dataset = concatenate_datasets([a.skip(10), b.map(dict)]).shuffle(seed=3, buffer_size=4)
    assert sorted(ids(assert_resumes(lambda: rs.resumable(dataset, lanes=2)))) == [*range(10, 27), *range(50, 68)]
    assert rs.resumable(dataset).explain().count(" shards, ") == 2


@pytest.mark.parametrize("wrong", ["c4", {"a": 1}, iter([]), datasets.IterableDatasetDict()])
def test_what_is_no_dataset_is_refused(wrong):
    with pytest.raises(TypeError, match="Pass"):
        rs.resumable(wrong)
