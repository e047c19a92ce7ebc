"""Data is known by its content, and a match that could go two ways is refused."""

import json
import random
import shutil
from itertools import islice
from pathlib import Path

import pytest
import torch
from datasets import Dataset, concatenate_datasets

import resumable_streams as rs
from tests.support.data import ids, load, through_json, write_shards

EVERYTHING = {"pipeline", "files", "lanes", "weights"}


def stopped(stream, count):
    return ids(islice(stream, count)), through_json(stream.state_dict())


def rest_of(stream, state, allow=(), **options):
    stream.load_state_dict(state, allow=allow, **options)
    return ids(stream)


def reverse(path):
    Path(path).write_bytes(b"".join(reversed(Path(path).read_bytes().splitlines(keepends=True))))


class Shard:
    def __init__(self, first, own=None):
        self.first, self.own, self.handle = first, own, None

    def __len__(self):
        return 100

    def __getitem__(self, index):
        self.handle = "open"
        noise = self.own.randrange(10**6) if self.own else random.randrange(10**6)
        return {"id": self.first + index, "noise": noise, "time": random.SystemRandom().random()}


def test_a_class_is_known_by_its_items_and_sampling_them_opens_nothing():
    stream = rs.resumable(torch.utils.data.Subset(shard := Shard(0), range(100)))
    assert shard.handle is None
    _, state = stopped(stream, 30)
    assert rest_of(rs.resumable(Shard(0)), state) == list(range(30, 100))
    with pytest.raises(rs.StateMismatchError, match="holds other values"):
        rs.resumable(Shard(100)).load_state_dict(state)


@pytest.mark.parametrize("draw", ["random", "getrandbits"])
def test_a_transform_with_its_own_generator_is_refused_and_one_with_the_global_one_is_exact(draw):
    def transformed(generator):
        def noisy(rows):
            noise = [generator.random() if draw == "random" else generator.getrandbits(30) for _ in rows["id"]]
            return {**rows, "noise": noise}

        return rs.resumable(Dataset.from_dict({"id": list(range(20))}).with_transform(noisy))

    _, state = stopped(transformed(random.Random(0)), 5)
    with pytest.raises(rs.StateMismatchError, match="has a generator or a memory of its own"):
        transformed(random.Random(0)).load_state_dict(state)
    (resumed := transformed(random)).load_state_dict(stopped(transformed(random), 5)[1])
    assert list(resumed) == list(transformed(random))[5:]


def test_a_class_with_its_own_generator_is_refused_unless_allowed():
    before, state = stopped(rs.resumable(Shard(0, random.Random(0))), 30)
    with pytest.raises(rs.StateMismatchError, match="has a generator or a memory of its own"):
        rs.resumable(Shard(0, random.Random(0))).load_state_dict(state)
    assert before + rest_of(rs.resumable(Shard(0, random.Random(0))), state, {"pipeline"}) == list(range(100))


def test_another_random_split_is_refused_whatever_is_allowed_also_for_floats():
    def make(seed):
        data = torch.utils.data.TensorDataset(torch.rand(100, 3))
        return rs.resumable(torch.utils.data.random_split(data, [90, 10], torch.Generator().manual_seed(seed))[0])

    next(iter(stream := make(0)))
    make(0).load_state_dict(stream.state_dict())
    with pytest.raises(rs.StateMismatchError, match=r"in another order.*random_split"):
        make(1).load_state_dict(stream.state_dict(), allow=EVERYTHING)


def test_another_shuffle_of_a_table_of_floats_is_refused():
    table = Dataset.from_dict({"y": [row / 3 for row in range(100)]})
    state = rs.resumable(table.shuffle(0)).state_dict()
    rs.resumable(table.shuffle(0)).load_state_dict(state)
    with pytest.raises(rs.StateMismatchError, match="in another order"):
        rs.resumable(table.shuffle(1)).load_state_dict(state, allow=EVERYTHING)


@pytest.mark.parametrize("first", [0, 100])
def test_map_style_data_finds_itself_beside_other_data_of_its_length(first):
    before, state = stopped(rs.resumable(Shard(first)), 30)
    mix = rs.mix({"a": Shard(0), "b": Shard(100)}, {"a": 1, "b": 1}, max_epochs=1)
    assert sorted(before + rest_of(mix, state, EVERYTHING)) == list(range(200))


def test_shards_of_one_size_find_their_source_after_a_move_and_a_swap(tmp_path):
    def lines(count, start):
        return [{"id": row} for row in range(start, start + count)]

    for name, start in (("a", 1000), ("b", 2000)):
        write_shards(tmp_path / "old" / name, "jsonl", [40, 40], start, rows=lines)
    shutil.copytree(tmp_path / "old", tmp_path / "new")

    def make(place, names):
        return rs.resumable(concatenate_datasets([load(sorted((tmp_path / place / each).iterdir())) for each in names]))

    before, state = stopped(make("old", "ab"), 40)
    assert sorted(before + rest_of(make("new", "ba"), state, EVERYTHING)) == [*range(1000, 1080), *range(2000, 2080)]


