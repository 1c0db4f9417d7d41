"""Stored specs and their results, as the store sees them. Signatures are checked elsewhere."""

import os
import shlex
from pathlib import Path

from artifactstore.store import records
from artifactstore.store.artifact import Artifact
from artifactstore.store.catalogue import digests_in, find_artifact, load_artifact
from artifactstore.store.disk import read_file
from artifactstore.store.refs import has_spec_records, is_spec, lookup
from artifactstore.store.spec_layout import SPECS, SpecPaths
from artifactstore.store.volume import Volume
from manifests.attestation import Envelope
from manifests.codec import decode
from manifests.digest import Digest, digest_of, short
from manifests.errors import BadInputError, IntegrityError
from manifests.references import references
from manifests.result import RESULT_FILE, Result
from manifests.spec import SpecDocument

LARGEST_SPEC = 64 << 20
_FILE_HINT = "Give a file that `artstore prepare` wrote, or a spec's digest."


def stored_specs(store: Volume) -> list[Digest]:
    return [digest for digest in digests_in(store, SPECS) if is_spec(store, digest)]


def load_spec(store: Volume, digest: Digest) -> SpecDocument:
    path = store.path(SpecPaths(digest).spec)
    try:
        data = read_file(path)
    except FileNotFoundError:
        if not has_spec_records(store, digest):
            raise BadInputError(f"The spec {short(digest)} is not in this store", "Run `artstore prepare`.") from None
        data = b""
    if digest_of(data) != digest:
        raise IntegrityError(
            f"The stored spec {short(digest)} is damaged: {path} is missing or does not match its digest",
            hint=f"Restore that file, or run `artstore rm {short(digest)}` and prepare it again.",
        )
    return SpecDocument.from_canonical(data, path)


def find_spec(store: Volume, ref: str) -> SpecDocument:
    """The spec in a file (stored or not), the one with a digest or prefix, or the one behind a result."""
    if os.path.isfile(ref):
        return read_spec_file(Path(ref))
    digest = _lookup(store, ref)
    if has_spec_records(store, digest):
        return load_spec(store, digest)
    for spec in stored_specs(store):
        if sealed_digest(store, spec) == digest:
            return load_spec(store, spec)
    raise BadInputError(f"{ref} is neither a spec nor the result of one", hint="`artstore status` lists the specs.")


def identify(store: Volume, ref: str) -> Digest:
    """The digest of an artifact or a spec, from a ref of the store or a spec file."""
    if not os.path.isfile(ref):
        return _lookup(store, ref)
    try:
        stored = lookup(store, ref)
    except BadInputError:
        return read_spec_file(Path(ref)).digest
    try:
        in_file = read_spec_file(Path(ref)).digest
    except BadInputError:
        return stored
    if in_file != stored:  # a name may have come from somebody else's push
        raise BadInputError(f"{ref} is both a spec file and a name in the store", f"Write ./{ref} or store:{ref}")
    return stored


def is_sealed(store: Volume, spec: Digest) -> bool:
    return records.exists(store, SpecPaths(spec).seal)


def sealed_digest(store: Volume, spec: Digest) -> Digest | None:
    envelope = records.read(store, SpecPaths(spec).seal, Envelope)
    return references(envelope)[0].digest if envelope else None


def read_result(artifact: Artifact) -> Result:
    if not any(entry.path == RESULT_FILE for entry in artifact.manifest.files):
        raise IntegrityError(f"The result {short(artifact.digest)} has no {RESULT_FILE}")
    with artifact.open(RESULT_FILE) as file:
        return decode(file.read(), Result, RESULT_FILE)


def artifact_or_result(store: Volume, ref: str) -> Artifact:
    """The artifact that `ref` means, where a spec stands for its result."""
    digest = identify(store, ref)
    if artifact := find_artifact(store, digest):
        return artifact
    if result := sealed_digest(store, digest):
        return load_artifact(store, result)
    raise no_result_yet(digest)


def no_result_yet(spec: Digest) -> BadInputError:
    return BadInputError(f"Spec {short(spec)} has no result yet", hint="`artstore status` says what it waits for.")


def _lookup(store: Volume, ref: str) -> Digest:
    try:
        return lookup(store, ref)
    except BadInputError:
        if ref.endswith(".json") and not os.path.exists(ref):
            raise BadInputError(f"{ref} does not exist", hint=_FILE_HINT) from None
        if os.path.isdir(ref):
            hint = "A spec is a file that `artstore prepare` writes; `artstore add` stores a folder."
            raise BadInputError(f"{ref} is a folder, and nothing in the store has that name", hint=hint) from None
        raise


def read_spec_file(file: Path) -> SpecDocument:
    if file.suffix == ".toml":
        hint = f"Give the spec that this writes: artstore prepare {shlex.quote(str(file))}"
        raise BadInputError(f"{file} is a recipe, not a spec", hint=hint)
    try:
        if file.stat().st_size > LARGEST_SPEC:
            raise BadInputError(f"{file} is not a spec: it is larger than 64 MiB", hint=_FILE_HINT)
        return SpecDocument.from_json(file.read_text("utf-8-sig").encode(), file)
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except RecursionError:
        cause = "it is nested too deeply"
    except IntegrityError as error:
        cause = error.message.removeprefix(f"{file} is damaged: ")
    raise BadInputError(f"{file} cannot be read as a spec: {cause}", hint=_FILE_HINT)
