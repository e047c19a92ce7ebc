"""What this process knows of the other ranks."""

import torch.distributed as dist


def in_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def shared_store() -> "dist.Store":
    """The key-value store that all ranks reach. Using it never waits for another rank."""
    return dist.PrefixStore("resumable_streams", dist.distributed_c10d._get_default_store())
