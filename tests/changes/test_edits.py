"""Random edits between a save and a resume, against plain counts of the tokens. EDITS= sets the number of cases."""

import os
import random
from collections import Counter
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import HfFileSystem

import resumable_streams as rs
from resumable_streams.sources.base import open_files
from resumable_streams.state.upgrade import saved_snapshot
from tests.support.data import load, through_json, write_shards
from tests.support.hub import COMMIT, REPO
from tests.support.marks import quick_first, shares_files

pytestmark = shares_files
SEEDS = quick_first(30, range(int(os.environ.get("EDITS", 100))))
FIRST, ITEMS, PADDING, LONGEST = 1000, 5000, -1, 16


def numbered(count, start):
    """Lines of one length, so that any rewriting keeps a file's size."""
    return [{"id": row} for row in range(start, start + count)]


def score(row):
    return row * 37 % 101 / 101


@dataclass(frozen=True)
class Recipe:
    least: float | None
    has_memory: bool
    longest: int
    has_generator: bool
    batch: str
    buffer: int
    mix: str
    split_seed: int
    pack: str
    last: str
    lanes: int

    @classmethod
    def drawn(cls, rng):
        choices = [[None, 0.1, 0.5], [False], [3, 9], [False], ["", "plain", "sorted"], [0, 7, 60]]
        choices += [["", "rows", "tokens"], [0], ["", "concatenate", "best_fit"], ["", "map", "shuffle"], [1, 1, 3]]
        return cls(*map(rng.choice, choices))

    def items(self):
        data = numbered(60, ITEMS)
        return torch.utils.data.random_split(data, [50, 10], torch.Generator().manual_seed(self.split_seed))[0]

    def stream(self, files):
        stream = self._prepared(rs.resumable(load(files), lanes=self.lanes))
        if self.mix:
            sources = {"files": stream, "items": self._prepared(rs.resumable(self.items()))}
            stream = rs.mix(sources, {"files": 3, "items": 1}, by=self.mix, max_epochs=1)
        if self.pack:
            window = {"window": 4} if self.pack == "best_fit" else {}
            stream = stream.pack(8, strategy=self.pack, pad_token_id=PADDING, labels=False, **window)
        if self.last == "map":  # floats that differ from run to run, as they do between machines
            return stream.map(lambda row: {"weight": len(row["input_ids"]) + random.SystemRandom().random() / 1e9})
        return stream.shuffle(seed=1, buffer_size=11) if self.last else stream

    def _prepared(self, stream):
        seen, own = set(), random.Random(0)

        def keeps(row):
            is_new = not self.has_memory or (row["id"] not in seen and not seen.add(row["id"]))
            return is_new and score(row["id"]) >= self.least

        def encode(row):
            noise = (own if self.has_generator else random).randrange(10**6)
            jitter = np.float32(row["id"]) + np.random.default_rng().random(2)
            return {"input_ids": self.tokens(row["id"]), "noise": noise, "jitter": jitter}

        def rebatch(rows):
            return {"input_ids": sorted(rows["input_ids"], key=len) if self.batch == "sorted" else rows["input_ids"]}

        stream = stream if self.least is None else stream.filter(keeps)
        stream = stream.map(encode).select_columns("input_ids")
        stream = stream.map(rebatch, batched=True, batch_size=10) if self.batch else stream
        return stream.shuffle(seed=0, buffer_size=self.buffer) if self.buffer else stream

    def tokens(self, row):
        return [row * LONGEST + index for index in range(min(self.longest, 1 + row * 7 % 12))]

    def all_tokens(self, rows):
        rows = [*rows, *(item["id"] for item in (self.items() if self.mix else ()))]
        return {token for row in rows if score(row) >= (self.least or 0) for token in self.tokens(row)}


