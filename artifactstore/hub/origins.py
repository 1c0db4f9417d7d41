"""Whether an artifact can be fetched again. An origin is only a claim, and commits can vanish, so the Hub is asked."""

from contextlib import suppress

from artifactstore.hub.address import Address
from artifactstore.hub.fetch import matches_hub
from artifactstore.hub.listing import list_files
from artifactstore.hub.remote import Remote
from artifactstore.store.artifact import Artifact
from artifactstore.store.core import ArtifactStore
from manifests.errors import ArtstoreError


def can_be_fetched_again(store: ArtifactStore, artifact: Artifact) -> bool:
    for origin in artifact.origins:
        with suppress(ArtstoreError):  # when in doubt, it is sent
            address = Address.parse(origin)
            there = list_files(Remote(address), address) if address.pinned else {}
            if all(
                entry.path in there and matches_hub(there[entry.path], store.blob_path(entry.digest), entry.digest)
                for entry in artifact.manifest.files
            ):
                return True
    return False
