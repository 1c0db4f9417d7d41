"""An artifact as a private folder of links, for libraries that want a path. While it lasts, the artifact is in use.

A packed file is decoded into that folder, when the folder is first asked for, and goes with it.
"""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

from artifactstore.store.artifacts import Artifact, load_artifact
from artifactstore.store.blobs import decode_blob, decode_headers, plain_file, require_sound, require_sound_cached
from artifactstore.store.cache import Stamp, stamp_at
from artifactstore.store.checkout import laid_out
from artifactstore.store.disk import write_all
from artifactstore.store.hashing import hash_file
from artifactstore.store.pins import pin
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest, short
from manifests.errors import IntegrityError


class LinkedArtifact:
    def __init__(self, artifact: Artifact, folder: Path, packed: list[Entry]) -> None:
        self.artifact, self.has_copies = artifact, bool(packed)
        self._folder, self._undecoded = folder, packed
        self._copies: dict[Entry, Stamp | None] = {}  # hashed as they were decoded
        self._checked: dict[Stamp, Digest] = {}

    @property
    def folder(self) -> Path:
        self.lay_out()
        return self._folder

    def lay_out(self, *, headers_only: bool = False) -> None:
        """Decode what is packed. With `headers_only`, a safetensors file has holes in place of its weights."""
        volume = self.artifact.volume
        for entry in self._undecoded:
            with volume.disk.new_file(file := f"{self._folder}/{entry.path}") as target:
                if headers_only and entry.path.endswith(".safetensors"):
                    decode_headers(volume, entry, target)
                    continue
                decode_blob(volume, entry, partial(write_all, target))
            self._copies[entry] = stamp_at(file)
        self._undecoded = []

    def free_copies(self) -> None:
        """The folder is of no use afterwards."""
        while self._copies:
            os.unlink(self._folder / self._copies.popitem()[0].path)

    def verify(self, quick: bool = False) -> None:
        """Hash every file in full. `quick` passes over those that the hash cache knows to be unchanged."""
        if quick:
            self._checked = require_sound_cached(self.artifact.volume, self.artifact.digest, self._read_from_blobs())
        else:
            self._checked = require_sound(self.artifact.volume, self._read_from_blobs(), known={})

    def require_unchanged(self) -> None:
        """Hash again whatever has been touched since it was last checked."""
        self._checked = require_sound(self.artifact.volume, self._read_from_blobs(), self._checked)
        for entry, checked in self._copies.items():
            if (stamp := stamp_at(file := f"{self._folder}/{entry.path}")) != checked:
                if stamp is None or hash_file(file) != entry.digest:
                    raise IntegrityError(
                        f"The decoded copy of {entry.path} in {short(self.artifact.digest)} changed while in use",
                        hint="The store's own is unharmed. Run the command again.",
                    )
                self._copies[entry] = stamp

    def _read_from_blobs(self) -> tuple[Entry, ...]:
        return tuple(entry for entry in self.artifact.manifest.files if entry not in self._copies)


@contextmanager
def link_artifact(volume: Volume, digest: Digest) -> Iterator[LinkedArtifact]:
    with volume.scratch() as folder:
        with volume.writing():
            artifact = load_artifact(volume, digest)
            pin(folder, [digest])
        artifact.require_bytes(artifact.manifest.files)
        packed = []
        # Symbolic links, because a hard link changes the blob's stamp and is refused on another user's file.
        with laid_out(artifact.manifest, str(folder)):
            for entry in artifact.manifest.files:
                if file := plain_file(volume, entry.digest):
                    os.symlink(file, folder / entry.path)
                else:
                    packed.append(entry)
        yield LinkedArtifact(artifact, folder, packed)


def linked_until_exit(volume: Volume, digest: Digest) -> Path:
    """For a library that keeps a model's files open or mapped, for as long as its caller likes."""
    with ExitStack() as stack:
        linked = stack.enter_context(link_artifact(volume, digest))
        folder = linked.folder
        linked.verify(quick=True)
        atexit.register(stack.pop_all().close)
    return folder
