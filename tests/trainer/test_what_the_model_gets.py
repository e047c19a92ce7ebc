"""The loss of packed rows, against that of the same documents one by one. The oracle uses nothing of ours."""

import random
from functools import cache, partial

import numpy as np
import pytest
import torch

import resumable_streams as rs
from tests.support.chats import answer, question
from tests.support.models import EOS, PAD, byte_tokenizer, tiny_model, transformers

pytest.importorskip("accelerate")
from resumable_streams.integrations.trainer.probe import documents_see_each_other, probe_row
from resumable_streams.trainer import ResumableTrainer

LENGTH = 160
TOKENIZER = byte_tokenizer(pad_token="</s>")  # as for most models, the padding token is the end token
LANGUAGE_MODELLING = transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False)


def words(rng):
    return "".join(rng.choices("abc de", k=rng.randint(1, 12)))


@cache
def corpus(kind):
    rng = random.Random(kind)
    if kind == "text":
        return [{"text": words(rng) * 3} for _ in range(24)]
    turns = [rng.randint(1, 2) for _ in range(16)]
    return [{"messages": [say(words(rng)) for say in (question, answer) * count]} for count in turns]


def by_hand(row):
    """A document's tokens, each with whether it is learned."""
    if "text" in row:
        return [(token, True) for token in [*TOKENIZER(row["text"]).input_ids, EOS]]
    parts = [("<s>", False)]
    for role, content in (message.values() for message in row["messages"]):
        parts += [(f"<|im_start|>{role}\n", False), (f"{content}<|im_end|>", role == "assistant"), ("\n", False)]
    return [(token, learns) for text, learns in parts for token in TOKENIZER.encode(text, add_special_tokens=False)]


def summed(logits, labels):
    return torch.nn.functional.cross_entropy(
        logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten(), reduction="sum"
    ).item()


@cache
def expected_loss(kind):
    if kind == "mix":
        return expected_loss("text") + expected_loss("chat")
    model, total = tiny_model(), 0.0
    for row in corpus(kind):
        tokens, is_learned = torch.tensor(by_hand(row)).T[:, None]
        total += summed(model(tokens).logits, tokens.masked_fill(is_learned == 0, -100))
    return total


def tokenized(kind, lanes):
    if kind == "mix":
        sources = {name: tokenized(name, lanes) for name in ("text", "chat")}
        return rs.mix(sources, {"text": 1, "chat": 1}, by="tokens", max_epochs=1)
    stream = rs.resumable(corpus(kind), lanes=lanes).shuffle(0)
    return stream.tokenize(TOKENIZER) if kind == "text" else stream.tokenize_chat(TOKENIZER)


def packed(kind, lanes):
    return tokenized(kind, lanes).pack(LENGTH, strategy="best_fit", position_ids=True)


def arguments(folder, kind=transformers.TrainingArguments, **options):
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "bf16": False}
    return kind(str(folder), **{"per_device_train_batch_size": 3, "max_steps": 1} | quiet | options)


def loss_of_an_epoch(trainer):
    """As the trainer computes it in training, whatever it adds to the inputs or takes from them."""
    losses, compute = [], trainer.compute_loss

    def record(model, inputs, **options):
        count = int((inputs["labels"][:, 1:] != -100).sum())
        loss = compute(model, inputs, **options)
        if trainer.resumable_loader.dataset.epoch:
            trainer.control.should_training_stop = True
        else:
            losses.append(loss.item() * count)
        return loss

    trainer.compute_loss, trainer.args.learning_rate, trainer.args.max_steps = record, 0.0, 100
    trainer.train()
    return sum(losses)


def in_a_loop(stream, folder, collate_fn=None):
    model, total = tiny_model(), 0.0
    for batch in rs.ResumableLoader(stream, 3, collate_fn=collate_fn):
        batch = {name: value.to("cpu") for name, value in batch.items()}
        total += summed(model(**batch).logits, batch["labels"])
    return total


