"""Finding the provenance that a ref means, whether it is this store's own seal or a pulled offer."""

import os
from contextlib import suppress
from dataclasses import dataclass

from artifactstore.approval.offers import adopt_offers, offers_of
from artifactstore.store import records
from artifactstore.store.artifact import Artifact
from artifactstore.store.catalogue import find_artifact, has_artifact, load_artifact
from artifactstore.store.core import ArtifactStore
from artifactstore.store.refs import is_spec
from artifactstore.store.spec_layout import SpecPaths
from artifactstore.store.specs import (
    artifact_or_result,
    identify,
    is_sealed,
    load_spec,
    no_result_yet,
    read_result,
    sealed_digest,
    stored_specs,
)
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, BadInputError, IntegrityError, NotApprovedError


@dataclass(frozen=True)
class Located:
    """Where a result's provenance lies. Nothing about it has been checked."""

    spec: Digest
    path: str
    result: Digest | None = None  # when the ref named the result itself

    @property
    def pulled(self) -> bool:
        """Whether it is only an offer, which this store has not adopted."""
        return self.path != SpecPaths(self.spec).seal


def locate_result(store: ArtifactStore, ref: str) -> Located:
    """A spec stands for its sealed result, and without one for the one result that was pulled for it."""
    digest = identify(store, ref)
    if has_artifact(store, digest) and not is_spec(store, digest):
        return _by_result(store, digest, ref)
    if is_sealed(store, digest):
        return Located(digest, SpecPaths(digest).seal)
    offered = offers_of(store, digest, "result")
    if not offered:
        if is_spec(store, digest) or not os.path.isfile(ref):
            raise no_result_yet(digest)
        raise BadInputError(f"This store does not hold the spec in {ref}", hint="Name its store with --store.")
    if len(results := sorted(set(offered.values()))) > 1:
        raise BadInputError(
            f"Several results were pulled for spec {short(digest)}: {', '.join(map(short, results))}",
            hint="Name one of them.",
        )
    return Located(digest, min(offered))


def adopt_or_refuse(store: ArtifactStore, ref: str) -> None:
    """Before a result is shown as this store's: adopt a pulled one whose signers are trusted, and refuse any other."""
    if (located := _pulled(store, ref)) is None:
        return
    adopt_offers(store, load_spec(store, located.spec))
    offered = offers_of(store, located.spec, "result")[located.path]
    if sealed_digest(store, located.spec) != offered:
        name = short(offered)
        raise NotApprovedError(
            f"The result {name} was pulled, and this store has not adopted it",
            hint=f"Check it with `artstore audit {name} --trust KEY.pub`, and copy it with `artstore get {name} DEST`. "
            "It is adopted once its signers are trusted: `artstore keys add KEY.pub --approver --runner`.",
        )


def files_to_get(store: ArtifactStore, ref: str) -> tuple[Artifact, bool]:
    """The artifact that `get` copies, and whether it is a pulled result that this store has not adopted.

    A spec stands for such a result only in a reader's store, which did not prepare it and expects none of its own.
    """
    located = _pulled(store, ref)
    if located and (located.result or not records.names(store, SpecPaths(located.spec).prepared)):
        return load_artifact(store, offers_of(store, located.spec, "result")[located.path]), True
    if located:
        adopt_or_refuse(store, ref)
    return artifact_or_result(store, ref), False


def _pulled(store: ArtifactStore, ref: str) -> Located | None:
    with suppress(BadInputError):
        artifact = find_artifact(store, identify(store, ref))
        if (artifact is None or artifact.kind == "result") and (located := locate_result(store, ref)).pulled:
            return located
    return None


def _by_result(store: ArtifactStore, result: Digest, ref: str) -> Located:
    specs = stored_specs(store)
    for spec in specs:
        with suppress(IntegrityError):
            if sealed_digest(store, spec) == result:
                return Located(spec, SpecPaths(spec).seal, result)
    for spec in specs:
        for path, offered in offers_of(store, spec, "result").items():
            if offered == result:
                return Located(spec, path, result)
    # A damaged seal no longer names its result, but the result still names its spec.
    with suppress(ArtstoreError):
        spec = read_result(load_artifact(store, result)).spec
        if is_sealed(store, spec):
            return Located(spec, SpecPaths(spec).seal, result)
    raise BadInputError(f"{ref} is neither a spec nor a signed result", hint="`artstore verify` checks any artifact.")
