"""Where things live and who may run them. `Store` is the Python API."""

from artifactstore.api import Store

__all__ = ["Store"]
