"""Runs a training script, and logs the rows that its model trains on. KILL_AT makes it die at that forward call."""

import itertools
import os
import runpy
import signal
import sys

import torch

calls = itertools.count(1)


def watch(module, arguments):
    if isinstance(module, torch.nn.Embedding) and module.training:
        if next(calls) == int(os.environ.get("KILL_AT", 0)):
            os.kill(os.getpid(), signal.SIGKILL)
        with open(f"{os.environ['ROW_LOG']}-{os.environ['RANK']}", "a") as file:
            file.writelines(f"{row}\n" for row in arguments[0].tolist())


torch.nn.modules.module.register_module_forward_pre_hook(watch)
sys.argv.pop(0)
runpy.run_path(sys.argv[0], run_name="__main__")
