"""The loss by source and `set_weights` under Trainer, against the model's own loss and an unbroken run."""

import signal
from functools import partial
from itertools import islice

import pytest
import torch
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    TrainerCallback,
    TrainingArguments,
    default_data_collator,
)

import resumable_streams as rs
from resumable_streams.trainer import ResumableTrainer
from tests.support.data import flat
from tests.support.marks import quick_first
from tests.support.models import byte_tokenizer, tiny_model
from tests.support.ranks import results_on_ranks
from tests.support.training import finished, tiny_gpt2, train

WEIGHTS = {"low": 1, "high": 2}


def stream(max_epochs=None, **options):
    """A token tells its source. The documents of "high" begin with a prompt."""
    low = [{"input_ids": [1 + (n + k) % 40 for k in range(3 + n % 9)]} for n in range(200)]
    high = [
        {"input_ids": [100 + n * k % 90 for k in range(9)], "completion_mask": [0] * 3 + [1] * 6} for n in range(99)
    ]
    sources = {"low": rs.resumable(low).shuffle(0), "high": rs.resumable(high).shuffle(0)}
    mixed = rs.mix(sources, WEIGHTS, by="tokens", lanes=2, max_epochs=max_epochs)
    return mixed.pack(16, **{"source_ids": True, "strategy": "best_fit", "window": 2, **options})


def by_hand(logits, batch):
    losses = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:], reduction="none")
    masks = {
        "high": batch["labels"][:, 1:] >= 100,
        "low": (batch["labels"][:, 1:] > 0) & (batch["labels"][:, 1:] < 100),
    }
    return {name: (pytest.approx(losses[mask].mean().item(), rel=1e-5), mask.sum()) for name, mask in masks.items()}


@pytest.mark.parametrize("options", [{}, {"strategy": "concatenate", "window": None}])
def test_each_token_has_the_number_of_its_source(options):
    packed = stream(max_epochs=1, **options)
    assert packed.source_names == ["high", "low"] and "source_ids" in packed.column_names
    for row in packed:
        assert row["source_ids"].tolist() == [-1 if not each else int(each < 100) for each in row["input_ids"]]


def test_the_column_can_be_added_at_a_resume():
    rows = iter(old := stream(source_ids=False))
    next(rows)
    (new := stream()).load_state_dict(old.state_dict())
    assert next(iter(new))["input_ids"].tolist() == next(rows)["input_ids"].tolist()


def test_it_is_refused_where_it_would_be_wrong():
    with pytest.raises(ValueError, match="must come after the mix"):
        rs.resumable([{"input_ids": [1, 2]}]).pack(2, source_ids=True)
    with pytest.raises(ValueError, match="has source_ids of its own"):
        rs.mix({"a": stream()}, {"a": 1})
    mixed = rs.mix({name: [{"input_ids": [1, 2]}] for name in "ab"}, {"a": 1, "b": 1}, max_epochs=1)
    joined = mixed.map(lambda batch: {"input_ids": [flat(batch["input_ids"])]}, batched=True)
    with pytest.raises(rs.ResumableError, match="Apply that map to each source"):
        list(joined.pack(2, source_ids=True))


@pytest.mark.parametrize("model", [tiny_gpt2, tiny_model])
def test_the_function_gives_the_same_from_the_graph_and_from_logits(model):
    batch, names = rs.ResumableLoader(stream(), 6).peek(), stream().source_names
    source_ids = batch.pop("source_ids")
    outputs = model().eval()(**batch)
    expected, losses = (
        by_hand(outputs.logits, batch),
        partial(rs.loss_by_source, labels=batch["labels"], source_ids=source_ids, names=names),
    )
    assert losses({"loss": outputs.loss}) == losses(outputs.logits) == expected
    outputs.loss.backward()
    assert losses(outputs) == expected
    with pytest.raises(rs.ResumableError, match="needs logits"):
        losses({"loss": outputs.loss})


def test_the_function_refuses_what_would_give_other_losses():
    logits, labels, source_ids = torch.zeros(1, 3, 9), torch.tensor([[-100, 5, 6]]), torch.tensor([[0, 0, 1]])
    for arguments, message in [
        ((logits, labels, source_ids, ["web", "code"]), "which are sorted"),
        ((logits, labels, source_ids, ["code"]), "does not fit 1 names"),
        ((logits, source_ids, labels, ["code", "web"]), "runs from -100 to 6"),
        ((logits[:, :-1], labels, source_ids, ["code", "web"]), r"has the shape \(1, 2, 9\)"),
        (((logits.sum(), logits), labels, source_ids, ["code", "web"]), "the model's whole output"),
    ]:
        with pytest.raises(ValueError, match=message):
            rs.loss_by_source(*arguments)


def test_the_function_adds_up_all_ranks():
    def on_rank(rank, size=3):
        batch = next(iter(rs.ResumableLoader(stream(), size)))
        source_ids = batch.pop("source_ids")
        return rs.loss_by_source(tiny_gpt2().eval()(**batch), batch["labels"], source_ids, ["high", "low"])

    expected = {name: (pytest.approx(loss), tokens) for name, (loss, tokens) in on_rank(0, size=6).items()}
    assert results_on_ranks(2, on_rank) == [expected] * 2


@pytest.mark.parametrize(
    "collator",
    [
        lambda: default_data_collator,
        DataCollatorWithFlattening,
        lambda: DataCollatorForLanguageModeling(byte_tokenizer(), mlm=False, pad_to_multiple_of=24),
        lambda: DataCollatorForLanguageModeling(byte_tokenizer(padding_side="left"), mlm=False, pad_to_multiple_of=24),
    ],
)
def test_the_column_follows_the_tokens_through_a_collator(collator):
    batch = rs.ResumableLoader(stream(), 3, collate_fn=collator()).peek()
    labels, source_ids = batch["labels"], batch["source_ids"]
    assert torch.equal(source_ids[labels > 0], (labels[labels > 0] < 100).long())


