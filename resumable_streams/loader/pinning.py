"""Moving a batch's tensors to page-locked memory, from which they reach a GPU faster."""

import copy
from collections.abc import Mapping, MutableMapping


def pinned(batch: object) -> object:
    """As in torch's DataLoader, containers keep their type, and a class can define its own `pin_memory` method."""
    if hasattr(batch, "pin_memory"):
        return batch.pin_memory()
    if isinstance(batch, Mapping):
        values = {key: pinned(value) for key, value in batch.items()}
        if not isinstance(batch, MutableMapping):
            return values
        clone = copy.copy(batch)  # keeps other attributes, such as those of a tokenizer's BatchEncoding
        clone.update(values)
        return clone
    if isinstance(batch, tuple) and hasattr(batch, "_fields"):
        return type(batch)(*map(pinned, batch))  # type: ignore[arg-type]
    if isinstance(batch, (list, tuple)):
        return type(batch)(map(pinned, batch))
    return batch
