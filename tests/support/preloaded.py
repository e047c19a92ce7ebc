"""What the fork server holds, so that a process of `on_ranks` need not import it."""

import gc
import importlib
from contextlib import suppress

gc.disable()
for name in ("resumable_streams", "tests.support.data", "tests.support.training", "resumable_streams.accelerate"):
    with suppress(ImportError):
        importlib.import_module(name)
gc.freeze()  # or a child's first collection would copy every page of it
gc.enable()
