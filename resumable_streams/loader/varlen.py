"""Batches of packed rows in which no document can attend to another."""

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
import numpy.typing as npt
import torch

from ..errors import ResumableError
from .default_collation import collate_by_default


def collate_packed(
    rows: Sequence[Mapping[str, npt.ArrayLike]], *, flatten: bool = False
) -> dict[str, torch.Tensor | int | bool]:
    """A `collate_fn` for rows of `pack(position_ids=True)`, and a model of transformers.

    Such a model finds the documents from "position_ids", but only if it has no cache, so the batch has use_cache=False.

    Args:
        flatten: For FlashAttention's variable-length path: join the rows into one, and add "cu_seq_lens_q" and "_k",
            the int32 offsets of the documents, and "max_length_q" and "_k".
    """
    if "position_ids" not in rows[0]:
        raise ResumableError(f"collate_packed needs pack(position_ids=True), and the rows have {list(rows[0])}.")
    batch = cast(dict[str, torch.Tensor], collate_by_default([_as_arrays(row) for row in rows]))
    if not flatten:
        return {**batch, "use_cache": False}
    batch = {name: values.reshape(1, -1) for name, values in batch.items()}
    positions = batch["position_ids"][0]
    offsets = torch.cat([torch.nonzero(positions == 0)[:, 0], positions.new_tensor([len(positions)])]).int()
    longest = int(offsets.diff().max())
    lengths = {"max_length_q": longest, "max_length_k": longest}
    return {**batch, "cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, **lengths, "use_cache": False}


def _as_arrays(row: Mapping[str, npt.ArrayLike]) -> dict[str, npt.ArrayLike]:
    """torch would take a list apart, and batch its first items, its second items and so on."""
    return {name: np.asarray(values) for name, values in row.items()}
