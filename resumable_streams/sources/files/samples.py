"""Knowing files by the heads of a few of them, where names and sizes could hide other content."""

from collections.abc import Iterable, Sequence
from contextlib import closing
from functools import partial

from ...storage.background import Task
from ...storage.file import File
from ...storage.settings import HEAD, Shard, Store, head_hash, protocol_of
from .corpus import Corpus, FileSamples

_FILES, _FILES_OF_A_HOLD_OUT = 8, 16
_FILES_OF_A_COUNTED_TAKE = 2  # its end is not known


def samples_of(corpus: Corpus) -> FileSamples:
    """A listing's hash tells more, and costs no request. But a copy in another place has none to compare."""
    shards = corpus.files.shards
    counted = min(corpus.counted_files, _FILES_OF_A_COUNTED_TAKE if "limit" in corpus.facts else len(shards))
    without_hash = [file for file, shard in enumerate(shards) if not shard.tag and _has_bytes(shard)]
    of_hold_out = [file for file in range(counted) if _has_bytes(shards[file])]
    files = sorted({*_spread(without_hash, _FILES), *_spread(of_hold_out, _FILES_OF_A_HOLD_OUT)})
    return list(zip(files, _heads(corpus, files)))


def rewritten_files(samples: FileSamples, corpus: Corpus, places: Sequence[int | None]) -> list[int]:
    """The sampled files of a saved source that have other content now. `places` has each one's number in `corpus`."""
    kept = [(file, place, head) for file, head in samples if (place := places[file]) is not None]
    heads = _heads(corpus, (place for _, place, _ in kept))
    return [file for (file, _, saved), head in zip(kept, heads) if saved != head]


def _has_bytes(shard: Shard) -> bool:
    return bool(shard.url and shard.size)


def _spread(files: list[int], count: int) -> list[int]:
    """With the first and the last."""
    return [files[(len(files) - 1) * step // (count - 1)] for step in range(count)] if files else []


def _heads(corpus: Corpus, files: Iterable[int]) -> list[int]:
    files, known, shards = list(files), corpus.files.heads, corpus.files.shards
    missing, store = [file for file in files if file not in known], corpus.given_reader.store
    remote = (file for file in missing if protocol_of(shards[file].url) != "file" and shards[file].head is None)
    tasks = {file: Task(partial(_head, shards[file], store)) for file in remote}
    known.update({file: tasks[file].result() if file in tasks else _head(shards[file], store) for file in missing})
    return [known[file] for file in files]


def _head(shard: Shard, store: Store) -> int:
    if shard.head is not None:
        return shard.head
    with closing(File(shard, store)) as file:
        return head_hash(file.read(0, HEAD))
