"""Graft's Python client. It keeps the import name and the interface of lorax-client."""

from lorax.client import AsyncClient, Client
from lorax.types import MergedAdapters

__version__ = "0.1.0"
__all__ = ["AsyncClient", "Client", "MergedAdapters"]
