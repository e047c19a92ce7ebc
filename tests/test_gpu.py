"""Pinned memory and NCCL. Each test skips without a GPU, and has a heavy twin that runs the same body on CPU and gloo.

CUDA is used only in rank processes, since a process that has used it cannot fork one that does.
"""

import os
from itertools import islice

import pytest
import torch
import torch.distributed as dist

import resumable_streams as rs
from tests.support.data import batch_ids, flat, load, through_json, write_shards
from tests.support.ranks import results_on_ranks

# Ranks are forked from a server that has imported transformers. Its look for a GPU must not start CUDA there.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

needs_gpu = pytest.mark.skipif(not (torch.cuda.is_available() and dist.is_nccl_available()), reason="needs a GPU")
pytestmark = pytest.mark.parametrize(
    "kind", [pytest.param("cuda", marks=needs_gpu), pytest.param("cpu", marks=pytest.mark.heavy)]
)


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [50, 7, 39])


def shuffled(files):
    return rs.resumable(load(files).shuffle(seed=0, buffer_size=10), lanes=3)


def join(kind, store, rank=0, ranks=1):
    """Replaces the default group by NCCL's, or on CPU by another of gloo. Gives this rank's device."""
    if dist.is_initialized():
        dist.destroy_process_group()
    device = torch.device("cpu")
    if kind == "cuda":
        torch.cuda.set_device(device := torch.device("cuda", rank % torch.cuda.device_count()))
    torch.zeros(1, device=device)  # as in training, CUDA is running by the time that workers are forked
    backend = "nccl" if kind == "cuda" else "gloo"
    dist.init_process_group(backend, init_method=f"file://{store}", rank=rank, world_size=ranks)
    return device


def nested(rows):
    ids = torch.tensor([row["id"] for row in rows])
    return {"id": ids, "more": [ids.float(), (ids.bfloat16(), "a text")]}


@pytest.mark.parametrize("collate_fn", [None, nested])
@pytest.mark.parametrize(("workers", "collate_in"), [(0, "main"), (2, "main"), (2, "workers")])
def test_batches_are_pinned_and_resume(kind, files, tmp_path, workers, collate_in, collate_fn):
    def run(rank):
        device, found = join(kind, tmp_path / "store"), []
        for batches in (5, None):
            options = {"pin_memory": True, "collate_in": collate_in, "timeout": 60}
            with rs.ResumableLoader(shuffled(files), 4, workers, collate_fn, **options) as loader:
                if found:
                    loader.load(tmp_path / "checkpoint")
                for batch in islice(loader, batches):
                    tensors = [batch["id"], *([batch["more"][0], batch["more"][1][0]] if collate_fn else [])]
                    assert [tensor.is_pinned() for tensor in tensors] == [kind == "cuda"] * len(tensors)
                    found.append(batch["id"].to(device, non_blocking=True))  # the copy may outlive the batch
                loader.save(tmp_path / "checkpoint")
        assert not next(iter(rs.ResumableLoader(shuffled(files), 4)))["id"].is_pinned()
        dist.destroy_process_group()
        return [ids.tolist() for ids in found]

    assert results_on_ranks(1, run) == [batch_ids(rs.ResumableLoader(shuffled(files), 4))]


def test_saving_and_loading_beside_the_default_group(kind, files, tmp_path):
    """NCCL refuses two ranks on one GPU at its first collective. So with one GPU, any use of it by the loader fails."""

    def run(rank, ranks, steps, resume=None):
        device, found = join(kind, tmp_path / f"store-{ranks}", rank, ranks), []
        can_reduce = kind == "cpu" or ranks <= torch.cuda.device_count()
        with rs.ResumableLoader(shuffled(files), 12 // ranks, 1, pin_memory=True, timeout=60) as loader:
            if resume:
                resume(loader)
            for batch in islice(loader, steps):
                found.append(batch["id"].tolist())
                if can_reduce:
                    dist.all_reduce(rows := torch.ones_like(batch["id"], device=device).sum())
                    assert rows.item() == 12
            loader.save(tmp_path / f"checkpoint-{ranks}")
            state = through_json(loader.gather_state())
        dist.destroy_process_group()
        return found, state

    def steps_of(results):
        assert all(state == results[0][1] for _, state in results)
        return [sorted(flat(step)) for step in zip(*(found for found, _ in results), strict=True)]

    first = results_on_ranks(2, lambda rank: run(rank, 2, 3))  # 2 ranks do not divide the lanes, so rows move
    second = results_on_ranks(3, lambda rank: run(rank, 3, 2, lambda loader: loader.load(tmp_path / "checkpoint-2")))
    third = results_on_ranks(1, lambda rank: run(rank, 1, None, lambda loader: loader.load_state_dict(second[0][1])))
    expected = [sorted(ids) for ids in batch_ids(rs.ResumableLoader(shuffled(files), 12))]
    assert steps_of(first) + steps_of(second) + steps_of(third) == expected


@pytest.mark.parametrize("ranks", [1, 2])
def test_trainer_killed_and_resumed(kind, files, tmp_path, ranks):
    transformers = pytest.importorskip("transformers")
    from resumable_streams.trainer import ResumableTrainer
    from tests.support import training

    if kind == "cuda" and ranks > torch.cuda.device_count():
        pytest.skip(f"needs {ranks} GPUs")
    make_arguments, make_model, collator = transformers.TrainingArguments, training.tiny_gpt2, training.masking_collator

    def train(name, folder, ranks, **options):
        def make_trainer(dataset, arguments):
            rank = dist.get_rank() if dist.is_initialized() else 0
            # Also for one rank: without these, Trainer would spread each batch over all of the machine's GPUs.
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
            os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
            join(kind, tmp_path / f"store-{name}", rank, ranks)
            arguments = make_arguments(**arguments)
            trainer = ResumableTrainer(make_model(), arguments, collator, dataset, lanes=2)
            assert (trainer.model.device.type, arguments.world_size) == (kind, ranks)
            return trainer

        options |= {"use_cpu": kind == "cpu", "dataloader_num_workers": 1, "gradient_accumulation_steps": 4 // ranks}
        dataset = training.shuffled(files)
        return training.train(tmp_path / folder, dataset, ranks=ranks, make_trainer=make_trainer, **options)

    expected = training.rows_by_step(training.finished(train("unbroken", "unbroken", 1))[0])
    _, results = train("killed", "run", ranks, stop=(training.KILL, "inside", 6))
    assert results == [None] * ranks
    steps, _ = training.finished(train("resumed", "run", 1, resume=True))
    assert training.rows_by_step(steps) == {step: expected[step] for step in range(5, 9)}
