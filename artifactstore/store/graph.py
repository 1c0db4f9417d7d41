"""Who needs what, across a whole store: the one reading of it behind gc, `rm`, `verify` and `lineage`.

What was added stays until it is removed. Token tables and results stay only while something that stays needs them.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from artifactstore.store import names, records
from artifactstore.store.artifacts import ARTIFACTS, TO_CONVERT, Artifact, artifact_folder, digests_in, find_artifact
from artifactstore.store.disk import VERIFY_HINT
from artifactstore.store.pins import in_use
from artifactstore.store.specs import (
    PULLED_NAME,
    SPECS,
    SpecPaths,
    chunk_records,
    has_spec_records,
    load_spec,
    read_pulled,
    sealed_digest,
)
from artifactstore.store.volume import Volume
from manifests.digest import PREFIX, Digest, short, to_hex
from manifests.errors import UNREADABLE, ArtstoreError, IntegrityError, NewerFormatError
from manifests.references import Reference, references
from manifests.run import ChunkRecord, Draft

DERIVED_KINDS = ("tokens", "result")

Pointer = TypeVar("Pointer", ChunkRecord, Draft)


@dataclass(frozen=True)
class Holdings:
    """What one spec keeps."""

    inputs: list[Reference]
    results: list[Reference]  # sealed or drafted
    pulled: list[Digest]  # artifacts or blobs, which need not have been pulled
    cell_keys: list[Digest]

    @property
    def required(self) -> list[Reference]:
        return self.inputs + self.results


class Graph:
    def __init__(self, volume: Volume) -> None:
        """Read every record. Those that cannot be read are left out, and listed in `faults`."""
        self.volume = volume
        self.faults: dict[str, ArtstoreError] = {}  # by the digest or name that each is about
        self.artifacts: dict[Digest, Artifact] = {}
        self.specs: dict[Digest, Holdings] = {}
        self.histories: dict[str, list[names.Tag]] = {}
        # Referrers first: what they name was written before them, so a writer beside this cannot look like damage.
        for name in names.all_names(volume):
            with self.noting_faults(name):
                self.histories[name] = names.history(volume, name)
        self.labels = names.labels_of(self.histories.values())
        for digest in digests_in(volume, SPECS):
            with self.noting_faults(digest):
                if has_spec_records(volume, digest):
                    self.specs[digest] = _holdings(volume, digest)
        for digest in digests_in(volume, ARTIFACTS):
            with self.noting_faults(digest):
                if artifact := find_artifact(volume, digest):
                    self.artifacts[digest] = artifact
        self._note_missing()

    @contextmanager
    def noting_faults(self, about: str) -> Iterator[None]:
        try:
            yield
        except UNREADABLE as error:
            self.faults[about] = error

    def kept(self, without: Collection[Digest] = ()) -> set[Digest]:
        """The artifacts that stay, if those artifacts and specs `without` were removed."""
        pending = [digest for digest, artifact in self.artifacts.items() if _was_added(artifact)]
        pending += [*self.labels, *in_use(self.volume)]
        for digest, held in self.specs.items():
            if digest not in without:
                pending += [*(reference.digest for reference in held.required), *held.pulled]
        kept: set[Digest] = set()
        while pending:
            digest = pending.pop()
            if digest in self.artifacts and digest not in kept and digest not in without:
                kept.add(digest)
                pending += [parent.digest for note in self.artifacts[digest].notes for parent in references(note)]
        return kept

    def only_to_convert(self) -> set[Digest]:
        """The artifacts that came in only to be converted, and whose files nobody has asked for since."""
        asked_for = {*self.labels, *in_use(self.volume)}
        asked_for.update(reference.digest for held in self.specs.values() for reference in held.required)
        noted = {digest: artifact.notes for digest, artifact in self.artifacts.items() if digest not in asked_for}
        return {digest for digest, notes in noted.items() if notes and all(TO_CONVERT in note.facts for note in notes)}

    def newer_users(self, digest: Digest, without: Collection[Digest] = ()) -> list[Digest]:
        """The artifacts and specs from a newer artstore whose records hold this digest, for whatever reason."""
        newer = [Digest(about) for about, fault in self.faults.items() if isinstance(fault, NewerFormatError)]
        others = (each for each in newer if each.startswith(PREFIX) and each != digest and each not in without)
        return [each for each in others if mentions(self.volume, each, digest)]

    def chunk_blobs(self, cell_key: Digest) -> list[Digest]:
        files = chunk_records(self.volume, cell_key)
        return [reference.digest for reference in _pointed_to(self.volume, files, ChunkRecord)]

    def describe(self, digest: Digest) -> str:
        """A spec or an artifact in a sentence."""
        if digest in self.specs:
            return f"spec {short(digest)}"
        known_as = f" ({', '.join(self.labels[digest])})" if digest in self.labels else ""
        return f"{self.artifacts[digest].kind if digest in self.artifacts else 'artifact'} {short(digest)}{known_as}"

    def _note_missing(self) -> None:
        for spec, held in self.specs.items():
            for role, digest in held.required:
                if digest not in self.artifacts and digest not in self.faults and has_spec_records(self.volume, spec):
                    self.faults[digest] = IntegrityError(
                        f"The artifact {short(digest)} is missing, and spec {short(spec)} needs it as its {role}",
                        hint=VERIFY_HINT,
                    )


def mentions(volume: Volume, owner: Digest, digest: Digest) -> bool:
    """Whether the records of an artifact or a spec hold a digest, which can be seen without understanding them."""
    folders = (Path(volume.path(folder)) for folder in (artifact_folder(owner), SpecPaths(owner).folder))
    files = (file for folder in folders for file in folder.rglob("*.json") if file.is_file())
    return any(to_hex(digest).encode() in file.read_bytes() for file in files)


def _was_added(artifact: Artifact) -> bool:
    return not artifact.notes or any(note.kind not in DERIVED_KINDS for note in artifact.notes)


def _holdings(volume: Volume, digest: Digest) -> Holdings:
    paths, spec = SpecPaths(digest), load_spec(volume, digest).spec
    results = _pointed_to(volume, [paths.draft(approval) for approval in digests_in(volume, paths.runs)], Draft)
    if sealed := sealed_digest(volume, digest):
        results.append(Reference("result", sealed))
    files = (f"{paths.pulled}/{name}" for name in records.names(volume, paths.pulled, PULLED_NAME))
    pulled = [subject.digest for file in files for subject in references(read_pulled(volume, file))]
    return Holdings(references(spec), list(dict.fromkeys(results)), pulled, list(spec.cell_keys))


def _pointed_to(volume: Volume, files: list[str], kind: type[Pointer]) -> list[Reference]:
    found = (records.read(volume, file, kind) for file in files)
    return [reference for record in found if record for reference in references(record)]
