import json
from collections import Counter
from dataclasses import replace
from importlib import import_module
from itertools import islice, pairwise
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

import resumable_streams as rs
from tests.support.data import flat, load, write_shards
from tests.support.jobs import from_step, job, whole

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]
PACKED = {"labels": True, "position_ids": True, "segment_ids": True}


@pytest.fixture
def titan():
    pytest.importorskip("torchtitan")
    return import_module("tests.support.titan")


def documents(count, start, words=None):
    """Each repeats its number, which is at least 1. The longest fill more than a row."""
    return [{"text": f"{n} " * (words or 1 + n * 7 % 20)} for n in range(start + 1, start + count + 1)]


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [40, 13, 31], rows=documents)


def shuffled(files, seed=0, lanes=6):
    return lambda: rs.resumable(load(files).shuffle(seed=seed, buffer_size=10), lanes=lanes)


def run(folder, ranks, kill_at=None, **options):
    return job(
        folder, ranks, lambda record: import_module("tests.support.titan").train(folder, record, **options), kill_at
    )


def unbroken(titan, folder, **options):
    steps = {}
    titan.train(folder, lambda step, rows: steps.setdefault(step, []).extend(rows), **options)
    return {step: sorted(rows) for step, rows in steps.items()}


@pytest.mark.parametrize(("async_mode", "ranks", "rows"), [("disabled", 1, 4), ("async", 3, 1)])
def test_killed_on_two_ranks_and_resumed_on_others(titan, files, tmp_path, async_mode, ranks, rows):
    options = {"dataset": shuffled(files), "steps": 10}  # a pass over the data has less than 6 steps
    expected = unbroken(titan, tmp_path / "unbroken", **options)
    first, died = run(tmp_path / "run", 2, kill_at=3 * 3 + 1, async_mode=async_mode, num_workers=1, **options)
    assert died is None and first == {step: expected[step] for step in (1, 2, 3)}
    assert whole(run(tmp_path / "run", ranks, rows=rows, **options)) == from_step(expected, 3)


def test_the_parts_of_one_model_get_the_same_rows(titan, files, tmp_path):
    options = {"dataset": shuffled(files, lanes=3), "steps": 4}  # with 3 lanes, rows move between the 2 models
    expected = unbroken(titan, tmp_path / "unbroken", **options | {"steps": 8})

    def train(record):
        seen = import_module("tests.support.titan").train(
            tmp_path / "run", record, tensor_parallel=2, validates=True, **options
        )
        torch.distributed.all_gather_object(of_ranks := [None] * 4, seen)
        return of_ranks

    outcome = job(tmp_path / "run", 4, train)
    assert whole(outcome) == {step: expected[step] for step in range(1, 5)}
    of_ranks, _ = outcome[1]
    assert of_ranks[0] == of_ranks[1] != of_ranks[2] == of_ranks[3]
    assert unbroken(titan, tmp_path / "run", **options | {"steps": 8}) == from_step(expected, 5)


def test_a_changed_pipeline_is_refused_and_with_allow_gives_each_row_once(titan, tmp_path):
    def one_a_row(count, start):  # so that none is partly used at the change
        return documents(count, start, words=titan.CONTEXT - 2)

    files = write_shards(tmp_path / "data", "jsonl", [50, 15, 31], rows=one_a_row)
    before = whole(run(tmp_path, 2, dataset=shuffled(files), steps=2, repeat=False))
    changed = {"dataset": shuffled(files, seed=1), "steps": 100, "repeat": False}
    with pytest.raises(rs.StateMismatchError, match=r"(?s)seed.*allow=.*pipeline.*goes to ResumableDataLoader.Config"):
        unbroken(titan, tmp_path, **changed)
    after = whole(run(tmp_path, 2, allow={"pipeline"}, **changed))  # both ranks run out on the same step
    assert (list(before), list(after)) == ([1, 2], [3, 4, 5, 6, 7, 8])
    assert sorted(row[1] for row in flat([*before.values(), *after.values()])) == list(range(1, 97))


def test_a_checkpoint_of_torchtitans_own_loader_is_refused_unless_excluded(titan, files, tmp_path):
    state = {"version": 1, "dp_world_size": 1, "dp_rank_0": {"next_index": 7}}
    options = {"dataset": shuffled(files), "steps": 4}
    expected = unbroken(titan, tmp_path, **options | {"steps": 2})
    folder = tmp_path / "checkpoint" / "step-2"
    dcp_to_torch_save(folder, tmp_path / "saved.pt")
    dcp.save(torch.load(tmp_path / "saved.pt", weights_only=False) | {"dataloader": state}, checkpoint_id=folder)
    with pytest.raises(dcp.CheckpointException, match=r"Missing key.*dataloader\.json"):
        unbroken(titan, tmp_path, **options)
    assert unbroken(titan, tmp_path, exclude=["dataloader"], **options) == {3: expected[1], 4: expected[2]}


def targets(microbatches):
    """How often each token is to be predicted from each other one."""
    pairs = flat(zip(each.input.tolist(), each.labels.tolist()) for each in microbatches)
    return Counter(pair for pair in pairs if pair[1] != -100)


