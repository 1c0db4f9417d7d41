"""Where things live and who may run them. `Store` is the Python API."""

from artifactstore.siblings import import_sibling

import_sibling("manifests")

from artifactstore.api import Store  # noqa: E402

__all__ = ["Store"]
