"""The cross-entropy of a batch, by the source of each token."""

from collections import deque
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from ..core.process_group import in_process_group
from ..errors import ResumableError
from ..stages.marks import IGNORED_LABEL
from ..stages.pack.rows import NO_SOURCE

_MOST_NODES = 24  # of the graph, between a loss and its cross-entropy
_VALUES_AT_ONCE = 1 << 26  # logits, which are copied to 32 bits
NO_LOGITS = (
    "The loss by source needs logits, and the model gives none, as with a fused loss such as Liger's. Switch that "
    "off, or leave source_ids=True out and evaluate on a hold-out of each source."
)


class SourceLoss(NamedTuple):
    loss: float
    """The mean over the source's tokens that have a label."""
    tokens: int


def loss_by_source(
    outputs: object, labels: Tensor, source_ids: Tensor, names: Sequence[str], *, group: Any = None
) -> dict[str, SourceLoss]:
    """The loss of predicting the next token, for each source that has tokens in this batch of any rank.

    Call it on all ranks, and before `backward`: it then takes the values that the model has worked out.

    >>> import torch
    >>> logits, labels = torch.zeros(1, 4, 2), torch.tensor([[-100, 1, 0, 1]])
    >>> found = rs.loss_by_source(logits, labels, torch.tensor([[0, 0, 0, 1]]), ["code", "web"])
    >>> {name: (round(each.loss, 2), each.tokens) for name, each in found.items()}
    {'code': (0.69, 2), 'web': (0.69, 1)}

    Args:
        outputs: Those of a model of transformers, or logits.
        labels: As in the batch, and so not shifted.
        names: `stream.source_names`.
        group: The data-parallel process group, if that is not all ranks.
    """
    if list(names) != sorted(names):
        raise ValueError(f"names must be stream.source_names, which are sorted, and is {list(names)!r:.200}.")
    lowest, highest = (int(each) for each in source_ids.aminmax())
    if lowest < NO_SOURCE or highest >= len(names):
        raise ValueError(
            f"source_ids runs from {lowest} to {highest}, which does not fit {len(names)} names. Pass the batch's "
            "labels, then its source_ids, then stream.source_names."
        )
    if not (isinstance(outputs, Mapping) or (isinstance(outputs, Tensor) and outputs.shape[:-1] == labels.shape)):
        found = f"has the shape {tuple(outputs.shape)}" if isinstance(outputs, Tensor) else f"is {type(outputs)}"
        raise ValueError(
            f"outputs must be the model's whole output, or logits for all {tuple(labels.shape)} labels, and {found}. "
            "Shift neither of them."
        )
    sums = loss_sums(outputs, labels, source_ids, len(names))
    if in_process_group():
        dist.all_reduce(sums, group=group)
    return by_name(sums, names)


def by_name(sums: Tensor, names: Sequence[str]) -> dict[str, SourceLoss]:
    return {name: SourceLoss(loss / count, round(count)) for name, loss, count in zip(names, *sums.tolist()) if count}


@torch.no_grad()
def loss_sums(outputs: object, labels: Tensor, source_ids: Tensor, count: int, *, shifts: bool = True) -> Tensor:
    """Two rows, of `count` sources each: the sums of the losses, and the numbers of tokens."""
    if labels.shape != source_ids.shape:
        raise ResumableError(
            f"source_ids must have the shape of the labels, {tuple(labels.shape)}, and has {tuple(source_ids.shape)}."
        )
    loss, logits = (outputs.get("loss"), outputs.get("logits")) if isinstance(outputs, Mapping) else (None, outputs)
    targets, sources = (labels[..., 1:], source_ids[..., 1:]) if shifts else (labels, source_ids)
    losses = _from_graph(loss, targets) if isinstance(loss, Tensor) else None
    if losses is None:
        if not (isinstance(logits, Tensor) and logits.shape[:-1] == labels.shape):
            raise ResumableError(NO_LOGITS)
        losses = _from_logits(logits, targets)
    has_loss, device = (targets != IGNORED_LABEL).to(losses.device), losses.device
    values = torch.stack([losses.where(has_loss, 0), has_loss]).reshape(2, -1)
    kind = torch.float32 if device.type == "mps" else torch.float64
    # The first column is for padding.
    sums = torch.zeros(2, count + 1, dtype=kind, device=device)
    columns = (sources.to(device).flatten() + 1).expand(2, -1)
    return sums.scatter_add_(1, columns, values.to(kind))[:, 1:].contiguous()


def _from_graph(loss: Tensor, targets: Tensor) -> Tensor | None:
    """torch keeps each token's log-probabilities for `backward`, which saves a second softmax."""
    nodes: deque[Any] = deque([loss.grad_fn] if loss.grad_fn else [])
    for _ in range(_MOST_NODES):
        if not nodes:
            break
        node = nodes.popleft()
        if node.name() == "NllLossBackward0":
            return _of_cross_entropy(node, targets)
        nodes.extend(earlier for earlier, _ in node.next_functions if earlier)
    return None


def _of_cross_entropy(node: Any, targets: Tensor) -> Tensor | None:
    try:
        log_probabilities, own = node._saved_self, node._saved_target
    except RuntimeError:  # `backward` has freed them
        return None
    rows, width = targets.shape[:-1], targets.shape[-1]
    if own.ndim != 1 or len(own) not in (targets.numel(), rows.numel() * (width + 1)):  # a model may pad the targets
        return None
    if not torch.equal(own.view(*rows, -1)[..., :width], targets.to(own.device)):
        return None
    losses: Tensor = -log_probabilities.gather(1, own.clamp(min=0)[:, None]).view(*rows, -1)[..., :width]
    return losses.float()


def _from_logits(logits: Tensor, targets: Tensor) -> Tensor:
    padded = torch.nn.functional.pad(targets, (0, logits.shape[-2] - targets.shape[-1]), value=IGNORED_LABEL)
    size = max(1, _VALUES_AT_ONCE // logits.shape[-1])
    parts = zip(logits.flatten(0, -2).split(size), padded.to(logits.device).flatten().split(size))
    losses = [torch.nn.functional.cross_entropy(part.float(), own, reduction="none") for part, own in parts]
    return torch.cat(losses).view(padded.shape)[..., : targets.shape[-1]]
