"""From a ref to a result. Every command looks a result up here, so all make the same checks.

A spec stands for its sealed result, whose signature and signer are checked each time. A pulled result counts as this
store's own only once it is adopted. Naming a result's own digest gives its files, since the digest vouches for them.
"""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from artifactstore.approval.trust import Trust
from artifactstore.results.pulled import adopt_pulled, read_provenance
from artifactstore.specs.history import preparations
from artifactstore.store.artifacts import Artifact, Files, find_artifact, has_artifact, load_artifact
from artifactstore.store.refs import identify
from artifactstore.store.specs import (
    SpecPaths,
    is_sealed,
    is_spec,
    load_spec,
    pulled_for,
    sealed_digest,
    stored_specs,
)
from artifactstore.store.volume import Volume
from manifests.codec import decode
from manifests.digest import Digest, short
from manifests.errors import UNREADABLE, ArtstoreError, BadInputError, GateError, IntegrityError, NotApprovedError
from manifests.result import RESULT_FILE, ROWS_PARQUET, Caveat, Result
from manifests.spec import Spec

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True)
class SealedResult:
    artifact: Artifact
    result: Result
    caveats: tuple[Caveat, ...] = ()  # the API fills these in
    sources: Mapping[str, str] = field(default_factory=dict, compare=False)  # of the models, if known here
    stale: str | None = None  # says that the recipe has changed since, where that was looked at
    _repr_html_: Callable[[], str | None] = field(default=lambda: None, compare=False)  # for a notebook

    def __repr__(self) -> str:
        return f"<Result {short(self.artifact.digest)} of spec {short(self.result.spec)}>"

    @property
    def rows(self) -> "pa.Table":
        return rows_of(self.artifact)

    def to_json(self) -> dict[str, Any]:
        return {"spec": self.result.spec, "result": self.artifact.digest} | self.result.to_json()

    def require_gate_met(self) -> None:
        if unmet := [check for check in self.result.gate if not check.met]:
            raise GateError(
                f"The gate {unmet[0].label} is not met: {unmet[0].reason}",
                hint=f"The result stands. For the details: artstore report {short(self.result.spec)} -o report.html",
            )


@dataclass(frozen=True)
class Located:
    """Where a result's provenance lies. Nothing about it has been checked."""

    spec: Digest
    path: str
    result: Digest | None = None  # when the ref named the result itself

    @property
    def pulled(self) -> bool:
        """Whether it came from another store, and this one has not adopted it."""
        return self.path != SpecPaths(self.spec).seal


def locate_result(store: Volume, ref: str) -> Located:
    """A spec stands for its sealed result, and without one for the one result that was pulled for it."""
    digest = identify(store, ref)
    if has_artifact(store, digest) and not is_spec(store, digest):
        return _by_result(store, digest, ref)
    if is_sealed(store, digest):
        return Located(digest, SpecPaths(digest).seal)
    pulled = pulled_for(store, digest, "result")
    if not pulled:
        if is_spec(store, digest) or not os.path.isfile(ref):
            raise BadInputError(f"Spec {short(digest)} has no result yet", "`artstore status` says what it waits for.")
        raise BadInputError(f"This store does not hold the spec in {ref}", hint="Name its store with --store.")
    if len(results := sorted(set(pulled.values()))) > 1:
        raise BadInputError(
            f"Several results were pulled for spec {short(digest)}: {', '.join(map(short, results))}",
            hint="Name one of them.",
        )
    return Located(digest, min(pulled))


def find_result(store: Volume, ref: str) -> SealedResult:
    artifact = _sealed(store, located := locate_result(store, ref))
    return SealedResult(artifact, read_result_of(located.spec, artifact))


def artifact_or_result(store: Volume, ref: str) -> Artifact:
    return find_artifact(store, identify(store, ref)) or _sealed(store, locate_result(store, ref))


