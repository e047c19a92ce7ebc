"""The one retry loop, and the line between passing faults and lasting ones."""

import random
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

from ..errors import ResumableError, StorageError, logger
from .background import Abandoned
from .settings import Retry

T = TypeVar("T")

_jitter = random.SystemRandom()  # the global generator belongs to the user
_LASTING = (FileNotFoundError, PermissionError, ssl.SSLCertVerificationError, ImportError, TypeError)


class MissingError(StorageError):
    """The storage says that there is no such file."""


class HttpStatus(Exception):
    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        self.status, self.headers = status, headers


def retrying(
    attempt: Callable[[], T],
    what: str,
    policy: Retry,
    progress: Callable[[], int] = int,
    wait: Callable[[float], Any] = time.sleep,
) -> T:
    """Call `attempt` until it works. Growing `progress` renews the patience; a true `wait` abandons the work."""
    reached, since, delay = progress(), time.monotonic(), policy.first_delay
    while True:
        try:
            return attempt()
        except (ResumableError, Abandoned):
            raise
        except Exception as error:
            # Clients put signed URLs in their messages, so neither the text nor the cause is passed on.
            status, headers = _reply_of(error)
            fault = f"HTTP {status}" if status else type(error).__name__
            if status == 404 or (not status and isinstance(error, FileNotFoundError)):
                raise MissingError(f"{what} does not exist ({fault}). Check the path and your access.") from None
            if not _passes(error, status):
                raise StorageError(f"{what} cannot be read ({fault}). Check the token or storage_options.") from None
        if progress() > reached:
            reached, since, delay = progress(), time.monotonic(), policy.first_delay
        left = policy.patience - (time.monotonic() - since)
        if left <= 0:
            raise StorageError(
                f"{what} still fails ({fault}) after {policy.patience:g} s of retries. Resume when the storage "
                "is back, or pass retry=Retry(patience=...) to wait longer."
            )
        pause = min(left, max(_retry_after(headers), delay * _jitter.uniform(0.5, 1)))
        logger.warning("%s: %s; trying again in %.1f s", what, fault, pause)
        if wait(pause):
            raise Abandoned
        delay = min(2 * delay, policy.max_delay)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply_of(error: BaseException) -> tuple[int | None, Mapping[str, str]]:
    """The HTTP status and headers behind an error of ours, aiohttp, httpx, requests or botocore."""
    for cause in _causes(error):
        response: Any = getattr(cause, "response", None)
        if isinstance(response, dict):
            meta = response.get("ResponseMetadata", {})
            return meta.get("HTTPStatusCode"), meta.get("HTTPHeaders", {})
        if hasattr(response, "status_code"):
            return response.status_code, response.headers
        if isinstance(status := getattr(cause, "status", None), int):
            return status, getattr(cause, "headers", None) or {}
    return None, {}


def _passes(error: BaseException, status: int | None) -> bool:
    if status:
        return status in (408, 425, 429) or status >= 500
    return not any(isinstance(cause, _LASTING) or "Credential" in type(cause).__name__ for cause in _causes(error))


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "0")
    try:
        return (
            float(value) if value.replace(".", "").isdigit() else parsedate_to_datetime(value).timestamp() - time.time()
        )
    except ValueError:
        return 0.0