def under_trainer(stream, folder, **options):
    # With its cache on, a model does not look at position_ids.
    return loss_of_an_epoch(
        ResumableTrainer(tiny_model(), arguments(folder, use_cache=True), train_dataset=stream, **options)
    )


def sft_trainer(stream, folder, model=None, collator=None, **options):
    from trl import SFTConfig

    from resumable_streams.trl import ResumableSFTTrainer

    config = arguments(folder, SFTConfig, **{"max_length": LENGTH} | options)
    return ResumableSFTTrainer(
        model or tiny_model(), config, collator, train_dataset=stream, processing_class=TOKENIZER
    )


def under_trl(stream, folder, **options):
    return loss_of_an_epoch(sft_trainer(stream, folder, **options))


WAYS = [
    pytest.param(in_a_loop, id="loader"),
    pytest.param(partial(in_a_loop, collate_fn=LANGUAGE_MODELLING), id="loader with the stock collator"),
    pytest.param(under_trainer, id="Trainer"),
    pytest.param(partial(under_trainer, processing_class=TOKENIZER), id="Trainer with processing_class"),
    pytest.param(partial(under_trainer, data_collator=LANGUAGE_MODELLING), id="Trainer with the stock collator"),
    pytest.param(under_trl, id="TRL", marks=pytest.mark.heavy),
    pytest.param(partial(under_trl, collator=LANGUAGE_MODELLING), id="TRL, stock collator", marks=pytest.mark.heavy),
]


@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("kind", ["text", "chat", "mix"])
@pytest.mark.parametrize("way", WAYS)
def test_a_packed_epoch_has_the_loss_of_its_documents(tmp_path, way, kind, lanes):
    assert way(packed(kind, lanes), tmp_path) == pytest.approx(expected_loss(kind), rel=1e-6)


class Subclass(transformers.DataCollatorForLanguageModeling):
    pass


@pytest.mark.parametrize(
    "collator",
    [
        Subclass(TOKENIZER, mlm=False),
        lambda rows: LANGUAGE_MODELLING(rows),
        transformers.DataCollatorForLanguageModeling(TOKENIZER, mlm=False, pad_to_multiple_of=64),
    ],
    ids=["subclass", "wrapper", "wider"],
)
def test_variants_of_the_stock_collator_give_the_same_loss(tmp_path, collator):
    assert in_a_loop(packed("mix", 1), tmp_path, collator) == pytest.approx(expected_loss("mix"), rel=1e-6)


def test_documents_that_a_collator_joins_stay_apart(tmp_path):
    found = in_a_loop(tokenized("chat", 1), tmp_path, transformers.DataCollatorWithFlattening())
    assert found == pytest.approx(expected_loss("chat"), rel=1e-6)


def test_rows_that_were_packed_beforehand_stay_apart(tmp_path):
    rows = [{name: values.tolist() for name, values in row.items()} for row in packed("chat", 1)]
    assert under_trainer(rows, tmp_path, processing_class=TOKENIZER) == pytest.approx(expected_loss("chat"), rel=1e-6)
    options = arguments(tmp_path, use_cache=True, per_device_eval_batch_size=len(rows))
    loss = ResumableTrainer(tiny_model(), options, processing_class=TOKENIZER).evaluate(rows)["eval_loss"]
    count = sum(label != -100 for row in rows for label in row["labels"])
    assert loss * count == pytest.approx(expected_loss("chat"), rel=1e-6)


def test_rows_of_several_lengths_and_data_without_a_batch_are_explained(tmp_path):
    with pytest.raises(rs.ResumableError, match=r"they have from \d+ to \d+ tokens. Call pack"):
        under_trainer(tokenized("chat", 1), tmp_path)
    with pytest.raises(rs.ResumableError, match="gives no batch"):
        under_trainer(packed("chat", 1).filter(lambda row: False), tmp_path)


