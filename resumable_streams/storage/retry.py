"""Retrying remote reads and listings, with exponential backoff."""

import random
import time
import traceback
from collections.abc import Callable
from typing import TypeVar

from ..errors import ResumableError, StorageError, logger
from .background import Abandoned
from .faults import Fault, fault_of
from .settings import Retry, redact_text

T = TypeVar("T")

jitter = random.SystemRandom()  # the global generator belongs to the user


class MissingError(StorageError):
    """The storage says that there is no such file."""


class RefusedError(StorageError):
    """The storage does not accept this request, or the credentials for it."""


def retrying(
    attempt: Callable[[], T],
    what: str,
    policy: Retry,
    progress: Callable[[], int] = int,
    wait: Callable[[float], object] = time.sleep,
) -> T:
    """Call `attempt` until it works, or `policy.patience` runs out.

    The patience starts again whenever `progress()` has grown. `wait` sleeps between attempts, and returns a true value
    to abandon the work.
    """
    reached, since, delay = progress(), time.monotonic(), policy.first_delay
    while True:
        try:
            return attempt()
        except (ResumableError, Abandoned, MemoryError):
            raise
        except Exception as error:
            fault = fault_of(error)
            if fault.kind != "passing":
                lasting, cause = _lasting(what, fault, error)
                raise lasting from cause
        if progress() > reached:
            reached, since, delay = progress(), time.monotonic(), policy.first_delay
        left = policy.patience - (time.monotonic() - since)
        if left <= 0:
            raise StorageError(
                f"{what} still fails ({fault.name}) after {policy.patience:g} s of retries. {fault.remedy}, or pass "
                "retry=Retry(patience=...) to wait longer."
            )
        # The backoff comes on top of the server's time, or all ranks would return in the same instant.
        pause = min(left, fault.wait + delay * jitter.uniform(0.5, 1))
        logger.warning("%s: %s; trying again in %.1f s", what, fault.name, pause)
        if wait(pause):
            raise Abandoned
        delay = min(2 * delay, policy.max_delay)


def _lasting(what: str, fault: Fault, error: Exception) -> tuple[StorageError, Exception | None]:
    """The error to raise and its cause. Clients put signed URLs in their messages, so a cause is rarely passed on."""
    if fault.kind == "missing":
        return MissingError(f"{what} does not exist ({fault.name}). Check the path and your access."), None
    if fault.kind != "unknown":
        return RefusedError(f"{what} cannot be read ({fault.name}). {fault.remedy}."), None
    # The error is wrapped because a reader could take a bare ValueError or OSError for damage, and skip rows.
    message = f"{what} cannot be read ({fault.name}: {redact_text(str(error))}). This is no known outage."
    trace = "".join(traceback.format_exception(error))
    if redact_text(trace) == trace:
        return StorageError(message), error
    return StorageError(f"{message} The cause, without its credentials:\n{redact_text(trace)}"), None
