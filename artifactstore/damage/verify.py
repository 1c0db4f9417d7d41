"""`verify`: reads every record, follows what must exist, and hashes it in full and past any cache.

Each fault names its file and its repair. It takes no lock, so a fault counts only if a second look finds it too.
"""

import re
from collections.abc import Collection
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING, Self

import msgspec

from artifactstore.damage.inspection import Inspection, Remedy, by_giving_up, by_repair
from artifactstore.damage.packed_blobs import BlobFaults
from artifactstore.damage.store_records import check_store, files_for_folders
from artifactstore.store.artifacts import (
    ARTIFACTS,
    HEX,
    MANIFEST,
    NOTE,
    Artifact,
    artifact_folder,
    find_artifact,
    has_artifact,
)
from artifactstore.store.blobs import blob_size, faults_of
from artifactstore.store.cache import STAMPS
from artifactstore.store.disk import read_record
from artifactstore.store.graph import Graph
from artifactstore.store.hashing import hash_file, spread
from artifactstore.store.ingest import GIT, scan
from artifactstore.store.refs import identify
from artifactstore.store.specs import RETIRED, SPECS, chunk_records, has_spec_records
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.digest import Digest, digest_of, from_hex, short
from manifests.errors import UNREADABLE, ArtstoreError, IntegrityError, NewerFormatError
from manifests.run import ChunkRecord

if TYPE_CHECKING:
    from artifactstore.damage.spec_records import SpecCheck
    from artifactstore.damage.trust_records import TrustCheck

PACKED_AGAINST = ", which is packed against it"
_AGAIN = "Add a good copy, or prepare or pull it again. Failing that,"
_BUDGET_FOLDER = re.compile(rf"{SPECS}/({HEX.pattern})/runs(/{HEX.pattern}(/tickets)?)?")


class Need(msgspec.Struct, frozen=True):
    digest: Digest  # of an artifact, or of a spec for one of its chunks
    path: str
    description: str


class BadBlob(msgspec.Struct, frozen=True):
    blob: Digest
    fault: str
    needed_by: list[Need]


class Mismatch(msgspec.Struct, frozen=True):
    """How a folder differs from an artifact."""

    missing: list[str]
    changed: list[str]
    extra: list[str]

    def __bool__(self) -> bool:
        return bool(self.missing or self.changed or self.extra)


class Finding(msgspec.Struct, frozen=True):
    file: str
    problem: str
    repair: str
    needed_by: list[Need]


class Verification(msgspec.Struct, frozen=True):
    ok: bool
    artifacts: int
    blobs: int
    bytes: int
    findings: list[Finding]  # every fault, of a blob or of a record
    bad_blobs: list[BadBlob]
    bad_records: list[str]
    newer_records: list[str]  # which only a newer artstore can check
    only_named: list[Digest]  # artifacts without their files on purpose, which is no fault
    pruned: list[Digest]  # those of them whose files `prune` freed
    against: Mismatch | None

    def __bool__(self) -> bool:
        return self.ok


def verify(volume: Volume, ref: str | None = None, against: Mismatch | None = None) -> Verification:
    digest = None if ref is None else identify(volume, ref)
    return Examination.confirmed(volume, digest, sound=set()).verification(against)


def compare_folder(artifact: Artifact, folder: Path) -> Mismatch:
    has_git = any(GIT in entry.path.split("/") for entry in artifact.manifest.files)  # `add` used to take it
    listing = scan(folder, artifact.volume.root, exclude=[] if has_git else [GIT])
    expected = {entry.path: entry for entry in artifact.manifest.files}
    shared = [entry for path, entry in expected.items() if path in listing.stamps]
    equal = spread(
        "Comparing",
        shared,
        lambda entry: entry.size,
        lambda entry, advance: hash_file(listing.file(entry.path), advance) == entry.digest,
    )
    return Mismatch(
        missing=[path for path in expected if path not in listing.stamps],
        changed=[entry.path for entry, is_equal in zip(shared, equal, strict=True) if not is_equal],
        extra=[path for path in listing.stamps if path not in expected],
    )


