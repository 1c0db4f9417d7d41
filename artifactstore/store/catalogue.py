"""The artifacts of a store: a folder for each, so that one rename removes it.

An artifact exists from the moment that its manifest does. Blobs come before the manifest and notes after it, so notes
without a manifest are damage, never the trace of a crash.
"""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

from artifactstore.store.artifact import Artifact
from artifactstore.store.blobs import set_aside
from artifactstore.store.disk import list_folder, read_file
from artifactstore.store.volume import Volume
from manifests.artifact import Manifest, Note
from manifests.codec import decode, encode
from manifests.digest import Digest, digest_of, from_hex, short, to_hex
from manifests.errors import IntegrityError

ARTIFACTS = "artifacts"
MANIFEST = "manifest.json"
ONLY_NAMED = "only-named"
HEX = re.compile("[0-9a-f]{64}")
_NOTE = re.compile(r"note-([0-9a-f]{64})\.json")


def artifact_folder(digest: Digest) -> str:
    return f"{ARTIFACTS}/{to_hex(digest)}"


def manifest_name(digest: Digest) -> str:
    return f"{artifact_folder(digest)}/{MANIFEST}"


def note_name(digest: Digest, note: bytes) -> str:
    return f"{artifact_folder(digest)}/note-{to_hex(digest_of(note))}.json"


def digests_in(volume: Volume, folder: str) -> list[Digest]:
    return [from_hex(name) for name in sorted(list_folder(volume.path(folder))) if HEX.fullmatch(name)]


def find_artifact(volume: Volume, digest: Digest) -> Artifact | None:
    """Read an artifact's records, each checked against its digest. None if the store does not have it."""
    folder = volume.path(artifact_folder(digest))
    names = sorted(list_folder(folder))
    note_names = [found for name in names if (found := _NOTE.fullmatch(name))]
    if MANIFEST not in names and not note_names:
        return None
    try:
        data = _read_checked(f"{folder}/{MANIFEST}", digest, digest)
        notes = [_read_checked(f"{folder}/{name[0]}", from_hex(name[1]), digest) for name in note_names]
    except FileNotFoundError as error:
        if sorted(list_folder(folder)) != names:  # it was removed or repaired while it was being read
            return find_artifact(volume, digest)
        raise _damaged(digest, f"{error.filename} is missing") from None
    manifest = decode(data, Manifest, folder)
    return Artifact(digest, manifest, tuple(decode(note, Note, folder) for note in notes), volume, ONLY_NAMED in names)


def load_artifact(volume: Volume, digest: Digest) -> Artifact:
    """An artifact that some record says is here."""
    if (artifact := find_artifact(volume, digest)) is None:
        raise IntegrityError(f"The artifact {short(digest)} is missing from the store", hint="Add or pull it again.")
    return artifact


def has_artifact(volume: Volume, digest: Digest) -> bool:
    """Whether there is an artifact, sound or not, under this digest."""
    names = list_folder(volume.path(artifact_folder(digest)))
    return MANIFEST in names or any(map(_NOTE.fullmatch, names))


def all_artifacts(volume: Volume) -> list[Artifact]:
    found = (find_artifact(volume, digest) for digest in digests_in(volume, ARTIFACTS))
    return [artifact for artifact in found if artifact]


def record_artifact(volume: Volume, manifest: bytes, notes: Iterable[Note], *, only_named: bool = False) -> Artifact:
    """Publish a manifest, whose blobs are on disk unless it is `only_named`, and then its notes."""
    digest = digest_of(manifest)
    folder = artifact_folder(digest)
    encoded = {note_name(digest, data): data for data in map(encode, notes)}
    with volume.writing() as staging:
        if only_named and not has_artifact(volume, digest):
            volume.publish({f"{folder}/{ONLY_NAMED}": b""})
        _publish_or_repair(volume, staging, {manifest_name(digest): manifest})
        _publish_or_repair(volume, staging, encoded)
        if not only_named:
            with suppress(FileNotFoundError):
                os.unlink(volume.path(f"{folder}/{ONLY_NAMED}"))
        return load_artifact(volume, digest)


def _publish_or_repair(volume: Volume, staging: str, files: dict[str, bytes]) -> None:
    wanted = dict(files)
    for name, data in files.items():
        with suppress(FileNotFoundError):
            if read_file(volume.path(name)) == data:
                del wanted[name]
            else:
                set_aside(volume, staging, name)
    if wanted:
        volume.publish(wanted)
    if len(wanted) < len(files):
        volume.disk.flush_names(files)


def _read_checked(path: str, digest: Digest, artifact: Digest) -> bytes:
    if digest_of(data := read_file(path)) != digest:
        raise _damaged(artifact, f"{path} does not match its digest")
    return data


def _damaged(artifact: Digest, cause: str) -> IntegrityError:
    return IntegrityError(
        f"The artifact {short(artifact)} is damaged: {cause}",
        hint=f"Add it again, as before, to repair it, or give it up with `artstore rm {short(artifact)}`.",
    )
