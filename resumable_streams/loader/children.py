"""What every process that a loader starts does first."""

import multiprocessing
import os
import signal
import threading
import time


def serve_parent() -> None:
    """Live exactly as long as the parent wants.

    A scheduler's SIGTERM reaches the whole process group, and the parent needs its workers until it has saved.
    """
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(os.getppid(),), daemon=True).start()


def _exit_with_parent(parent_id: int) -> None:
    parent = multiprocessing.parent_process()
    while os.getppid() == parent_id and (parent is None or parent.is_alive()):
        time.sleep(0.2)
    os._exit(0)
