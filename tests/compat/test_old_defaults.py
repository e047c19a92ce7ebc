"""A run that began under the defaults of format 2 goes on with the same tokens, and with a corrected loss."""

import json
from itertools import islice

import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader

import resumable_streams as rs
from tests.compat import cases, old_defaults
from tests.compat.old_defaults import ROWS, STREAMS, TRAINERS, batches_in, texts, tokens_of
from tests.support.data import flat, through_json
from tests.support.models import BOS, EOS, byte_tokenizer, transformers

SAVED = json.loads((cases.CORPUS.parent / "v2" / "defaults.json").read_text())


def resumed(name, stream=None, **options):
    stream = STREAMS[name]() if stream is None else stream
    stream.load_state_dict(SAVED[name]["state"], **options)
    return stream


def ids_of(rows):
    return [row["input_ids"] for row in cases.outline(list(rows))]


@pytest.mark.parametrize("name", STREAMS)
def test_an_unchanged_script_goes_on_with_the_same_rows(name):
    state, rows = SAVED[name]["state"], []
    for count in (0, 3, ROWS - 3):  # the states that are saved along the way go on alike
        stream = STREAMS[name]()
        stream.load_state_dict(state, allow={"pipeline"} if count == 3 else ())
        rows += islice(stream, count)
        state = through_json(stream.state_dict())
    stream.set_epoch(1)
    rows, expected = cases.outline([*rows, *islice(stream, 10)]), SAVED[name]["rows"] + SAVED[name]["next epoch"]
    if name == "masks":
        assert {7, 8, 9} < set(flat(row["labels"] for row in expected))
        assert set(flat(row["labels"] for row in rows)) == {8, -100}
        rows, expected = ids_of(rows), ids_of(expected)
    assert rows == expected
    fresh = ids_of(islice(STREAMS[name](), old_defaults.STOP, old_defaults.STOP + ROWS)) if "masks" not in name else []
    assert fresh != ids_of(SAVED[name]["rows"])


def test_the_load_names_what_it_keeps_and_a_script_may_write_or_drop_those_arguments(caplog):
    resumed("pack")
    (line,) = caplog.messages
    assert "tokenize(add_special_tokens=False); pack(eos_token_id=None, labels=False); the earlier rules" in line
    scripts = {
        "pack": texts().tokenize(byte_tokenizer(), add_special_tokens=False).pack(48, eos_token_id=None, labels=False),
        "pack with an end token": texts().tokenize(byte_tokenizer()).pack(48),
        "special tokens twice": texts().map(old_defaults.with_ends).tokenize(byte_tokenizer()).pack(48),
    }
    for name, stream in scripts.items():
        assert cases.outline(list(resumed(name, stream))) == SAVED[name]["rows"]
    caplog.clear()
    STREAMS["pack"]().load_state_dict(STREAMS["pack"]().state_dict())
    assert caplog.messages == []


def test_a_change_of_the_pipeline_keeps_the_defaults_and_takes_the_present_rules():
    def longer(**options):
        return texts().tokenize(byte_tokenizer(), **options).pack(50, segment_ids=True)

    stream = resumed("pack", longer(), allow={"pipeline"})
    (again := longer()).load_state_dict(through_json(stream.state_dict()))
    rows = list(stream)
    assert ids_of(again) == ids_of(rows) and not {BOS, EOS} & set(flat(ids_of(rows)))
    assert "labels" not in rows[0] and sum(not row["segment_ids"].all() for row in rows) == 2  # each lane's last row
    with pytest.raises(rs.StateMismatchError, match="add_special_tokens of tokenize"):
        resumed("pack", longer(add_special_tokens=True))


def test_another_tokenizer_brings_its_own_end_token():
    other = byte_tokenizer(eos_token="<|im_end|>")
    other.add_tokens(["<new>"])
    stream = resumed("pack with an end token", texts().tokenize(other).pack(48), allow={"pipeline"})
    assert {BOS, EOS, other.eos_token_id} & set(flat(ids_of(stream))) == {BOS, other.eos_token_id}


def test_the_stock_collator_stops_training_on_padding_and_prompts():
    collator = transformers.DataCollatorForLanguageModeling(byte_tokenizer(pad_token="</s>"), mlm=False)
    batches = list(islice(rs.ResumableLoader(resumed("masks without labels"), 1, collate_fn=collator), ROWS))
    assert flat(tokens_of(batches)) == ids_of(SAVED["masks without labels"]["rows"])
    assert set(torch.cat([batch["labels"] for batch in batches]).flatten().tolist()) == {8, -100}


def test_new_workers_of_torchdata_keep_the_defaults_in_the_next_epoch():
    def loader(stream):
        return StatefulDataLoader(stream, batch_size=None, num_workers=2)

    first, second = loader(resumed("pack")), loader(STREAMS["pack"]())
    next(iter(first))
    second.load_state_dict(first.state_dict())
    list(second)
    second.dataset.set_epoch(1)
    assert [row["input_ids"].tolist() for row in islice(second, 10)] == ids_of(SAVED["pack"]["next epoch"])


def resumed_trainer(name, folder, steps):
    """The model's part of the checkpoint is made afresh, by a trainer that reads other rows."""
    trainer = TRAINERS[name](folder, 2)
    trainer.train_dataset = rs.resumable([{"input_ids": [5, 6], "labels": [5, 6]}] * 4)
    trainer.train()
    (folder / "checkpoint-2" / "data_state.json").write_text(json.dumps(SAVED[name]["checkpoint"]))
    return TRAINERS[name](folder, steps)


@pytest.mark.filterwarnings("ignore:accelerator.save_state")
def test_trainer_goes_on_with_a_warning_and_its_hold_out_follows(tmp_path):
    name, batches = "stock collator", []
    with pytest.raises(rs.ResumableError, match="lets each see those before it"):
        TRAINERS[name](tmp_path, 2).train()
    for trainer in (resumed_trainer(name, tmp_path, 4), TRAINERS[name](tmp_path, 6)):
        with pytest.warns(rs.ResumableWarning, match="began before that was checked"):
            batches += batches_in(trainer, resume_from_checkpoint=True)
            assert tokens_of(trainer.get_eval_dataloader()) == SAVED[name]["held out"]
    assert tokens_of(batches) == SAVED[name]["steps"]


@pytest.mark.heavy
def test_a_mix_of_formats_under_trl_goes_on_without_a_loss_on_its_prompts(tmp_path):
    batches = batches_in(resumed_trainer("trl mix", tmp_path, 6), resume_from_checkpoint=True)
    prompt = byte_tokenizer().convert_tokens_to_ids("Q")
    assert tokens_of(batches) == SAVED["trl mix"]["steps"] and prompt in flat(flat(tokens_of(batches)))
    assert not any(prompt in batch["labels"] for batch in batches)


@pytest.mark.heavy
def test_the_data_modules_hold_out_follows():
    from resumable_streams.lightning import ResumableDataModule

    module = ResumableDataModule(STREAMS["pack"](), 4, val=texts("third/*").tokenize(byte_tokenizer()).pack(48))
    assert BOS in module.val_dataloader().peek()["input_ids"]
    module.loader.load_state_dict(SAVED["pack"]["state"])
    assert not {BOS, EOS} & set(flat(flat(tokens_of(module.val_dataloader()))))
