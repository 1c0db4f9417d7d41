"""One damaged blob can break others that are packed against it. The fault is told once, where it lies."""

from collections.abc import Mapping
from contextlib import suppress

from artifactstore.damage.inspection import Inspection, Remedy
from artifactstore.store.artifacts import digests_in
from artifactstore.store.blobs import PACKED, blob_name, blob_size, fault_of, faults_of, packed_name, plain_file
from artifactstore.store.chains import Chains
from artifactstore.store.volume import Volume
from manifests.digest import Digest
from manifests.errors import IntegrityError


class BlobFaults:
    """Some faults, with those of their bases and of all else that is packed against the same."""

    def __init__(self, store: Volume, found: Mapping[Digest, str], sound: set[Digest]) -> None:
        self._store, self._sound, self.faults = store, sound, dict(found)
        packed = []
        with suppress(IntegrityError):  # a file in the folder's place, which is reported as such
            packed = digests_in(store, PACKED) if found else []
        self._chains = Chains(store, without={blob for blob in packed if plain_file(store, blob)}) if packed else None
        if self._chains:
            self._check(self._chains.below(self.faults))
            self._check(self._chains.above(self.faults))

    def causes(self, blob: Digest) -> list[Digest]:
        """The faulty blobs furthest below this one, which may be itself."""
        if not self._chains:
            return [blob]
        below = self._chains.below
        faulty = below([blob]) & self.faults.keys()
        return sorted(each for each in faulty if not below([each]) & faulty) or [blob]

    def path(self, blob: Digest) -> str:
        return packed_name(blob) if self._chains and not plain_file(self._store, blob) else blob_name(blob)

    def remedy(self, found: Inspection, blob: Digest) -> Remedy | None:
        """If a crash has left the blob in both forms."""
        spare = self._store.path(packed_name(blob))
        if self._chains and plain_file(self._store, blob) and not fault_of(self._store, blob, packed=spare):
            return found.dropping(blob_name(blob), "since its packed file is sound.")
        return None

    def _check(self, blobs: set[Digest]) -> None:
        unknown = blobs - self._sound - self.faults.keys()
        self.faults |= faults_of(
            self._store, "Verifying", {blob: blob_size(self._store, blob) or 0 for blob in unknown}
        )
        self._sound.update(unknown - self.faults.keys())
