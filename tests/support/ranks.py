"""Real rank processes on gloo."""

import multiprocessing
import os
import sys
import tempfile
import traceback
import warnings
from pathlib import Path

import cloudpickle
import torch.distributed as dist

FORK_SERVER = multiprocessing.get_context("forkserver")
"""Its processes get their arguments by pickle, as spawned ones do, and start in a fraction of the time."""
FORK_SERVER.set_forkserver_preload(["tests.support.preloaded"])


def on_ranks(world_size, function, timeout=120):
    """What `function(rank)` returns or raises on each rank. None for a rank that died."""
    module = sys.modules.get(function.__module__)
    if module:
        cloudpickle.register_pickle_by_value(module)
    with tempfile.TemporaryDirectory() as folder:
        arguments = (world_size, cloudpickle.dumps(function), Path(folder))
        processes = [FORK_SERVER.Process(target=_main, args=(rank, *arguments)) for rank in range(world_size)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(timeout)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in processes:
                process.kill()
        paths = [Path(folder) / str(rank) for rank in range(world_size)]
        return [cloudpickle.loads(path.read_bytes()) if path.exists() else None for path in paths]


def results_on_ranks(world_size, function, timeout=120):
    results = on_ranks(world_size, function, timeout)
    for result in results:
        if isinstance(result, BaseException):
            raise AssertionError(result.trace)
    return results


def _main(rank, world_size, function, folder):
    multiprocessing.set_start_method("fork", force=True)
    warnings.simplefilter("ignore")
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=world_size)
    try:
        result = cloudpickle.loads(function)(rank)
    except Exception as error:
        result, error.trace = error, traceback.format_exc()
    (folder / str(rank)).write_bytes(cloudpickle.dumps(result))
