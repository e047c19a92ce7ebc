"""The rows and ranks of `resumable_streams.torchtitan.ResumableDataLoader`. This part imports nothing of torchtitan."""

from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch.distributed as dist

from ..core.block import Row
from ..core.process_group import in_process_group
from ..errors import ResumableError
from ..stages.marks import IGNORED_LABEL, Array
from ..stream import ResumableStream, resumable
from ..stream.mix_sources import has_mix

CONFIG = "ResumableDataLoader.Config(...)"
_PACKED_COLUMNS = {"input_ids", "labels", "position_ids", "segment_ids"}


class Tokenizer(Protocol):
    def encode(self, text: str, /, *, add_bos: bool, add_eos: bool) -> list[int]: ...


class NextTokenRow(NamedTuple):
    """The fields of torchtitan's `TextSequence`."""

    input_ids: Array
    labels: Array
    positions: Array
    padding_mask: Array


def packed_rows(dataset: object, tokenizer: Tokenizer, column: str, length: int, *, repeat: bool) -> ResumableStream:
    """A row has the context length and not that of a microbatch, so that the microbatch can change on a resume."""
    stream = dataset if isinstance(dataset, ResumableStream) else resumable(dataset)
    # Epochs would not do: the rows that are too few for an epoch's last step depend on the number of ranks.
    if repeat and not has_mix(stream.run.plan.root):
        stream = stream.repeat(None)
    if "input_ids" in (stream.column_names or ()):
        return stream
    stream = stream.select_columns(column).tokenize(partial(encode_with_bos_and_eos, tokenizer), column)
    return stream.pack(length, labels=True, position_ids=True, segment_ids=True, pad_token_id=0)


def encode_with_bos_and_eos(tokenizer: Tokenizer, texts: list[str]) -> list[list[int]]:
    """States hold this function's name."""
    return [tokenizer.encode(text, add_bos=True, add_eos=True) for text in texts]


def rows_per_microbatch(tokens: int, length: int) -> int:
    if tokens % length:
        raise ResumableError(
            f"A microbatch is made of whole rows of training.max_context_length = {length} tokens, so "
            f"training.num_tokens_per_microbatch_per_dp_rank must be a multiple of that. It is {tokens}."
        )
    return tokens // length


def next_token_rows(rows: list[Row], length: int, max_documents: int | None) -> list[NextTokenRow]:
    """The rows of one microbatch. torchtitan's models do not shift the labels, as those of transformers do."""
    shifted = [_shifted(row, length) for row in rows]
    documents = sum(np.count_nonzero((row.positions == 0) & ~row.padding_mask) for row in shifted)
    if max_documents is not None and documents > max_documents:  # the model would fail an assertion on the GPU
        raise ResumableError(
            f"A microbatch has {documents} documents, and max_num_documents is {max_documents}. Raise it in {CONFIG} "
            "and resume: it does not change the rows."
        )
    return shifted


def _shifted(row: Row, length: int) -> NextTokenRow:
    if not row.keys() >= _PACKED_COLUMNS or len(row["input_ids"]) != length:
        raise ResumableError(
            f"torchtitan needs packed rows of {length} tokens, and a row has {len(row['input_ids'])} tokens and the "
            f"columns {list(row)}. End the stream with .pack({length}, labels=True, position_ids=True, "
            "segment_ids=True)."
        )
    tokens, labels = np.asarray(row["input_ids"]), np.append(np.asarray(row["labels"])[1:], IGNORED_LABEL)
    return NextTokenRow(tokens, labels, np.asarray(row["position_ids"]), np.asarray(row["segment_ids"]) == 0)


def data_parallel_ranks(dp_rank: int, dp_world_size: int) -> list[int] | None:
    """The ranks with which this one divides the data. Collective.

    torchtitan does not pass its mesh. Ranks with one `dp_rank` hold parts of one model and need the same rows, so the
    first of each such set form a group, the second of each another, and so on.
    """
    own, dp_ranks = 0, [dp_rank]
    if in_process_group():
        own, dp_ranks = dist.get_rank(), [dp_rank] * dist.get_world_size()
        dist.all_gather_object(dp_ranks, dp_rank)
    models = [[rank for rank, each in enumerate(dp_ranks) if each == number] for number in range(dp_world_size)]
    if any(len(ranks) * dp_world_size != len(dp_ranks) for ranks in models):
        raise ResumableError(
            f"The data-parallel degree is {dp_world_size}, but this job's processes have the data-parallel ranks "
            f"{dp_ranks[:16]}. The loader must reach all of them through torch.distributed, so it cannot run under "
            "torchft or a fake backend. Use GrainDataLoader there."
        )
    return [ranks[models[dp_rank].index(own)] for ranks in models] if in_process_group() else None
