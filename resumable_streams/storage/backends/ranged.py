"""The headers of a range request and of its response, for the backends that speak HTTP."""

from collections.abc import Mapping


def range_headers(start: int, stop: int) -> dict[str, str]:
    return {"Range": f"bytes={start}-{stop - 1}", "Accept-Encoding": "identity"}


def size_in(status: int, headers: Mapping[str, str]) -> int | None:
    """The size of the whole file, if the response tells it."""
    size = headers.get("Content-Length", "") if status == 200 else headers.get("Content-Range", "").rpartition("/")[2]
    return int(size) if size.isdigit() else None


def start_in(status: int, headers: Mapping[str, str]) -> int:
    """The offset in the file at which the response's body begins."""
    return int(headers["Content-Range"].split()[1].partition("-")[0]) if status == 206 else 0
