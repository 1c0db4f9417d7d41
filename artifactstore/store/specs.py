"""Stored specs: where their records and chunks lie, and reading them. Signatures are checked elsewhere."""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

import msgspec

from artifactstore.store import records
from artifactstore.store.artifacts import digests_in, publish_or_repair
from artifactstore.store.disk import VERIFY_HINT, damaged, exists, read_record
from artifactstore.store.volume import Volume
from manifests.attestation import Envelope
from manifests.codec import fingerprint
from manifests.digest import Digest, digest_of, from_hex, short, to_hex
from manifests.errors import BadInputError, IntegrityError
from manifests.references import references
from manifests.run import GitState
from manifests.spec import SpecDocument

SPECS = "specs"
CHUNKS = "chunks"
RETIRED = "retired"

# The names of records, in the folders that hold several.
PREPARED_NAME = r"([0-9a-f]{64})\.([0-9]{1,9})"  # the recipe and the number
PULLED_NAME = r"(result|cell)-([0-9a-f]{64})-([0-9a-f]{64})\.json"  # the subject, and the envelope's own digest
REPRODUCTION_NAME = r"[0-9a-f]{64}-[0-9a-f]{64}\.json"  # the result, and the envelope's own digest
JOB_NAME = r"[0-9]+\.json"
ATTEMPT_NAME = "[0-9a-f-]+"
TASK_NAME = "summary|[0-9a-f]{64}-[0-9]+"


@dataclass(frozen=True)
class SpecPaths:
    digest: Digest

    @property
    def folder(self) -> str:
        return f"{SPECS}/{to_hex(self.digest)}"

    @property
    def spec(self) -> str:
        """The spec's canonical bytes."""
        return f"{self.folder}/spec.json"

    @property
    def prepared(self) -> str:
        """A folder of `Prepared` records, one for each time that a recipe came to give this spec."""
        return f"{self.folder}/prepared"

    @property
    def grants(self) -> str:
        """A folder of `Grant` records, numbered from 0."""
        return f"{self.folder}/grants"

    @property
    def approvals(self) -> str:
        """A folder of envelopes, live or not."""
        return f"{self.folder}/approvals"

    def approval(self, approval: Digest) -> str:
        return f"{self.approvals}/{to_hex(approval)}.json"

    @property
    def runs(self) -> str:
        """A folder for each approval, holding its tickets, claims, attempts, failures and draft."""
        return f"{self.folder}/runs"

    def run(self, approval: Digest) -> "RunPaths":
        return RunPaths(f"{self.runs}/{to_hex(approval)}")

    def draft(self, approval: Digest) -> str:
        return self.run(approval).draft

    @property
    def pulled(self) -> str:
        """A folder of pulled envelopes, over a result or over chunks, which count once their signer is trusted."""
        return f"{self.folder}/offers"

    @property
    def reproductions(self) -> str:
        """A folder of envelopes, by whoever has computed part of one of the spec's results again."""
        return f"{self.folder}/reproductions"

    @property
    def seal(self) -> str:
        """The provenance envelope whose subject is the spec's one result."""
        return f"{self.folder}/provenance.json"

    @property
    def seal_copy(self) -> str:
        """Written after the seal, so that the loss of that can be seen and made good."""
        return f"{self.folder}/signatures.json"


class RunPaths:
    """The records of the work done under one approval."""

    def __init__(self, folder: str) -> None:
        self.environment = f"{folder}/environment.json"  # written by the first attempt, so it also says "started"
        self.revoked = f"{folder}/revoked"
        self.draft = f"{folder}/draft.json"
        self.cancels = f"{folder}/cancels"
        self.tickets = f"{folder}/tickets"
        self.claims = f"{folder}/claims"
        self.failures = f"{folder}/failures"
        self.attempts = f"{folder}/attempts"  # a folder each: `started.json`, `ended.json`, `log` and `beat`
        self.jobs = f"{folder}/jobs"


def chunk_folder(cell_key: Digest, environment: Digest) -> str:
    """A folder of `ChunkRecord`s, each named by its chunk's number."""
    return f"{CHUNKS}/{to_hex(cell_key)}/{to_hex(environment)}"


def has_chunks(volume: Volume, cell_key: Digest) -> bool:
    """Whether any of a cell's chunks is finished, in any environment."""
    folder = f"{CHUNKS}/{to_hex(cell_key)}"
    return any(
        records.names(volume, f"{folder}/{name}", records.NUMBER)
        for name in records.names(volume, folder, "[0-9a-f]{64}")
    )


