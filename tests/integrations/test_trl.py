import pytest

import resumable_streams as rs
from tests.support.data import flat, load, write_shards

pytestmark = [pytest.mark.heavy, pytest.mark.timeout(900)]


@pytest.fixture
def files(tmp_path):
    return write_shards(tmp_path / "data", "jsonl", [90, 60])


@pytest.fixture
def sft_trainer(gpt2):
    vocabulary = gpt2.to_str()

    def make(dataset, arguments, **options):
        from tokenizers import Tokenizer
        from transformers import PreTrainedTokenizerFast
        from trl import SFTConfig

        from resumable_streams.trl import ResumableSFTTrainer
        from tests.support.training import tiny_gpt2

        tokenizer = PreTrainedTokenizerFast(tokenizer_object=Tokenizer.from_str(vocabulary), eos_token="<|endoftext|>")
        config = SFTConfig(**{"max_length": 30, "bf16": False, "loss_type": "nll", "use_cpu": True} | arguments)
        return ResumableSFTTrainer(tiny_gpt2(len(tokenizer)), config, None, dataset, None, tokenizer, **options)

    return make


def streams(files, gpt2):
    def plain():
        return load(files).shuffle(seed=0, buffer_size=20)

    vocabulary = gpt2.to_str()

    def packed():
        from tokenizers import Tokenizer

        stream = rs.resumable(plain()).tokenize(Tokenizer.from_str(vocabulary))
        return stream.pack(40, eos_token_id=50256, labels=True, position_ids=True)

    return {"plain": plain, "wrapped": lambda: rs.resumable(plain()), "packed": packed}


@pytest.mark.parametrize(
    ("kind", "packing"), [("plain", False), ("plain", True), ("wrapped", False), ("wrapped", True), ("packed", False)]
)
def test_killed_on_two_ranks_and_resumed_on_one_to_three(files, tmp_path, gpt2, sft_trainer, kind, packing):
    from tests.support.training import KILL, finished, train

    def sft(folder, ranks, **options):
        options |= {"packing": packing, "per_device_train_batch_size": 1, "gradient_accumulation_steps": 3}
        dataset = streams(files, gpt2)[kind]
        return train(tmp_path / folder, dataset, ranks=ranks, make_trainer=sft_trainer, max_steps=6, **options)

    def rows(steps):
        return {step: sorted(flat(call["ids"] for call in calls)) for step, calls in steps.items() if step > 2}

    expected, whole = finished(sft("unbroken", 2))
    assert sft("run", 2, stop=(KILL, "inside", 4))[1] == [None, None]
    resume = str(tmp_path / "run" / "checkpoint-2")
    steps, resumed = finished(sft("same", 2, resume=resume))
    assert steps == {step: expected[step] for step in range(3, 7)} and resumed["weights"] == whole["weights"]
    assert rows(finished(sft("other", 3 if packing else 1, resume=resume))[0]) == rows(expected)


def test_a_wrapped_stream_gets_the_rows_that_trl_gives_a_plain_one(files, tmp_path, sft_trainer):
    def rows(dataset):
        trainer = sft_trainer(dataset, {"output_dir": tmp_path, "max_steps": 1, "max_length": 9})
        return [(list(row["input_ids"]), list(row["labels"])) for row in trainer.train_dataset]

    assert rows(rs.resumable(load(files))) == rows(load(files)) != []


@pytest.mark.parametrize("strategy", ["bfd", "bfd_split", "wrapped"])
def test_packing_a_wrapped_stream_keeps_every_document(files, tmp_path, gpt2, sft_trainer, strategy):
    arguments = {"output_dir": tmp_path, "max_steps": 1, "packing": True, "packing_strategy": strategy}
    trainer = sft_trainer(rs.resumable(load(files)), arguments | {"max_length": 60})
    batches = list(trainer.get_train_dataloader())
    text = "".join(gpt2.decode(batch["input_ids"].flatten().tolist()) for batch in batches)
    assert [text.count(f"row {number} ") for number in range(150)] == [1] * 150
    if strategy != "wrapped":
        starts = [batch["input_ids"][batch["position_ids"] == 0].tolist() for batch in batches]
        assert flat(starts).count(gpt2.encode("row").ids[0]) == 150


def test_a_packed_stream_is_not_cut_and_its_documents_stay_apart(files, tmp_path, gpt2, sft_trainer):
    stream = streams(files, gpt2)["packed"]()
    trainer = sft_trainer(stream, {"output_dir": tmp_path, "max_steps": 1})
    batch, row = next(iter(trainer.get_train_dataloader())), next(iter(stream))
    assert [batch[name][0].tolist() for name in row] == [row[name].tolist() for name in row]
    assert trainer.evaluate(stream)["eval_loss"] > 0