def test_the_oracle_notices_documents_that_see_each_other(tmp_path):
    joined = tokenized("mix", 1).pack(LENGTH, strategy="best_fit")
    assert in_a_loop(joined, tmp_path) != pytest.approx(expected_loss("mix"), rel=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize("lanes", [1, 8])
@pytest.mark.parametrize("kind", ["text", "chat", "mix"])
def test_trl_packs_tokenized_rows_by_their_own_marks(tmp_path, kind, lanes):
    assert under_trl(tokenized(kind, lanes), tmp_path, packing=True) == pytest.approx(expected_loss(kind), rel=1e-6)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize(
    "collator", [transformers.DataCollatorWithPadding, transformers.DataCollatorForLanguageModeling]
)
def test_rows_that_are_not_packed_keep_their_labels_under_a_collator_that_pads(collator, side):
    tokenizer = byte_tokenizer(pad_token="<|im_end|>", padding_side=side)
    collator = collator(tokenizer, **({"mlm": False} if hasattr(collator, "mlm") else {}))
    (batch,) = rs.ResumableLoader(tokenized("mix", 1), 40, collate_fn=collator)
    expected = [token for row in corpus("chat") for token, is_learned in by_hand(row) if is_learned]
    expected += [token for row in corpus("text") for token, _ in by_hand(row)[:-1]]
    is_learned = batch["labels"] != -100
    assert sorted(batch["labels"][is_learned].tolist()) == sorted(expected)
    assert torch.equal(batch["labels"][is_learned], batch["input_ids"][is_learned])


def test_a_function_that_copies_the_tokens_is_masked_and_one_that_shifts_them_is_left_alone():
    def with_labels(shift, rows):
        tokens = torch.tensor(np.stack([row["input_ids"] for row in rows]))
        return {"input_ids": tokens, "labels": tokens.roll(-shift, 1)}

    own, copied, shifted = (
        next(iter(rs.ResumableLoader(packed("chat", 1), 3, collate_fn=each)))
        for each in (None, partial(with_labels, 0), partial(with_labels, 1))
    )
    assert torch.equal(copied["labels"], own["labels"]) and -100 not in shifted["labels"] and len(copied) == 2


def test_a_masked_language_model_gets_no_loss_on_padding():
    collator = transformers.DataCollatorForLanguageModeling(
        byte_tokenizer(mask_token="<|im_start|>"), mlm_probability=1.0
    )
    stream = rs.resumable([{"input_ids": [70, 71, 72]}]).pack(6, pad_token_id=99, labels=False)
    assert rs.ResumableLoader(stream, collate_fn=collator).peek()["labels"].tolist() == [
        [-100, 71, 72, -100, -100, -100]
    ]


def test_labels_that_are_classes_or_translations_are_not_touched():
    rows = [{"input_ids": [9, PAD], "attention_mask": [1, 0], "labels": labels} for labels in ([7, 8], [6])]
    for collator, given in [
        (transformers.DataCollatorForSeq2Seq(TOKENIZER), rows),
        (transformers.DataCollatorForSeq2Seq(TOKENIZER), rows[:1]),
        (transformers.DataCollatorWithPadding(TOKENIZER), [{**row, "labels": 1} for row in rows]),
    ]:
        assert torch.equal(
            rs.ResumableLoader(given, 2, collate_fn=collator).peek()["labels"], collator(given)["labels"]
        )


def test_a_collator_that_would_drop_a_column_or_join_the_documents_is_refused():
    rows = [{"input_ids": [1, 2]}, {"input_ids": [1, 2], "weights": [1, 2]}]
    with pytest.raises(rs.ResumableError, match="column 'weights' is missing from the first"):
        list(rs.ResumableLoader(rows, 2, collate_fn=transformers.default_data_collator))
    with pytest.raises(rs.ResumableError, match="numbers the positions anew"):
        list(rs.ResumableLoader(packed("text", 1), 2, collate_fn=transformers.DataCollatorWithFlattening()))


LINEAR = {f"linear_{name}": 2 for name in ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")}
EXPERTS = {"num_local_experts": 4, "output_router_logits": True}
APART = {
    "llama": {},
    "mixtral": EXPERTS,
    "gpt2": {},
    "gemma3_text": {"head_dim": 8},
    "opt": {"word_embed_proj_dim": 16},
}
LEAKING = {
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "mamba": {},
    "qwen3_5_text": {**LINEAR, "head_dim": 16, "layer_types": ["linear_attention", "full_attention"]},
    "bloom": {},
}


@pytest.mark.parametrize("family", [*APART, *LEAKING])
def test_the_probe_tells_the_families_apart(family):
    batch = {name: torch.tensor([values]) for name, values in probe_row(None).items() if name != "seq_lengths"}
    batch |= {"position_ids": torch.arange(16)[None] % 8, "use_cache": False}
    options = {"initializer_range": 0.02, **(APART | LEAKING)[family]}
    with torch.device("meta"):
        without_weights = tiny_model(family, **options)
    models = {
        tiny_model(family, **options): False,
        tiny_model(family, **options).bfloat16(): False,
        without_weights: True,
    }
    for model, is_sharded in models.items():
        generator = torch.get_rng_state()
        assert documents_see_each_other(model, batch, torch.device("cpu"), is_sharded=is_sharded) == (family in LEAKING)
        assert torch.equal(generator, torch.get_rng_state()) and model.training
        assert all(weight.grad is None for weight in model.parameters())


def test_trainer_refuses_a_model_or_a_collator_that_lets_documents_see_each_other(tmp_path):
    def without_positions(rows):
        return {name: value for name, value in rs.collate_packed(rows).items() if name != "position_ids"}

    apart, joined = packed("text", 1), tokenized("text", 1).pack(LENGTH)
    for model, options in [
        (tiny_model("bloom"), {"train_dataset": apart}),
        (tiny_model("bloom"), {"train_dataset": joined, "eval_dataset": {"web": apart}}),
        (tiny_model(), {"train_dataset": apart, "data_collator": without_positions}),
    ]:
        evaluates = {"eval_strategy": "steps"} if "eval_dataset" in options else {}
        trainer = ResumableTrainer(model, arguments(tmp_path, **evaluates), **options)
        with pytest.raises(rs.ResumableError, match=r"lets each see those before it.*leave position_ids=True out"):
            trainer.train()
        assert trainer.state.global_step == 0
    assert ResumableTrainer(tiny_model("bloom"), arguments(tmp_path), train_dataset=joined).train().global_step == 1


def test_context_parallelism_is_refused(tmp_path, monkeypatch):
    from accelerate import Accelerator, ParallelismConfig

    from resumable_streams.accelerate import register

    trainer = ResumableTrainer(tiny_model(), arguments(tmp_path), train_dataset=packed("text", 1))
    loader = register(trainer.accelerator, rs.ResumableLoader(packed("text", 1)))
    monkeypatch.setattr(Accelerator, "parallelism_config", ParallelismConfig(cp_size=2))  # no CPU job can have it
    for start in (trainer.get_train_dataloader, lambda: next(iter(loader))):
        with pytest.raises(rs.ResumableError, match="context parallelism"):
            start()


def test_the_evaluation_of_a_stream_without_an_end_is_refused_before_the_first_step(tmp_path):
    text = tokenized("text", 1)
    ramp = rs.Schedule({0: {"a": 1, "b": 1}, 5: {"a": 1}})
    finite = [rs.mix({"a": text, "b": text}, ramp, max_epochs={"a": 1}), text.repeat(2)]
    for stream in finite:
        assert ResumableTrainer(tiny_model(), arguments(tmp_path)).evaluate(stream.pack(LENGTH))["eval_loss"] > 0
    for stream in (rs.mix({"a": text, "b": text}, ramp, max_epochs={"b": 1}).pack(LENGTH), text.repeat(None).pack(8)):
        trainer = ResumableTrainer(tiny_model(), arguments(tmp_path, eval_strategy="steps"), None, stream, stream)
        for run in (trainer.train, partial(transformers.Trainer(tiny_model(), arguments(tmp_path)).evaluate, stream)):
            with pytest.raises(rs.ResumableError, match="max_epochs=1"):
                run()
        assert trainer.state.global_step == 0


def first_rows(trainer, count=8):
    batches = zip(range(count), trainer.get_train_dataloader())
    return [
        (ids.tolist(), labels.tolist())
        for _, batch in batches
        for ids, labels in zip(batch["input_ids"], batch["labels"])
    ]


FORMATS = {
    "text": {"text": "aaa"},
    "task": {"prompt": "QQQ", "completion": "bb"},
    "talk": {"prompt": [question("QQQ")], "completion": [answer("c")]},
    "tokens": {"input_ids": TOKENIZER.encode("QQQd"), "completion_mask": [0, 0, 0, 0, 1]},
}


@pytest.mark.heavy
@pytest.mark.parametrize("packing", [False, True])
@pytest.mark.parametrize("first", FORMATS)
def test_trl_prepares_each_source_by_its_own_format(tmp_path, first, packing):
    sources = {name: [row] * 4 for name, row in FORMATS.items()}
    stream = rs.mix(sources, {name: 2 if name == first else 1 for name in FORMATS}, max_epochs=1)
    rows = first_rows(sft_trainer(stream.shuffle(0, buffer_size=1), tmp_path, packing=packing), 100)
    learned = TOKENIZER.decode([label for _, labels in rows for label in labels if label != -100])
    counts = [learned.count(words) for words in ("Q", "aaa</s>", "bb</s>", "c<|im_end|>", "d")]
    assert counts == [0, 4, 4, 4, 4 + learned.count("<|im_end|>")]


@pytest.mark.heavy
@pytest.mark.parametrize("good", ["text", "task", "talk"])
def test_trl_names_or_passes_a_row_that_is_null(tmp_path, good):
    rows = [FORMATS[good], dict.fromkeys(FORMATS[good]), FORMATS[good]]
    with pytest.raises(rs.BadDataError, match=r"index 1, column .* this is None"):
        first_rows(sft_trainer(rs.resumable(rows), tmp_path))
    assert len(first_rows(sft_trainer(rs.resumable(rows, on_bad_row="skip"), tmp_path))) == 2


@pytest.mark.heavy
def test_trl_and_mixes_that_need_care(tmp_path):
    tasks, long = rs.resumable([FORMATS["task"]] * 4), rs.resumable([{"text": "x" * 500}] * 4)
    partly_packed = rs.mix({"a": packed("text", 1), "b": long}, {"a": 1, "b": 1})
    for packing in (False, True):
        rows = first_rows(sft_trainer(partly_packed, tmp_path, packing=packing, pad_to_multiple_of=None))
        assert {len(ids) for ids, _ in rows} == {LENGTH} and any("xxx" in TOKENIZER.decode(ids) for ids, _ in rows)
    mixed = rs.mix({"a": tasks, "b": long}, {"a": 1, "b": 1})
    with pytest.raises(rs.ResumableError, match=r"different formats.*Apply that stage to each source"):
        sft_trainer(mixed.map(dict), tmp_path)
    for packing in (False, True):
        rows = first_rows(sft_trainer(mixed, tmp_path, completion_only_loss=False, packing=packing))
        assert any(TOKENIZER.convert_tokens_to_ids("Q") in labels for _, labels in rows)


@pytest.mark.heavy
@pytest.mark.parametrize("wraps", [True, False])
def test_trl_refuses_packing_for_a_model_that_cannot_keep_documents_apart(tmp_path, wraps):
    import datasets

    def train(**options):
        dataset = datasets.Dataset.from_list(corpus("text"))
        model = tiny_model("lfm2", **LEAKING["lfm2"])
        return sft_trainer(
            rs.resumable(dataset) if wraps else dataset, tmp_path, model, packing=True, **options
        ).train()

    with pytest.raises(rs.ResumableError, match='packing_strategy="wrapped"'):
        train()
    assert train(packing_strategy="wrapped").global_step == 1
