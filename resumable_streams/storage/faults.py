"""What an error of a storage client means. Only faults that are known to pass are worth a retry."""

import errno
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Literal, NamedTuple

# Classes go by name, which also matches their subclasses, because most of their libraries are optional.
_PASSING_CLASSES = {
    *("ConnectionError", "TimeoutError", "gaierror", "SSLError", "IncompleteRead"),  # Python, requests, botocore
    *("ClientConnectionError", "ClientPayloadError"),  # aiohttp
    *("TimeoutException", "NetworkError", "RemoteProtocolError", "ProxyError"),  # httpx
    *("Timeout", "ChunkedEncodingError"),  # requests
    *("HTTPClientError", "IncompleteReadError", "ResponseParserError"),  # botocore
    *("CredentialRetrievalError", "MetadataRetrievalError"),  # botocore, while it refreshes credentials
    *("ServiceRequestError", "ServiceResponseError"),  # Azure
}
# Network filesystems such as NFS and Lustre report their outages in these.
_PASSING_ERRNOS = {
    *("EIO", "ESTALE", "EAGAIN", "EBUSY", "EREMOTEIO", "ECOMM", "ENOTCONN"),
    *("ENETDOWN", "ENETUNREACH", "ENETRESET", "EHOSTDOWN", "EHOSTUNREACH", "EADDRNOTAVAIL"),
}
_CREDENTIAL_CLASSES = {"PermissionError", "NoCredentialsError", "PartialCredentialsError", "LocalTokenNotFoundError"}
_RATE_LIMIT = "That is a rate limit: open fewer files at once, use an account with a higher limit"
_ANONYMOUS = (
    "Without a login, the Hub allows 3,000 resolves and 500 API calls in 5 minutes for each IP address, which a "
    "cluster shares, so make sure that every node has HF_TOKEN. "
)
_CHECK_ACCESS = "Check the file's permissions, the token or storage_options"


class Fault(NamedTuple):
    kind: Literal["passing", "missing", "forbidden", "lasting", "unknown"]
    name: str
    """A few words for a message. They never hold a URL."""
    remedy: str = "Resume when the storage is back"
    wait: float = 0.0
    """The seconds after which the server has asked us to come back."""


class FaultError(Exception):
    """Raised by a backend that has already worked out what went wrong."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def fault_of_status(status: int, headers: Mapping[str, str]) -> Fault:
    name = f"HTTP {status}"
    if status == 404:
        return Fault("missing", name)
    if status == 429:
        remedy = _ANONYMOUS * ("ratelimit" in headers) + _RATE_LIMIT
        return Fault("passing", name, remedy, max(_retry_after(headers), _rate_limit_reset(headers)))
    if status in (408, 425) or status >= 500:
        return Fault("passing", name, wait=_retry_after(headers))
    return Fault("forbidden" if status in (401, 403) else "lasting", name, _CHECK_ACCESS)


def fault_of(error: BaseException) -> Fault:
    if isinstance(error, FaultError):
        return error.fault
    name, causes = type(error).__name__, list(_causes(error))
    classes = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    if "HttpProcessingError" in classes:  # aiohttp gives a garbled response the status 400
        return Fault("passing", name)
    # gcsfs reports each failed refresh of a token as HTTP 401. Only a revoked grant is final.
    if "RefreshError" in classes and "NonRetryableError" not in classes and "invalid_grant" not in str(causes[-1]):
        return Fault("passing", "Google's token could not be refreshed")
    if reply := next(filter(None, map(_reply_in, causes)), None):
        return fault_of_status(*reply)
    if "FileNotFoundError" in classes:
        return Fault("missing", name)
    # gcsfs turns a 403 into a bare OSError, which only its text sets apart.
    if classes & _CREDENTIAL_CLASSES or (type(error) is OSError and str(error).startswith("Forbidden")):
        return Fault("forbidden", name, _CHECK_ACCESS)
    if "OfflineModeIsEnabled" in classes:
        return Fault("lasting", name, "Unset HF_HUB_OFFLINE to stream from the Hub")
    # Each client wraps this one in a connection error of its own, and all of them keep OpenSSL's words.
    if any("CERTIFICATE_VERIFY_FAILED" in str(cause) for cause in causes):
        return Fault("lasting", "the server's certificate is not trusted", "Check the certificates and the proxy")
    errnos = {errno.errorcode.get(cause.errno or 0) for cause in causes if isinstance(cause, OSError)}
    return Fault("passing" if classes & _PASSING_CLASSES or errnos & _PASSING_ERRNOS else "unknown", name)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reply_in(error: BaseException) -> tuple[int, Mapping[str, str]] | None:
    """The HTTP status and headers in an error of botocore, httpx, requests, Azure, aiohttp or gcsfs."""
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        metadata = response.get("ResponseMetadata", {})
        status, headers = metadata.get("HTTPStatusCode"), metadata.get("HTTPHeaders")
    elif response is not None and hasattr(response, "status_code"):
        status, headers = response.status_code, response.headers
    elif type(error).__name__ == "HttpError":
        status, headers = getattr(error, "code", None), None
    else:
        status, headers = getattr(error, "status", None), getattr(error, "headers", None)
    return (status, headers or {}) if isinstance(status, int) and 400 <= status < 600 else None


def _retry_after(headers: Mapping[str, str]) -> float:
    value = headers.get("retry-after", "0")
    try:
        return float(value) if value[:1].isdigit() else max(0, parsedate_to_datetime(value).timestamp() - time.time())
    except ValueError:
        return 0.0


def _rate_limit_reset(headers: Mapping[str, str]) -> float:
    """The Hub names the end of a used-up window as `RateLimit: "resolvers";r=0;t=SECONDS`."""
    return max(map(float, re.findall(r";\s*r=0\s*;\s*t=(\d+)", headers.get("ratelimit", ""))), default=0.0)
