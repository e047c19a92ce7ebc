"""The Hugging Face Hub, which limits API calls and resolves but not the requests to its CDN."""

from .backend import Hub
from .paths import hub_revision

__all__ = ["Hub", "hub_revision"]
