"""The Python API. Each method imports its own machinery, so that opening a store stays quick."""

from artifactstore.store.core import ArtifactStore


class Store(ArtifactStore):
    """A store of artifacts, with the specs that evaluate them."""
