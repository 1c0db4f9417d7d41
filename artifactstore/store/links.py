"""An artifact as a private folder of links, for libraries that want a path. While it lasts, the artifact is in use."""

import atexit
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from artifactstore.store.artifacts import Artifact, load_artifact
from artifactstore.store.blobs import materialise, require_sound, require_sound_cached
from artifactstore.store.cache import Stamp
from artifactstore.store.checkout import laid_out
from artifactstore.store.pins import pin
from artifactstore.store.volume import Volume
from manifests.digest import Digest


class LinkedArtifact:
    def __init__(self, artifact: Artifact, folder: Path) -> None:
        self.artifact = artifact
        self.folder = folder
        self._checked: dict[Stamp, Digest] = {}

    def verify(self, quick: bool = False) -> None:
        """Hash every file in full. `quick` passes over those that the hash cache knows to be unchanged."""
        volume, files = self.artifact.volume, self.artifact.manifest.files
        if quick:
            self._checked = require_sound_cached(volume, self.artifact.digest, files)
        else:
            self._checked = require_sound(volume, files, known={})

    def require_unchanged(self) -> None:
        """Hash again whatever has been touched since it was last checked."""
        self._checked = require_sound(self.artifact.volume, self.artifact.manifest.files, self._checked)


@contextmanager
def link_artifact(volume: Volume, digest: Digest) -> Iterator[LinkedArtifact]:
    with volume.scratch() as folder:
        with volume.writing():
            artifact = load_artifact(volume, digest)
            pin(folder, [digest])
        artifact.require_bytes(artifact.manifest.files)
        # Symbolic links, because a hard link changes the blob's stamp and is refused on another user's file.
        with laid_out(artifact.manifest, str(folder)):
            for entry in artifact.manifest.files:
                os.symlink(materialise(volume, entry.digest), folder / entry.path)
        yield LinkedArtifact(artifact, folder)


def linked_until_exit(volume: Volume, digest: Digest) -> Path:
    """For a library that keeps a model's files open or mapped, for as long as its caller likes."""
    with ExitStack() as stack:
        linked = stack.enter_context(link_artifact(volume, digest))
        folder = linked.folder
        linked.verify(quick=True)
        atexit.register(stack.pop_all().close)
    return folder
