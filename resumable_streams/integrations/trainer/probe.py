"""Finding out whether a model keeps the documents of a packed row apart, by running it on one.

The gradient of the second document's output with respect to the first's embeddings is exactly 0 if it does. Comparing
outputs would not do: a short convolution can move them by less than rounding does in a mixture of experts.
"""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import nn

from ...core.block import Row
from ...stages.marks import IGNORED_LABEL, LABELS
from ...stages.pack.packing import Packing
from ...stages.pack.rows import POSITION_IDS, SEGMENT_IDS
from ...stages.tokenize.base import TOKENS

_SIZE = 8  # of a document
_FIRST, _SECOND = np.arange(4, 4 + _SIZE), np.arange(4 + _SIZE, 4 + 2 * _SIZE)  # ids that every vocabulary has

Inputs = Mapping[str, Any]


def probe_row(packing: Packing | None) -> Row:
    """Two documents, with the columns of `packing`, or else with those of TRL's own packing."""
    tokens, positions = np.concatenate([_FIRST, _SECOND]), np.tile(np.arange(_SIZE), 2)
    labels = np.where(positions == 0, IGNORED_LABEL, tokens)
    if packing is None:
        return {TOKENS: tokens.tolist(), LABELS: labels.tolist(), "seq_lengths": [_SIZE, _SIZE]}
    made = {
        LABELS: (packing.gives_labels or LABELS in packing.columns, labels),
        POSITION_IDS: (packing.position_ids, positions),
        SEGMENT_IDS: (packing.segment_ids, np.repeat([1, 2], _SIZE)),
    }
    row = {TOKENS: tokens, **{name: np.ones_like(tokens) for name in packing.columns}}
    return row | {name: values for name, (is_made, values) in made.items() if is_made}


class _Reached(Exception):
    """Ends the forward pass at the output layer, whose logits can be large and which users watch with hooks."""


class _Forward(nn.Module):
    """Calls `forward` itself, so that the probe does not count as a step for hooks on the model."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> object:
        return self.model.forward(**inputs)


def documents_see_each_other(model: nn.Module, batch: Inputs, device: torch.device, *, is_sharded: bool) -> bool:
    """`batch` is made of `probe_row`. Raises if the model cannot be run or followed. It leaves the model as it was.

    A model that `is_sharded` later on has no weights on the device yet, and is run with random ones.
    """
    inputs = {name: value.to(device) if isinstance(value, torch.Tensor) else value for name, value in batch.items()}
    tokens = inputs[TOKENS]
    in_first, in_second = (torch.isin(tokens, torch.as_tensor(ids, device=device)) for ids in (_FIRST, _SECOND))
    with ExitStack() as stack:
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type))
        stack.enter_context(torch.enable_grad())
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
        model.eval()
        embeddings = _watch_embeddings(model, tokens, stack)
        output = _output(model, inputs, _stand_ins(model, device) if is_sharded else {}, stack)
        second = output[in_second.to(output.device)].float()
        gradients = torch.autograd.grad((second * torch.randn_like(second)).sum(), embeddings, materialize_grads=True)
    of_first, of_second = (
        sum(float(each[place.to(each.device)].float().abs().sum()) for each in gradients)
        for place in (in_first, in_second)
    )
    if not (of_second > 0 and of_first >= 0):  # also false for NaN
        raise RuntimeError("no usable gradient reaches its embeddings")
    return of_first > 0


def _watch_embeddings(model: nn.Module, tokens: torch.Tensor, stack: ExitStack) -> list[torch.Tensor]:
    """The list gets the output of each embedding that is given the tokens."""
    found: list[torch.Tensor] = []

    def note(module: nn.Module, arguments: tuple[torch.Tensor, ...], output: torch.Tensor) -> torch.Tensor | None:
        if not (arguments and torch.equal(arguments[0].to(tokens.device), tokens)):
            return None
        found.append(output.detach().requires_grad_())
        return found[-1].clone()

    for module in model.modules():
        if isinstance(module, nn.Embedding):
            stack.enter_context(module.register_forward_hook(note))
    return found


def _output(model: nn.Module, inputs: Inputs, weights: Mapping[str, torch.Tensor], stack: ExitStack) -> torch.Tensor:
    """For each token: the input of the output layer, or else the logits."""
    hidden: list[torch.Tensor] = []

    def stop(module: nn.Module, arguments: tuple[torch.Tensor, ...]) -> None:
        hidden.append(arguments[0])
        raise _Reached

    find_head: Callable[[], nn.Module | None] = getattr(model, "get_output_embeddings", lambda: None)
    if head := find_head():
        stack.enter_context(head.register_forward_pre_hook(stop))
        inputs = {name: value for name, value in inputs.items() if name != LABELS}  # a fused loss bypasses that layer
    with suppress(_Reached):
        named = {f"model.{name}": weight for name, weight in weights.items()}
        output = torch.func.functional_call(_Forward(model), named, (inputs,))
        hidden.append(output["logits"] if isinstance(output, Mapping) else output[-1])
    return hidden[0]


def _stand_ins(model: nn.Module, device: torch.device) -> dict[str, torch.Tensor]:
    """All matrices share one piece of memory, so a model of any size fits."""
    weights = dict(chain(model.named_parameters(), model.named_buffers()))
    shapes = {name: torch.Size(getattr(weight, "ds_shape", weight.shape)) for name, weight in weights.items()}
    pools: dict[torch.dtype, torch.Tensor] = {}
    stand_ins = {}
    for name in sorted(weights, key=lambda name: -shapes[name].numel()):
        weight, shape = weights[name], shapes[name]
        if not (isinstance(weight, nn.Parameter) or weight.is_meta):
            stand_ins[name] = weight.to(device)
        elif len(shape) < 2 or not weight.is_floating_point():
            stand_ins[name] = torch.ones(shape, dtype=weight.dtype, device=device)
        else:
            if weight.dtype not in pools:
                pools[weight.dtype] = torch.empty(shape.numel(), dtype=weight.dtype, device=device).normal_(std=0.02)
            stand_ins[name] = pools[weight.dtype][: shape.numel()].view(shape)
    return stand_ins