def files_to_get(store: Volume, ref: str) -> Files:
    """A spec also stands for a pulled result, but only in a reader's store, which did not prepare it."""
    artifact = find_artifact(store, identify(store, ref))
    if artifact:
        with suppress(BadInputError):
            return Files(artifact, artifact.kind == "result" and locate_result(store, ref).pulled)
        return Files(artifact, pulled=False)
    located = locate_result(store, ref)
    if located.pulled and not preparations(store, located.spec):
        return Files(load_artifact(store, _pulled_digest(store, located)), pulled=True)
    return Files(_sealed(store, located), pulled=False)


def read_result(artifact: Artifact) -> Result:
    if not any(entry.path == RESULT_FILE for entry in artifact.manifest.files):
        raise IntegrityError(f"The result {short(artifact.digest)} has no {RESULT_FILE}")
    with artifact.open(RESULT_FILE) as file:
        return decode(file.read(), Result, f"The {RESULT_FILE} of {short(artifact.digest)}")


def read_result_of(spec: Digest, artifact: Artifact) -> Result:
    if (result := read_result(artifact)).spec != spec:
        raise IntegrityError(
            f"The result {short(artifact.digest)} is that of spec {short(result.spec)}, not of {short(spec)}",
            hint=f"See `artstore audit {short(spec)}`.",
        )
    return result


def rows_of(result: Artifact) -> "pa.Table":
    """The figures of each model on each row."""
    import pyarrow.parquet as pq

    with result.open(ROWS_PARQUET) as file:
        return pq.read_table(file)


def specs_behind(store: Volume, digest: Digest) -> list[Spec]:
    """Of the results that a slice was made from, directly or through other slices."""
    specs, seen, pending = [], {digest}, [digest]
    while pending:
        artifact = find_artifact(store, pending.pop())
        if artifact and artifact.kind == "slice":
            pending += set(artifact.parents) - seen
            seen.update(artifact.parents)
        elif artifact and artifact.kind == "result":
            with suppress(ArtstoreError):
                specs.append(load_spec(store, read_result(artifact).spec).spec)
    return specs


def _sealed(store: Volume, located: Located) -> Artifact:
    """This store's own result. A pulled one is adopted if its signers are trusted, and refused otherwise."""
    if located.pulled:
        _adopt_or_refuse(store, located)
    signed = read_provenance(store, located.spec, SpecPaths(located.spec).seal)
    if located.result not in (None, signed.result) or not Trust(store).ever_trusted(signed.runner, "runner"):
        raise untrusted_seal(located.spec)
    return load_artifact(store, signed.result)


def untrusted_seal(spec: Digest) -> IntegrityError:
    return IntegrityError(
        f"The result on record for spec {short(spec)} was not sealed for it by a trusted runner",
        hint=f"See `artstore audit {short(spec)}`.",
    )


def _adopt_or_refuse(store: Volume, located: Located) -> None:
    adopt_pulled(store, load_spec(store, located.spec))
    if sealed_digest(store, located.spec) != (pulled := _pulled_digest(store, located)):
        name = short(pulled)
        raise NotApprovedError(
            f"The result {name} was pulled, and this store has not adopted it",
            hint=f"Check it with `artstore audit {name} --trust KEY.pub`, and copy it with `artstore get {name} DEST`. "
            "It is adopted once its signers are trusted: `artstore keys add KEY.pub --approver --runner`.",
        )


def _pulled_digest(store: Volume, located: Located) -> Digest:
    return pulled_for(store, located.spec, "result")[located.path]


def _by_result(store: Volume, result: Digest, ref: str) -> Located:
    specs = stored_specs(store)
    for spec in specs:
        with suppress(*UNREADABLE):
            if sealed_digest(store, spec) == result:
                return Located(spec, SpecPaths(spec).seal, result)
    for spec in specs:
        with suppress(*UNREADABLE):
            for path, pulled in pulled_for(store, spec, "result").items():
                if pulled == result:
                    return Located(spec, path, result)
    # A damaged seal no longer names its result, but the result still names its spec.
    with suppress(ArtstoreError):
        spec = read_result(load_artifact(store, result)).spec
        if is_sealed(store, spec):
            return Located(spec, SpecPaths(spec).seal, result)
    raise BadInputError(
        f"{ref} is neither a spec nor a signed result",
        hint="`artstore status` lists the specs, and `artstore verify` checks any artifact.",
    )