class Examination:
    """Of a whole store, or `only` of an artifact or of all that a spec needs."""

    def __init__(self, store: Volume, only: Digest | None, sound: set[Digest]) -> None:
        """Blobs in `sound` are not hashed again, and it gains those that prove so."""
        self._store, self._only = store, only
        self.found = Inspection(store)
        self._graph = cache(partial(Graph, store))
        self._remedy_for = cache(self._find_remedy)
        self._specs: dict[Digest, SpecCheck] = {}
        self._artifacts: list[Artifact] = []
        self._chunks: dict[Digest, list[tuple[Digest, str]]] = {}  # for each blob, the specs and their records
        self._bad_blobs: dict[str, BadBlob] = {}
        if only and not has_spec_records(store, only):
            self._check_artifact(only)
        else:
            self._check_records()
        self._sizes = self._check_blobs(sound)

    @classmethod
    def confirmed(cls, store: Volume, only: Digest | None, sound: set[Digest]) -> Self:
        if not (first := cls(store, only, sound)).found.faults:
            return first
        second = cls(store, only, sound)
        second.found.faults = {path: fault for path, fault in second.found.faults.items() if path in first.found.faults}
        return second

    def verification(self, against: Mismatch | None = None) -> Verification:
        faults, blobs = self.found.faults, self._bad_blobs
        damage = {path: fault for path, fault in faults.items() if not isinstance(fault.error, NewerFormatError)}
        needs = {path: bad.needed_by for path, bad in blobs.items()}
        return Verification(
            ok=not (faults or against),
            artifacts=len(self._artifacts),
            blobs=len(self._sizes),
            bytes=sum(self._sizes.values()),
            findings=[
                Finding(self._store.path(path), fault.error.message, fault.remedy.advice, needs.get(path, []))
                for path, fault in damage.items()
            ],
            bad_blobs=[blobs[path] for path in damage if path in blobs],
            bad_records=[fault.error.message for path, fault in damage.items() if path not in blobs],
            newer_records=[fault.error.message for path, fault in faults.items() if path not in damage],
            only_named=[artifact.digest for artifact in self._artifacts if artifact.only_named],
            pruned=[artifact.digest for artifact in self._artifacts if artifact.pruned],
            against=against,
        )

    def _check_records(self) -> None:
        found, misplaced = self.found, list(files_for_folders(self._store.disk.root))
        found.blocked = tuple(f"{path}/" for path in misplaced)
        specs = [from_hex(name) for name in found.names(SPECS, HEX.pattern) if self._only in (None, from_hex(name))]
        trust = self._check_specs(specs) if specs or "trust" in misplaced or found.names("trust", ".*") else None
        for path in misplaced:
            found.faults.pop(path, None)
            found.add(path, "is a file, where the store needs a folder", self._remedy_for_folder(path, trust))
        needed = self._follow_specs()
        here = [from_hex(name) for name in found.names(ARTIFACTS, HEX.pattern)]
        for digest in needed if self._only else dict.fromkeys([*here, *needed]):
            self._check_artifact(digest, needed.get(digest, ""))
        if not self._only:
            check_store(found, set(here))

    def _check_specs(self, specs: Collection[Digest]) -> "TrustCheck":
        from artifactstore.damage.spec_records import SpecCheck
        from artifactstore.damage.trust_records import TrustCheck

        trust = TrustCheck(self.found)
        for digest in specs:
            with suppress(IntegrityError):  # a file in a folder's place, which is reported as such
                if has_spec_records(self._store, digest):
                    self._specs[digest] = SpecCheck(self.found, trust, digest)
                    self._specs[digest].run()
        return trust

    def _remedy_for_folder(self, path: str, trust: "TrustCheck | None") -> Remedy:
        """Some folders deny something, which would be allowed again if they started afresh."""
        if path == "trust" and trust:
            return trust.giving_up(path)
        if path == RETIRED:
            return by_giving_up("forgets the approvals of removed specs.", partial(self.found.move_away, path))
        if (inside := _BUDGET_FOLDER.fullmatch(path)) and (check := self._specs.get(from_hex(inside[1]))):
            return check.withdrawing(path)
        return self.found.moving_away(path)

    def _follow_specs(self) -> dict[Digest, str]:
        """The artifacts that specs need, each with a reason. Their chunks are noted on the way."""
        needed: dict[Digest, str] = {}
        for spec, check in self._specs.items():
            needed |= {digest: f"spec {short(spec)} needs it as its {role}" for role, digest in check.required()}
            for blob, path in check.pulled_chunks.items():
                self._chunks.setdefault(blob, []).append((spec, path))
            for key in dict.fromkeys(check.cell_keys):
                with suppress(IntegrityError):  # a file in a folder's place
                    for path in chunk_records(self._store, key):
                        remedy = self.found.dropping(path, "and `eval` computes the chunk again if it is needed.")
                        if chunk := self.found.read(path, ChunkRecord, remedy, required=False):
                            self._chunks.setdefault(chunk.blob, []).append((spec, path))
        return needed

    def _check_artifact(self, digest: Digest, why_needed: str = "") -> None:
        folder = artifact_folder(digest)
        if f"{folder}/".startswith(self.found.blocked):
            return
        try:
            if artifact := find_artifact(self._store, digest):
                self._artifacts.append(artifact)
            elif why_needed:
                self.found.add(f"{folder}/{MANIFEST}", f"is missing, and {why_needed}", self._remedy_for(digest))
        except UNREADABLE as error:
            self._blame_record(digest, error)

    def _blame_record(self, digest: Digest, error: ArtstoreError) -> None:
        folder, remedy = artifact_folder(digest), self._remedy_for(digest)
        expected = {MANIFEST: digest} | {name: from_hex(name[5:-5]) for name in self.found.names(folder, NOTE.pattern)}
        name = next((name for name, wanted in expected.items() if not self._holds(f"{folder}/{name}", wanted)), "")
        if name.startswith("note") and not remedy.action:
            loss = "drops this note, with the kind and the parents that it gave. The files stay."
            again = "Add, prepare or pull the artifact again, as before"
            remedy = by_giving_up(loss, partial(self.found.drop, f"{folder}/{name}"), first=again)
        self.found.add(f"{folder}/{name}", error, remedy)

    def _holds(self, path: str, digest: Digest) -> bool:
        with suppress(FileNotFoundError, IntegrityError):
            return digest_of(read_record(self._store.path(path))) == digest
        return False

    def _find_remedy(self, artifact: Digest) -> Remedy:
        if remedy := next(filter(None, (check.remedy_for(artifact) for check in self._specs.values())), None):
            return remedy
        if has_artifact(self._store, artifact):
            return Remedy(f"{_AGAIN} give it up with `artstore rm {short(artifact)}`, which says what must go too.")
        users = [spec for spec, check in self._specs.items() if artifact in (each.digest for each in check.required())]
        return Remedy(f"{_AGAIN} give up the specs that need it with `artstore rm {' '.join(map(short, users))}`.")

    def _check_blobs(self, sound: set[Digest]) -> dict[Digest, int]:
        """The sizes of those that are here."""
        whole = (artifact for artifact in self._artifacts if not artifact.pruned)
        sizes = {entry.digest: entry.size for artifact in whole for entry in artifact.manifest.files}
        sizes |= {blob: blob_size(self._store, blob) or 0 for blob in self._chunks}
        faults = faults_of(self._store, "Verifying", {blob: size for blob, size in sizes.items() if blob not in sound})
        sound.update(sizes.keys() - faults.keys())
        traced = BlobFaults(self._store, faults, sound)
        for blob, needs in self._needs(traced).items():
            path, fault = traced.path(blob), traced.faults[blob]
            self._bad_blobs[path] = BadBlob(blob, fault, needs)
            self.found.add(path, f"is {fault}", traced.remedy(self.found, blob) or self._remedy_for_blob(blob, needs))
        if self._bad_blobs:
            STAMPS.forget(self._store)
        return {blob: size for blob, size in sizes.items() if faults.get(blob) != "missing"}

    def _needs(self, traced: BlobFaults) -> dict[Digest, list[Need]]:
        """Whom each bad blob hurts in the whole store, even if only a part of that is examined."""
        faults = traced.faults
        hurt = {each.digest for each in self._artifacts for entry in each.manifest.files if _hurts(each, entry, faults)}
        if not hurt and not faults.keys() & self._chunks:
            return {}
        needs: dict[Digest, list[Need]] = {}
        with suppress(IntegrityError):  # a file in a folder's place, which must be repaired first
            graph = self._graph()
            for digest, artifact in graph.artifacts.items():
                for entry in (entry for entry in artifact.manifest.files if _hurts(artifact, entry, faults)):
                    for cause in traced.causes(entry.digest):
                        how = "" if cause == entry.digest else PACKED_AGAINST
                        needs.setdefault(cause, []).append(Need(digest, entry.path, graph.describe(digest) + how))
        for blob in faults.keys() & self._chunks:
            for spec, path in self._chunks[blob]:
                needs.setdefault(blob, []).append(Need(spec, f"the chunk in {path}", f"spec {short(spec)}"))
        return {blob: sorted(each, key=_is_indirect) for blob, each in needs.items()}

    def _remedy_for_blob(self, blob: Digest, needs: list[Need]) -> Remedy:
        if remedies := [self._remedy_for(need.digest) for need in needs if need.digest not in self._specs]:
            return next((remedy for remedy in remedies if remedy.action), remedies[0])
        own = [path for _, path in self._chunks[blob] if not path.startswith(SPECS)]
        if not own:
            spec, statement = self._chunks[blob][0]
            return self._specs[spec].losing_pulled(statement)

        def drop() -> None:
            for path in own:
                self.found.drop(path)

        return by_repair("forgets the chunk, and `eval` computes it again if it is needed.", drop)


def _is_indirect(need: Need) -> bool:
    return need.description.endswith(PACKED_AGAINST)


def _hurts(artifact: Artifact, entry: Entry, faults: dict[Digest, str]) -> bool:
    fault = faults.get(entry.digest)
    return bool(fault) and not artifact.pruned and not (artifact.only_named and fault == "missing")
