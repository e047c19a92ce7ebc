"""`preview`, `set_weights`, the loss by source and `exclude`, on the real text of `tokens` with gpt2."""

import statistics
import time
from functools import partial
from itertools import islice

import torch
from transformers import GPT2Config, GPT2LMHeadModel

import resumable_streams as rs
from tests.support.data import load

from . import harness, real_text
from .cases import forget_tokenizers
from .tokenizers_used import tokenizer_named

LENGTH, BATCH, BUDGET = 2048, 8, 150e6
STEP_SECONDS = 0.05


def source(files):
    return rs.resumable(load(files)).shuffle(0, buffer_size=10_000).tokenize(tokenizer_named("gpt2"))


def previews():
    files = real_text.files()
    sources = {"a": source(files[:2]), "b": source(files[2:7]), "c": source(files[7:])}
    schedule = rs.Schedule({0: {"a": 4, "b": 5, "c": 1}, BUDGET: {"a": 4, "b": 2, "c": 4}}, ramp=True)
    stream = rs.mix(sources, schedule, by="tokens", max_epochs={"a": 2.5}).pack(LENGTH, strategy="best_fit")
    forget_tokenizers()
    seconds, found = harness.timed(lambda: stream.preview(tokens=BUDGET))
    found.save(harness.folder / "preview.html")
    harness.drain(islice(stream, found.rows))
    for name, real in stream.progress().sources.items():
        own = found.sources[name]
        tokens, epochs = f"{own.tokens / real.tokens - 1:+.1%}", f"{own.epochs / real.epochs - 1:+.1%}"
        errors = f"{own.tokens_error / own.tokens:.1%}", f"{own.epochs_error / own.epochs:.1%}"
        yield {
            "source": name,
            "epochs": real.epochs,
            "tokens off by": tokens,
            "their stated error": errors[0],
            "epochs off by": epochs,
            "stated error": errors[1],
            "seconds for all": seconds,
        }


def delays(server, strategy, workers):
    """From the call to the next batch, every 10 steps of a loop that is slower than the loader."""
    names, files = [f"s{number}" for number in range(20)], server.urls(real_text.files())
    sources = {name: source([files[number % len(files)]]) for number, name in enumerate(names)}
    stream = rs.mix(sources, dict.fromkeys(names, 1), by="tokens").pack(LENGTH, strategy=strategy)
    found = []
    with rs.ResumableLoader(stream, BATCH, workers, multiprocessing_context="fork") as loader:
        batches = iter(loader)
        harness.drain(islice(batches, 300))
        for call in range(15):
            for _ in islice(batches, 9):
                time.sleep(STEP_SECONDS)
            start = time.perf_counter()
            loader.set_weights({name: 1 + (number + call) % 5 for number, name in enumerate(names)})
            next(batches)
            found.append(1e3 * (time.perf_counter() - start))
    return {"pack": strategy, "workers": workers, "median ms": statistics.median(found), "most ms": max(found)}


def loss_cost(vocabulary):
    sizes = {"n_layer": 2, "n_head": 2, "n_embd": 32, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=vocabulary, **sizes))
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(vocabulary, (4, 128))
    losses = partial(rs.loss_by_source, labels=tokens, source_ids=tokens % 3, names="abc")
    clip = partial(torch.nn.utils.clip_grad_norm_, list(model.parameters()), 1.0)  # a step is as Trainer's
    steps, own, by_logits = [], [], []
    for _ in range(21):
        forward, outputs = timed(lambda: model(tokens, labels=tokens))
        own.append(timed(partial(losses, outputs))[0])
        by_logits.append(timed(partial(losses, outputs.logits))[0])
        steps.append(
            forward + sum(timed(call)[0] for call in (outputs.loss.backward, clip, optimizer.step, model.zero_grad))
        )
    step, own, by_logits = map(statistics.median, (steps, own, by_logits))
    shares = {"the loss by source": f"{own / step:.1%}", "from logits alone": f"{by_logits / step:.1%}"}
    return {"vocabulary": vocabulary, "step ms": 1e3 * step, **shares}


def timed(call):
    """Without the garbage collection of `harness.timed`, which would empty the processor's caches."""
    start, result = time.perf_counter(), call()
    return time.perf_counter() - start, result


def exclusions():
    (path,) = harness.shards("parquet", 2_000_000, 20, group=10_000)
    stream = rs.resumable(load([path])).shuffle(0)
    seconds, without = harness.timed(lambda: stream.exclude({"file": path, "offset": 2 * n} for n in range(10**6)))
    rate = harness.timed(lambda: harness.drain(islice(without, 200_000)))[0]
    return {"origins": 10**6, "the call, s": seconds, "microseconds for each row read": rate / 400_000 * 1e6}


def run():
    yield from previews()
    with harness.serving(latency=0.02) as server:
        yield from (delays(server, strategy, workers) for strategy in ("concatenate", "best_fit") for workers in (0, 2))
    yield from map(loss_cost, (256, 50_257))
    yield exclusions()