def edited(recipe, rng, paths, state, has_hashes):
    """Another recipe, or the same one after a file has been rewritten."""
    edits = [{"longest": recipe.longest + rng.choice([-1, 1, 3])}, {"has_generator": True}, None, None]
    if recipe.least is not None:
        edits += [{"least": recipe.least + rng.choice([-0.1, -0.01, 0.01, 0.3])}] * 3 + [{"has_memory": True}]
    if recipe.batch:
        edits.append({"batch": "sorted" if recipe.batch == "plain" else "plain"})
    if recipe.mix:
        edits.append({"split_seed": 1})
    if edit := rng.choice(edits):
        return replace(recipe, **edit)
    saved = saved_snapshot(state)
    known = [each["file"] for lane in saved.lanes.values() for each in open_files(saved.plan.root, lane.position)]
    path = Path(rng.choice(paths if has_hashes else [*known, paths[0], paths[-1]]))  # any, or open or sampled
    lines = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(b"".join(lines[1:] + lines[:1]))
    HfFileSystem.clear_instance_cache()
    return recipe


def tokens_of(rows):
    return [int(token) for row in rows for token in row["input_ids"] if token != PADDING]


def begun(request, tmp_path, rng):
    """The files' paths, and what the stream calls them. Every fourth case is on the Hub, whose listing has hashes."""
    request.getfixturevalue("small_reads")(rng.choice([100, 1 << 16]))
    is_on_the_hub = rng.random() < 0.25
    folder = request.getfixturevalue("hub").root / COMMIT if is_on_the_hub else tmp_path
    sizes = [rng.choice([9, 30]) for _ in range(rng.choice([2, 12]))]
    paths, recipe = write_shards(folder, "jsonl", sizes, FIRST, rows=numbered), Recipe.drawn(rng)
    files = [f"hf://datasets/{REPO}/{Path(path).name}" for path in paths] if is_on_the_hub else paths
    return paths, files, range(FIRST, FIRST + sum(sizes)), recipe


@pytest.mark.parametrize("seed", SEEDS)
def test_an_edit_is_refused_or_gives_the_unread_rows_and_loses_none_when_allowed(request, tmp_path, seed):
    rng = random.Random(seed)
    paths, files, rows, old = begun(request, tmp_path, rng)
    stream = old.stream(files)
    stop = rng.randrange(1, len(list(stream)))
    before, state, manifest = tokens_of(islice(stream, stop)), through_json(stream.state_dict()), stream.manifest()
    new = edited(old, rng, paths, state, has_hashes=files != paths)
    due = old.all_tokens(rows) & new.all_tokens(rows)

    try:
        (stream := new.stream(files)).load_state_dict(state)
        after = tokens_of(stream)
    except rs.StateMismatchError:
        pass
    else:
        assert max(Counter(before + after).values()) == 1
        assert due <= {*before, *after} and set(after) <= new.all_tokens(rows)

    stream = new.stream(files)
    if new.split_seed != old.split_seed:
        with pytest.raises(rs.StateMismatchError, match="in another order"):
            stream.load_state_dict(state, allow={"pipeline", "files"}, manifest=manifest)
    else:
        stream.load_state_dict(state, allow={"pipeline", "files"}, manifest=manifest)
        assert due <= {*before, *tokens_of(stream)}


@pytest.mark.parametrize("seed", SEEDS)
def test_nothing_is_refused_without_an_edit(request, tmp_path, seed):
    rng = random.Random(-1 - seed)
    _, files, _, recipe = begun(request, tmp_path, rng)
    expected, found, state = [tokens_of([row]) for row in recipe.stream(files)], [], None
    for stop in [*sorted(rng.choices(range(len(expected)), k=3)), len(expected)]:
        stream = recipe.stream(files)
        if state:
            stream.load_state_dict(state, allow=rng.choice([(), (), {"pipeline", "files"}]))
        found += (tokens_of([row]) for row in islice(stream, stop - len(found)))
        state = through_json(stream.state_dict())
    assert found == expected
