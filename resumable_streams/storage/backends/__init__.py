"""One backend a kind of storage. Each lists its files, reads their ranges, and knows when one has changed."""

from .base import Backend
from .gcs import Gcs
from .http import Http
from .hub import Hub
from .local import Local
from .other import OtherFilesystem
from .s3 import S3

_BY_PROTOCOL: dict[str, type[Backend]] = {
    "file": Local,
    "http": Http,
    "https": Http,
    "hf": Hub,
    "s3": S3,
    "s3a": S3,
    "gs": Gcs,
    "gcs": Gcs,
}


def backend_for(protocol: str) -> type[Backend]:
    return _BY_PROTOCOL.get(protocol, OtherFilesystem)
