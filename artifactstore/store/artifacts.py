"""Artifacts: a manifest that has been checked against its digest, with the notes that lie beside it.

Each has a folder, so that one rename removes it, and exists from the moment that its manifest does. Blobs come before
the manifest and notes after it, so notes without a manifest are damage, never the trace of a crash.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, get_args

from artifactstore.store.blobs import (
    blob_size,
    flush_blobs,
    open_checked,
    require_sound_cached,
    set_aside,
)
from artifactstore.store.checkout import check_out
from artifactstore.store.disk import list_folder, read_record
from artifactstore.store.pins import keeping
from artifactstore.store.records import read_each
from artifactstore.store.volume import Volume
from artifactstore.text import timestamp
from manifests.artifact import Entry, Kind, Manifest, Note, require_safe_paths
from manifests.codec import decode, encode
from manifests.digest import Digest, digest_of, from_hex, short, to_hex
from manifests.errors import BadInputError, IntegrityError
from manifests.slice_source import SliceSource, sources_in

_KINDS: tuple[Kind, ...] = get_args(Kind)  # the most telling first

ARTIFACTS = "artifacts"
MANIFEST = "manifest.json"
ONLY_NAMED = "only-named"
TO_CONVERT = "only_to_convert"  # a fact of a note: nobody asked to keep these files, only what they convert to
HEX = re.compile("[0-9a-f]{64}")
ADDED = re.compile(r"added-(\d{4}-\d\d-\d\dT\d\d)(\d\d)(\d\dZ)")  # an empty file, so that listing it is reading it
NOTE = re.compile(r"note-([0-9a-f]{64})\.json")


@dataclass(frozen=True)
class Artifact:
    digest: Digest
    manifest: Manifest = field(repr=False, compare=False)
    notes: tuple[Note, ...] = field(repr=False, compare=False)
    stored_notes: tuple[bytes, ...] = field(repr=False, compare=False)  # as they are hashed, and so as they travel
    volume: Volume = field(repr=False, compare=False)
    only_named: bool = field(default=False, repr=False, compare=False)  # without its bytes, on purpose
    added: str | None = field(default=None, repr=False, compare=False)  # to this store; 0.1.0 recorded no date
    # From the call that stored it: how much of its source is not in it, by reason.
    left_out: Mapping[str, int] = field(default_factory=dict, repr=False, compare=False)

    @property
    def kind(self) -> Kind:
        return min((note.kind for note in self.notes), key=_KINDS.index, default="files")

    @property
    def facts(self) -> dict[str, Any]:
        """What is known without loading anything, such as a checkpoint's architecture or a slice's rows."""
        kind = self.kind
        return {name: value for note in self.notes if note.kind == kind for name, value in note.facts.items()}

    @property
    def parents(self) -> tuple[Digest, ...]:
        recorded = dict.fromkeys(parent for note in self.notes for parent in note.parents)
        return tuple(parent for parent in recorded if parent not in self.withdrawn_parents)

    @cached_property
    def withdrawn_parents(self) -> tuple[Digest, ...]:
        return tuple(sorted(parent for parent, times in _withdrawals(self).items() if times % 2))

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(sorted({note.origin for note in self.notes if note.origin}))

    @property
    def step(self) -> int | None:
        """Of training. If it was saved again unchanged, the first."""
        return min((step for note in self.notes if type(step := note.facts.get("step")) is int), default=None)

    @property
    def sources(self) -> list[SliceSource]:
        """What a slice was cut from, and how."""
        return sources_in(self.notes)

    def entry(self, path: str) -> Entry:
        if path not in self._entries:
            raise BadInputError(
                f'{short(self.digest)} has no file "{path}"', hint=f"`artstore show {short(self.digest)}` lists them."
            )
        return self._entries[path]

    def open(self, path: str) -> BinaryIO:
        """Open one file for reading, after hashing it in full."""
        entry = self.entry(path)
        self.require_bytes([entry])
        return open_checked(self.volume, entry)

    def get(self, dest: Path | str) -> Path:
        """Copy the files into the new or empty folder `dest`, checking each."""
        self.require_bytes(self.manifest.files)
        with keeping(self.volume, self.digest):
            if not has_artifact(self.volume, self.digest):
                raise BadInputError(f"{short(self.digest)} has been removed from the store", "Add or pull it again.")
            check_out(self.volume, self.manifest, Path(dest))
        return Path(dest)

    def require_bytes(self, entries: Iterable[Entry]) -> None:
        """Refuse files that were never meant to be here, in other words than those for damage."""
        if self.only_named and any(blob_size(self.volume, entry.digest) is None for entry in entries):
            source = self.origins[0] if self.origins else "SOURCE"
            raise BadInputError(
                f"{short(self.digest)} is only named in this store: it was pulled without its files, or converted",
                hint=f"Bring them in with `artstore add {shlex.quote(source)}`.",
            )

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return {entry.path: entry for entry in self.manifest.files}


class Files(NamedTuple):
    """What `get` copies."""

    artifact: Artifact
    pulled: bool  # a result that this store has not adopted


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
    note_names = [found for name in names if (found := NOTE.fullmatch(name))]
    if MANIFEST not in names and not note_names:
        return None
    try:
        data = _read_checked(f"{folder}/{MANIFEST}", digest, digest)
        notes = [_read_checked(f"{folder}/{name[0]}", from_hex(name[1]), digest) for name in note_names]
    except FileNotFoundError as error:
        if sorted(list_folder(folder)) != names:  # it was removed or repaired while it was being read
            return find_artifact(volume, digest)
        raise _damaged(digest, f"{error.filename} is missing") from None
    manifest = decode(data, Manifest, f"The manifest in {folder}")
    parsed = tuple(decode(note, Note, f"A note in {folder}") for note in notes)
    added = next((":".join(found.groups()) for name in names if (found := ADDED.fullmatch(name))), None)
    return Artifact(digest, manifest, parsed, tuple(notes), volume, ONLY_NAMED in names, added)


def load_artifact(volume: Volume, digest: Digest) -> Artifact:
    """An artifact that some record says is here."""
    if (artifact := find_artifact(volume, digest)) is None:
        raise IntegrityError(f"The artifact {short(digest)} is missing from the store", hint="Add or pull it again.")
    return artifact


def has_artifact(volume: Volume, digest: Digest) -> bool:
    """Whether there is an artifact, sound or not, under this digest."""
    names = list_folder(volume.path(artifact_folder(digest)))
    return MANIFEST in names or any(map(NOTE.fullmatch, names))


def all_artifacts(volume: Volume) -> list[Artifact]:
    """Those that can be read. The others are named in a warning."""
    return read_each(digests_in(volume, ARTIFACTS), partial(find_artifact, volume))


def record_artifact(
    volume: Volume,
    manifest: Manifest,
    kind: Kind,
    facts: Mapping[str, Any],
    parents: Iterable[Digest] = (),
    origin: str | None = None,
) -> Artifact:
    """Publish a manifest whose blobs this `writing` has stored or checked, with a note of how they arrived."""
    data = manifest.to_bytes()
    digest = digest_of(data)
    made_from = tuple(parent for parent in dict.fromkeys(parents) if parent != digest)
    return _publish(volume, data, [encode(Note(digest, kind, made_from, origin, dict(facts), format=1))])


def set_withdrawn(artifact: Artifact, parents: Iterable[Digest], *, withdrawn: bool) -> Artifact:
    """Withdraw or restore parents by a further note, which travels like any other and outranks the earlier ones."""
    times = _withdrawals(artifact)
    changes = {parent: times[parent] + 1 for parent in parents if times[parent] % 2 != withdrawn}
    if not changes:
        return artifact
    note = encode(Note(artifact.digest, artifact.kind, withdrawals=changes))
    with artifact.volume.writing():
        current = load_artifact(artifact.volume, artifact.digest)
        return _publish(artifact.volume, current.manifest.to_bytes(), [note], only_named=current.only_named)


def _withdrawals(artifact: Artifact) -> Counter[Digest]:
    times: Counter[Digest] = Counter()
    for note in artifact.notes:
        if note.withdrawals:
            times |= Counter(note.withdrawals)
    return times


def checked_manifest(volume: Volume, entries: Iterable[Entry]) -> Manifest:
    """A manifest of blobs that are already stored, once they are known to be sound and on disk. It needs `writing`."""
    manifest = Manifest(tuple(sorted(entries, key=lambda entry: entry.path)))
    require_safe_paths(manifest)
    require_sound_cached(volume, digest_of(manifest.to_bytes()), manifest.files)
    flush_blobs(volume, (entry.digest for entry in manifest.files))
    return manifest


def admit(volume: Volume, manifest: Manifest, notes: Sequence[bytes], *, only_named: bool = False) -> Artifact:
    """Take in an artifact's records from another store. Its blobs come first, unless it is to be `only_named`."""
    data = manifest.to_bytes()
    if any(decode(note, Note, "A note").artifact != digest_of(data) for note in notes):
        raise IntegrityError("A note is about another artifact than its own", hint="Do not trust its source.")
    require_safe_paths(manifest)
    with volume.writing():
        if not only_named:
            checked_manifest(volume, manifest.files)
        return _publish(volume, data, notes, only_named=only_named)