def test_twin_filters_are_refused_until_they_have_names_and_go_on_where_they_stay(tmp_path):
    dataset = load(write_shards(tmp_path, "jsonl", [200]))

    def even(row):
        return row["id"] % 2 == 0

    def odd(row):
        return row["id"] % 2 == 1

    def make(functions, lanes=1, *, named=False):
        functions = functions if named else [lambda row, each=each: each(row) for each in functions]
        return rs.resumable(concatenate_datasets([dataset.filter(each) for each in functions]), lanes=lanes)

    before, state = stopped(make([even, odd]), 40)
    assert sorted(before + rest_of(make([even, odd], 3), state, {"lanes"})) == list(range(200))
    for lanes in (1, 3):
        with pytest.raises(rs.StateMismatchError, match=r"look alike.*different names"):
            make([odd, even], lanes).load_state_dict(state, allow=EVERYTHING)
    with pytest.warns(rs.ResumableWarning, match=r"filter\(<lambda>\) is filter"):
        (renamed := make([even, odd], named=True)).load_state_dict(state)
    after = rest_of(make([odd, even], named=True), renamed.state_dict(), EVERYTHING)
    assert sorted(before + after) == list(range(200))


def test_a_rewritten_file_that_is_finished_is_refused_and_read_again_when_allowed(tmp_path):
    files = write_shards(tmp_path, "jsonl", [20] * 3)
    _, state = stopped(rs.resumable(load(files)), 30)
    reverse(files[0])
    with pytest.raises(rs.DataChangedError, match=r"part-000\.jsonl has the size it had"):
        rs.resumable(load(files)).load_state_dict(state)
    assert sorted(rest_of(rs.resumable(load(files)), state, {"files"})) == [*range(20), *range(30, 60)]


def test_a_corpus_that_was_all_rewritten_is_all_new_although_few_files_are_sampled(tmp_path):
    files = write_shards(tmp_path, "jsonl", [5] * 40)
    _, state = stopped(rs.resumable(load(files)), 150)
    for path in files:
        reverse(path)
    assert sorted(rest_of(rs.resumable(load(files)), state, {"files"})) == list(range(200))


@pytest.mark.parametrize("rewritten", [0, 1, 2])
@pytest.mark.parametrize("lanes", [1, 2])
def test_the_files_behind_a_hold_out_are_sampled_and_may_never_change(tmp_path, rewritten, lanes):
    files = write_shards(tmp_path, "jsonl", [10] * 60)
    _, state = stopped(rs.resumable(load(files).skip(25), lanes=lanes), 200)
    reverse(files[rewritten])
    with pytest.raises(rs.DataChangedError, match="leak a hold-out"):
        rs.resumable(load(files).skip(25), lanes=lanes).load_state_dict(state, allow=EVERYTHING)


def test_so_are_those_below_a_filter(tmp_path):
    files = write_shards(tmp_path, "jsonl", [30] * 3)

    def make():
        return rs.resumable(load(files).filter(lambda row: row["text"]).skip(5))

    _, state = stopped(make(), 50)
    reverse(files[0])
    with pytest.raises(rs.StateMismatchError, match="leak a hold-out"):
        make().load_state_dict(state, allow=EVERYTHING)


def test_the_samples_cost_as_much_for_many_files_as_for_few(server):
    counts = []
    for files in (40, 120):
        dataset = load(server.urls(write_shards(server.root / str(files), "jsonl", [2] * files)))
        state, resumed = stopped(rs.resumable(dataset), 3)[1], rs.resumable(dataset)
        server.settle(), server.reset()
        resumed.load_state_dict(state)
        counts.append(len(server.requests))
    assert counts[0] == counts[1] <= 16


def swap_ids(spec):
    vocabulary = spec["model"]["vocab"]
    vocabulary["Ġthe"], vocabulary["Ġof"] = vocabulary["Ġof"], vocabulary["Ġthe"]


def add_normalizer(spec):
    spec["normalizer"] = {"type": "Replace", "pattern": {"String": "colour"}, "content": "color"}


@pytest.mark.parametrize("edit", [swap_ids, add_normalizer, lambda spec: spec["model"]["merges"].pop(30_000)])
def test_a_tokenizer_is_known_by_its_whole_definition(gpt2, edit):
    def make(spec):
        return rs.resumable([{"text": "a b"}] * 9).tokenize(type(gpt2).from_str(json.dumps(spec)))

    spec = json.loads(gpt2.to_str())
    state = make(spec).state_dict()
    make(spec | {"decoder": None}).load_state_dict(state)
    edit(spec)
    with pytest.raises(rs.StateMismatchError, match="another vocabulary, or other merges or rules"):
        make(spec).load_state_dict(state)
