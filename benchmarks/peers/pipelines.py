"""Shuffle, tokenize and pack in each library. Each function takes files and a tokenizer, and gives `open_rows`.

`open_rows(state)` gives an iterator of packed rows, and a function that gives its state.
"""

import os
from itertools import chain, islice

import numpy as np

import resumable_streams as rs
from tests.support.data import load

BUFFER, LENGTH = 10_000, 2048


def ours(files, tokenizer, lanes=1):
    dataset = load(files)

    def open_rows(state=None):
        stream = rs.resumable(dataset, lanes=lanes).select_columns("text").shuffle(0, buffer_size=BUFFER)
        stream = stream.tokenize(tokenizer).pack(LENGTH)
        if state:
            stream.load_state_dict(state)
        return iter(stream), stream.state_dict

    return open_rows


def of_datasets(files, tokenizer):
    """As in the language-modelling examples of transformers. Its resume loses the shuffle buffer."""
    dataset = load(files)

    def packed(batch):
        tokens = np.fromiter(
            chain.from_iterable(tokenizer(batch["text"], return_attention_mask=False)["input_ids"]), int
        )
        return {"input_ids": list(tokens[: len(tokens) // LENGTH * LENGTH].reshape(-1, LENGTH))}

    def open_rows(state=None):
        stream = dataset.select_columns("text").shuffle(seed=0, buffer_size=BUFFER)
        stream = stream.map(packed, batched=True, remove_columns="text")
        if state:
            stream.load_state_dict(state)
        return iter(stream), stream.state_dict

    return open_rows


def of_grain(files, tokenizer):
    """Local Parquet only. It tokenizes 100 documents at a time, so that the tokenizer can use every core."""
    from .grain_peer import grain

    class Tokenized(grain.experimental.FlatMapTransform):
        def flat_map(self, texts):
            return [{"input_ids": np.array(ids)} for ids in tokenizer(texts, return_attention_mask=False)["input_ids"]]

    def open_rows(state=None):
        shards = [grain.experimental.ParquetIterDataset(file) for file in files]
        rows = grain.experimental.InterleaveIterDataset(shards, cycle_length=10, iter_buffer_size=1000)
        texts = grain.experimental.WindowShuffleIterDataset(
            rows.map(lambda row: row["text"]), window_size=BUFFER, seed=0
        )
        documents = grain.experimental.FlatMapIterDataset(texts.batch(100, batch_fn=list), Tokenized())
        packed = iter(grain.experimental.ConcatThenSplitIterDataset(documents, length_struct={"input_ids": LENGTH}))
        if state:
            packed.set_state(state)
        return packed, packed.get_state

    return open_rows


def of_zephon(files, tokenizer):
    """Local files with an index, which it builds first. It runs on its default runner."""
    from zephon import Pipeline
    from zephon.io import Dataset
    from zephon.work import StaticMixtureWorkSource

    from .zephon_peer import prepare

    directory, _ = prepare(files, "parquet", os.path.dirname(files[0]))

    def open_rows(state=None):
        source = StaticMixtureWorkSource([Dataset.from_path("data", directory)], {"data": 1.0}, chunk_size=1000)
        pipeline = Pipeline(source).shuffle(BUFFER, seed=0)
        pipeline = pipeline.tokenize(tokenizer, field="text", add_attention_mask=False, special_tokens="none")
        pipeline = pipeline.pack_flat(LENGTH, algorithm="wrap", emit_positions=False).options(auto_validation="off")
        if state:
            pipeline.restore(state)
        return iter(pipeline), pipeline.checkpoint

    return open_rows


def fastokens_of(tokenizer):
    import fastokens

    return fastokens.Tokenizer.from_json_str(tokenizer.backend_tokenizer.to_str())


def of_litdata(files, tokenizer):
    """It has no stage that tokenizes or packs raw text, so this loop does, and its state has only the documents."""
    from .litdata_peer import ParquetLoader, litdata, prepare

    directory, engine = prepare(files, "parquet", ""), fastokens_of(tokenizer)

    def packed(documents):
        rest = np.zeros(0, np.int64)
        while texts := [row["text"] for row in islice(documents, 100)]:
            tokens = np.concatenate((rest, np.frombuffer(engine.encode_batch_flat(texts)[0], np.uint32)))
            rest = tokens[len(tokens) // LENGTH * LENGTH :]
            yield from ({"input_ids": row} for row in tokens[: len(tokens) - len(rest)].reshape(-1, LENGTH))

    def open_rows():
        return packed(iter(litdata.StreamingDataset(directory, item_loader=ParquetLoader(), shuffle=True))), None

    return open_rows