def _publish(volume: Volume, manifest: bytes, notes: Iterable[bytes], *, only_named: bool = False) -> Artifact:
    digest = digest_of(manifest)
    folder = artifact_folder(digest)
    encoded = {note_name(digest, data): data for data in notes}
    with volume.writing():
        if any(decode(data, Note, "A note").withdrawals for data in encoded.values()):
            volume.raise_format(2)
        if not has_artifact(volume, digest):
            encoded[f"{folder}/added-{timestamp().replace(':', '')}"] = b""
            if only_named:
                volume.publish({f"{folder}/{ONLY_NAMED}": b""})
        publish_or_repair(volume, {manifest_name(digest): manifest})
        publish_or_repair(volume, encoded)
        if not only_named:
            with suppress(FileNotFoundError):
                os.unlink(volume.path(f"{folder}/{ONLY_NAMED}"))
        return load_artifact(volume, digest)


def publish_or_repair(volume: Volume, files: dict[str, bytes]) -> None:
    """For records whose names say what they hold, so that anything else under such a name is damage."""
    wanted = dict(files)
    for name, data in files.items():
        with suppress(FileNotFoundError):
            with suppress(IntegrityError):
                if read_record(volume.path(name)) == data:
                    del wanted[name]
                    continue
            with volume.writing() as staging:
                set_aside(volume, staging, name)
    if wanted:
        volume.publish(wanted)
    if len(wanted) < len(files):
        volume.disk.flush_names(files)


def _read_checked(path: str, digest: Digest, artifact: Digest) -> bytes:
    if digest_of(data := read_record(path)) != digest:
        raise _damaged(artifact, f"{path} does not match its digest")
    return data


def _damaged(artifact: Digest, cause: str) -> IntegrityError:
    return IntegrityError(
        f"The artifact {short(artifact)} is damaged: {cause}",
        hint="Add it again, as before, or see `artstore verify` for other repairs.",
    )