def pulled_for(volume: Volume, spec: Digest, kind: Literal["result", "cell"]) -> dict[str, Digest]:
    """The paths of a spec's pulled statements of one kind, each with the result's digest or the cell's key."""
    folder = SpecPaths(spec).pulled
    names = (re.fullmatch(PULLED_NAME, name) for name in sorted(records.names(volume, folder, PULLED_NAME)))
    return {f"{folder}/{name[0]}": from_hex(name[2]) for name in names if name and name[1] == kind}


def retired(approval: Digest) -> str:
    """Outlives the removal of the approval's spec, so that its budget and its revocation are not forgotten with it."""
    return f"{RETIRED}/{to_hex(approval)}"


def is_spec(volume: Volume, digest: Digest) -> bool:
    with suppress(IntegrityError):  # a file in the place of `specs` must not hide the artifacts
        return exists(volume.path(SpecPaths(digest).spec))
    return False


def has_spec_records(volume: Volume, digest: Digest) -> bool:
    """Whether a spec is here, or was here and has lost its file."""
    paths = SpecPaths(digest)
    signs = (paths.spec, paths.prepared, paths.grants, paths.pulled, paths.seal)
    return any(exists(volume.path(path)) for path in signs)


def stored_specs(volume: Volume) -> list[Digest]:
    with records.passing_over():
        listed = digests_in(volume, SPECS)
        return records.read_each(listed, lambda spec: spec if has_spec_records(volume, spec) else None)
    return []


def put_spec(volume: Volume, document: SpecDocument) -> None:
    if document.spec.format > 1:
        volume.raise_format(2)
    publish_or_repair(volume, {SpecPaths(document.digest).spec: document.data})


def load_spec(volume: Volume, digest: Digest) -> SpecDocument:
    path = volume.path(SpecPaths(digest).spec)
    try:
        data = read_record(path)
    except FileNotFoundError:
        if not has_spec_records(volume, digest):
            raise BadInputError(f"The spec {short(digest)} is not in this store", "Run `artstore prepare`.") from None
        data = b""
    if digest_of(data) != digest:
        raise IntegrityError(
            f"The stored spec {short(digest)} is damaged: {path} is missing or does not match its digest",
            hint=VERIFY_HINT,
        )
    return SpecDocument.from_canonical(data, path)


def is_sealed(volume: Volume, spec: Digest) -> bool:
    paths = SpecPaths(spec)
    return records.exists(volume, paths.seal) or records.exists(volume, paths.seal_copy)


def sealed_digest(volume: Volume, spec: Digest) -> Digest | None:
    if not is_sealed(volume, spec):
        return None
    return references(records.require(volume, SpecPaths(spec).seal, Envelope))[0].digest


def read_pulled(volume: Volume, path: str) -> Envelope:
    envelope = records.require(volume, path, Envelope)
    if not path.endswith(f"-{to_hex(fingerprint(envelope))}.json"):
        raise damaged(volume.path(path), "does not match the digest in its name")
    return envelope


def chunk_records(volume: Volume, cell_key: Digest) -> list[str]:
    """The paths of a cell's chunk records, in every environment."""
    folders = (chunk_folder(cell_key, each) for each in digests_in(volume, f"{CHUNKS}/{to_hex(cell_key)}"))
    return [f"{folder}/{number}" for folder in folders for number in sorted(records.numbers(volume, folder))]


class SpecSummary(msgspec.Struct, frozen=True, kw_only=True):
    digest: Digest
    kind: Literal["spec"] = "spec"
    evaluator: str
    models: list[str]
    slices: list[str]
    cells: int
    result: Digest | None
    title: str
    date: str | None = None
    gate: str | None = None  # "met", "met, with caveats", "not met" or "unchecked"; None without a gate or a result
    git: GitState | None = None


def summary_of(volume: Volume, document: SpecDocument) -> SpecSummary:
    spec = document.spec
    return SpecSummary(
        digest=document.digest,
        evaluator=spec.evaluator.name,
        models=[model.name for model in spec.models],
        slices=[data_slice.name for data_slice in spec.slices],
        cells=len(spec.cells),
        result=sealed_digest(volume, document.digest),
        title=spec.title,
    )


def all_specs(volume: Volume) -> list[SpecSummary]:
    """Those that can be read. The others are named in a warning."""
    return records.read_each(stored_specs(volume), lambda digest: summary_of(volume, load_spec(volume, digest)))