@pytest.mark.parametrize("mtp_layers", [0, 1])
def test_microbatches_hold_next_token_targets(titan, tmp_path, mtp_layers):
    from torchtitan.components.data import TokenizedTrainingMicrobatch

    files = write_shards(tmp_path, "jsonl", [10], rows=documents)
    config = titan.ResumableDataLoader.Config(
        dataset=lambda: rs.resumable(load(files), origin_column="origin"), repeat=False, num_mtp_layers=mtp_layers
    )
    found = list(titan.build(config, tmp_path, rows=4))
    texts = [[titan.BOS, *map(int, row["text"].split()), titan.EOS] for row in documents(10, 0)]
    tokens, size = flat(texts), titan.CONTEXT
    assert flat(each.input[~each.padding_mask].tolist() for each in found) == tokens
    # torchtitan predicts each token of a document from the one before. Here the first of a row is left out.
    cut = Counter((tokens[at - 1], tokens[at]) for at in range(size, len(tokens), size))
    assert targets(found) == Counter(flat(map(pairwise, texts))) - cut
    assert found[-1].padding_mask.any()
    for each in found:
        assert type(each) is TokenizedTrainingMicrobatch and each.input.shape == (4 * size,)
        assert each.loss_token_counts.shape == ((2,) if mtp_layers else ())
        assert each.loss_token_counts.reshape(-1)[0] == (each.labels != -100).sum()
        starts = (each.input == titan.BOS) | (torch.arange(4 * size) % size == 0)
        assert torch.equal((each.positions == 0)[~each.padding_mask], starts[~each.padding_mask])


def test_validation_reads_the_same_rows_each_time_and_leaves_the_training_alone(titan, files, tmp_path):
    stream = shuffled(files)()
    config = titan.ResumableDataLoader.Config(dataset=lambda: stream)
    expected = [each.input.tolist() for each in islice(titan.build(config, tmp_path), 3)]
    found, passes = [], []
    for microbatch in islice(titan.build(config, tmp_path), 3):
        found.append(microbatch.input.tolist())
        validation = titan.build(replace(config, repeat=False), tmp_path)  # as `Validator` does for steps=-1
        passes.append(flat(each.input[~each.padding_mask].tolist() for each in validation))
        validation.close()
    assert found == expected and passes[0] == passes[1] == passes[2]
    assert Counter(token for token in passes[0] if token < titan.WORDS) == {n: 1 + n * 7 % 20 for n in range(1, 85)}


def test_a_packed_mix_ends_at_its_max_epochs(titan, files, tmp_path):
    def mixed():
        sources = {name: rs.resumable(load(path)).tokenize(words) for name, path in zip("abc", files)}
        stream = rs.mix(sources, dict.fromkeys("abc", 1), by="tokens", max_epochs=2)
        return stream.pack(titan.CONTEXT, strategy="best_fit", **PACKED)

    def words(texts):
        return [list(map(int, text.split())) for text in texts]

    found = list(islice(titan.build(titan.ResumableDataLoader.Config(dataset=mixed), tmp_path), 1000))
    learned = Counter(flat(each.labels[each.labels != -100].tolist() for each in found))
    # All tokens but the first of each part of a document.
    assert learned == Counter({n: 2 * (n * 7 % 20 - n * 7 % 20 // titan.CONTEXT) for n in range(1, 85)})


def test_bad_settings_are_refused(titan, files, tmp_path):
    config = titan.ResumableDataLoader.Config(dataset=lambda: load(files))
    json.dumps(config.to_dict())  # torchtitan logs this
    with pytest.raises(TypeError, match="dataset=lambda"):
        replace(config, dataset=load(files))
    with pytest.raises(rs.ResumableError, match=r"must be a multiple of that. It is 24"):
        titan.build(config, tmp_path, rows=1.5)
    with pytest.raises(rs.ResumableError, match=r"degree is 2.*torchft"):
        titan.build(config, tmp_path, dp_rank=1, dp_world_size=2)
    # The first documents have 10, 17, 4 and 11 tokens, so two rows of 16 hold 10 + 6 and 11 + 4 + 1.
    with pytest.raises(rs.ResumableError, match="has 5 documents, and max_num_documents is 4"):
        next(iter(titan.build(replace(config, max_num_documents=4), tmp_path)))
    next(iter(titan.build(replace(config, max_num_documents=5), tmp_path)))
    tokenized = rs.resumable(load(files)).tokenize(lambda texts: [[1, 2]] * len(texts))
    for stream in (tokenized.pack(8, **PACKED), tokenized.pack(16, labels=True)):
        with pytest.raises(rs.ResumableError, match=r"End the stream with .pack\(16, labels=True"):
            next(iter(titan.build(replace(config, dataset=lambda stream=stream: stream), tmp_path)))


def test_the_manuals_configs_give_microbatches(titan, tmp_path, monkeypatch):
    for folder in ("data", "data/web", "data/code"):
        write_shards(tmp_path / folder, "jsonl", [50, 50], rows=documents)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(titan, "CONTEXT", 4096)
    names = titan.samples_of(Path(__file__).parents[2] / "docs" / "torchtitan.md")
    for name in ("dataloader", "mixed"):
        assert next(iter(titan.build(names[name], tmp_path))).loss_token_counts > 4096
