"""Which digest a hash of the Hub's stands for, noted once both were taken from the same bytes.

This is a cache: without it, files are only downloaded or hashed again.
"""

from collections.abc import Mapping
from contextlib import suppress

from artifactstore import records
from artifactstore.store.core import ArtifactStore
from manifests.codec import encode
from manifests.digest import Digest
from manifests.errors import IntegrityError

CACHE = "cache/hub"


def recall(store: ArtifactStore, hub_hash: str) -> Digest | None:
    with suppress(IntegrityError):
        return records.read(store, _path(hub_hash), Digest)
    return None


def remember(store: ArtifactStore, digests: Mapping[str, Digest]) -> None:
    if not digests:
        return
    with suppress(PermissionError):  # a store that is read-only to this user can still be checked
        store.publish({_path(hub_hash): encode(digest) for hub_hash, digest in digests.items()}, flush=False)


def _path(hub_hash: str) -> str:
    return f"{CACHE}/hashes/{hub_hash[:2]}/{hub_hash}"