class Adapt(TrainerCallback):
    def on_log(self, args, state, control, logs, train_dataloader, **kwargs):
        if state.global_step % 2 == 0 and "loss" in logs:
            train_dataloader.set_weights({"high": 1, "low": 10 if state.global_step % 4 else 0.1})


class Strict(torch.nn.Module):
    """Takes no other column, and with `is_fused` gives a loss alone."""

    def __init__(self, is_fused=False):
        super().__init__()
        self.model, self.is_fused = tiny_gpt2(), is_fused

    def forward(self, input_ids, labels):
        outputs = self.model(input_ids, labels=labels)
        return {"loss": outputs.logits.square().mean()} if self.is_fused else outputs


def trainer_of(dataset, arguments, model=tiny_gpt2):
    held_out = stream(max_epochs=0.1)
    return ResumableTrainer(model(), TrainingArguments(**arguments), None, dataset, held_out, callbacks=[Adapt()])


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_logs_add_up_and_a_callbacks_weights_survive_a_kill(tmp_path, ranks):
    run = partial(
        train, make_dataset=stream, ranks=ranks, make_trainer=trainer_of, gradient_accumulation_steps=4 // ranks
    )
    steps, result = finished(run(tmp_path / "whole"))
    logs = [each for each in result["logs"] if "loss" in each]
    for step, log in enumerate(logs, 1):
        tokens = {name: log.get(f"loss_tokens/{name}", 0) for name in WEIGHTS}
        weighted = sum(log.get(f"loss/{name}", 0) * count for name, count in tokens.items()) / sum(tokens.values())
        assert weighted == pytest.approx(log["loss"], abs=2e-4)
        assert (
            tokens["high"] == 6 * sum(token >= 100 for call in steps[step] for row in call["ids"] for token in row) // 9
        )
    assert logs[3].get("loss_tokens/low", 0) > 3 * logs[5].get("loss_tokens/low", 0)

    run(tmp_path / "killed", stop=(signal.SIGKILL, "after", 5))
    resumed, _ = finished(run(tmp_path / "killed", resume=True))
    assert resumed == {step: steps[step] for step in range(5, 9)}

    calls = {step: {"high": 1, "low": 10 if step % 4 else 0.1} for step in (2, 4, 6)}
    with pytest.raises(ValueError, match="This run calls set_weights"):
        stream().documents(tmp_path / "whole" / "checkpoint-2", step=5)
    documents = stream().documents(tmp_path / "whole" / "checkpoint-2", step=range(4, 9), weights=calls)
    found = sorted(token for each in documents for token in each.row["input_ids"])
    assert found == sorted(
        token for step in range(4, 9) for call in steps[step] for row in call["ids"] for token in row if token
    )


@pytest.mark.parametrize(
    ("hook", "ranks"), quick_first(1, [("on_save", 1), ("on_save", 2), ("on_step_end", 1), ("on_step_begin", 1)])
)
def test_weights_from_any_hook_survive_a_kill(tmp_path, hook, ranks):
    def adapt(self, args, state, control, train_dataloader, **kwargs):
        train_dataloader.set_weights({"high": 1, "low": 10 if state.global_step % 4 else 0.1})

    def make_trainer(dataset, arguments):
        callback = type("Callback", (TrainerCallback,), {hook: adapt})
        return ResumableTrainer(tiny_gpt2(), TrainingArguments(**arguments), None, dataset, callbacks=[callback()])

    run = partial(train, make_dataset=stream, ranks=ranks, make_trainer=make_trainer)
    steps, _ = finished(run(tmp_path / "whole"))
    run(tmp_path / "killed", stop=(signal.SIGKILL, "after", 5))
    resumed, _ = finished(run(tmp_path / "killed", resume=True))
    assert resumed == {step: steps[step] for step in range(5, 9)}


@pytest.mark.parametrize("is_fused", [False, True])
def test_the_model_never_gets_the_column(tmp_path, is_fused):
    options = {
        "eval_strategy": "steps",
        "eval_steps": 1,
        "max_steps": 2,
        "remove_unused_columns": False,
        "save_strategy": "no",
    }

    def make_trainer(dataset, arguments):
        return trainer_of(dataset, arguments, partial(Strict, is_fused))

    trainer = make_trainer(
        stream(), {"output_dir": tmp_path, "use_cpu": True, "logging_steps": 1, "report_to": [], **options}
    )
    if is_fused:
        with pytest.warns(rs.ResumableWarning, match="No loss by source is logged. The loss by source needs logits"):
            trainer.train()
    else:
        trainer.train()
    assert ("loss/high" in trainer.state.log_history[0]) != is_fused


def test_documents_of_a_range_are_those_of_its_steps_and_go_into_exclude():
    plain = partial(stream, max_epochs=1, strategy="concatenate", window=None)
    documents = plain().documents(None, step=range(3, 6), global_batch=2)
    singly = [each for step in (3, 4, 5) for each in plain().documents(None, step=step, global_batch=2)]
    names = [{(each.source, each.origin["offset"]) for each in some} for some in (documents, singly)]
    assert names[0] == names[1] and len(documents) == len(names[0]) < len(singly)
    assert {row for each in documents for row in each.used_in} == set(range(6))
    list(islice(rest := plain().exclude(documents), 10**6))
    assert rest.progress().excluded == len(documents)
