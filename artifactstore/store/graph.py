"""Who needs what, across a whole store: the one reading of it behind gc, `rm`, `verify` and `lineage`.

What was added stays until it is removed. Token tables and results stay only while something that stays needs them.
"""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TypeVar

from artifactstore.store import names, records
from artifactstore.store.artifact import Artifact
from artifactstore.store.catalogue import ARTIFACTS, digests_in, find_artifact
from artifactstore.store.refs import has_spec_records
from artifactstore.store.spec_layout import CHUNKS, SPECS, SpecPaths, chunk_folder
from artifactstore.store.specs import load_spec, sealed_digest
from artifactstore.store.view import viewed
from artifactstore.store.volume import Volume
from manifests.attestation import Envelope
from manifests.digest import Digest, short, to_hex
from manifests.errors import IntegrityError
from manifests.references import Reference, references
from manifests.run import ChunkRecord, Draft

DERIVED_KINDS = ("tokens", "result")

Pointer = TypeVar("Pointer", ChunkRecord, Draft, Envelope)


@dataclass(frozen=True)
class Holdings:
    """What one spec keeps."""

    inputs: list[Reference]
    results: list[Reference]  # sealed or drafted
    offered: list[Digest]  # artifacts or blobs, which need not have been pulled
    cell_keys: list[Digest]

    @property
    def required(self) -> list[Reference]:
        return self.inputs + self.results


class Graph:
    def __init__(self, volume: Volume) -> None:
        """Read every record. Those that cannot be read are left out, and listed in `faults`."""
        self.volume = volume
        self.faults: dict[str, IntegrityError] = {}  # by the digest or name that each is about
        self.artifacts: dict[Digest, Artifact] = {}
        self.specs: dict[Digest, Holdings] = {}
        self.labels: dict[Digest, list[str]] = {}
        # Referrers first: what they name was written before them, so a writer beside this cannot look like damage.
        for name in names.all_names(volume):
            with self.noting_faults(name):
                names.add_labels(self.labels, name, names.history(volume, name))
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
        except IntegrityError as error:
            self.faults[about] = error

    def kept(self, without: Collection[Digest] = ()) -> set[Digest]:
        """The artifacts that stay, if those artifacts and specs `without` were removed."""
        pending = [digest for digest, artifact in self.artifacts.items() if _was_added(artifact)]
        pending += [*self.labels, *viewed(self.volume)]
        for digest, held in self.specs.items():
            if digest not in without:
                pending += [*(reference.digest for reference in held.required), *held.offered]
        kept: set[Digest] = set()
        while pending:
            digest = pending.pop()
            if digest in self.artifacts and digest not in kept and digest not in without:
                kept.add(digest)
                pending += [parent.digest for note in self.artifacts[digest].notes for parent in references(note)]
        return kept

    def chunk_blobs(self, cell_key: Digest) -> list[Digest]:
        environments = digests_in(self.volume, f"{CHUNKS}/{to_hex(cell_key)}")
        files = [file for each in environments for file in _files(self.volume, chunk_folder(cell_key, each))]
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
                        hint=f"Add or pull it again, or give up the spec with `artstore rm {short(spec)}`.",
                    )


def _was_added(artifact: Artifact) -> bool:
    return not artifact.notes or any(note.kind not in DERIVED_KINDS for note in artifact.notes)


def _holdings(volume: Volume, digest: Digest) -> Holdings:
    paths, spec = SpecPaths(digest), load_spec(volume, digest).spec
    results = _pointed_to(volume, [paths.draft(approval) for approval in digests_in(volume, paths.runs)], Draft)
    if sealed := sealed_digest(volume, digest):
        results.append(Reference("result", sealed))
    offered = [subject.digest for subject in _pointed_to(volume, _files(volume, paths.offers), Envelope)]
    return Holdings(references(spec), list(dict.fromkeys(results)), offered, spec.cell_keys())


def _files(volume: Volume, folder: str) -> list[str]:
    return [f"{folder}/{name}" for name in records.names(volume, folder)]


def _pointed_to(volume: Volume, files: list[str], kind: type[Pointer]) -> list[Reference]:
    found = (records.read(volume, file, kind) for file in files)
    return [reference for record in found if record for reference in references(record)]
