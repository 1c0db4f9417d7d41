"""What the user calls a spec's models and slices, as far as a page that may be sent to others can say it.

A name in the store was chosen to be one. A file's or a folder's is shown only if it says nothing, or rows are quoted.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from artifactstore.listing import artifacts_of
from artifactstore.privacy import is_public_name, without_paths
from artifactstore.specs.history import model_sources
from artifactstore.store import names
from artifactstore.store.artifacts import find_artifact
from artifactstore.store.volume import Volume
from manifests.digest import PREFIX, Digest
from manifests.spec import SpecDocument

MOST_NAMES = 3


@dataclass(frozen=True)
class KnownAs:
    """By the names in the spec. What has no other name is absent."""

    models: Mapping[str, str] = field(default_factory=dict)
    slices: Mapping[str, str] = field(default_factory=dict)


def known_as(store: Volume, document: SpecDocument, *, files_too: bool) -> KnownAs:
    tags = [tag for history in names.histories(store).values() for tag in history if not tag.withdrawn]
    by_ref = {tag.ref: tag.digest for tag in tags}
    by_digest: defaultdict[Digest | None, list[str]] = defaultdict(list)
    for tag in tags:
        by_digest[tag.digest].append(tag.ref)  # with its version, since the page outlives what `best` means

    def called(name: str, source: str | None, digests: Sequence[Digest]) -> tuple[str, str]:
        is_shown = source and (files_too or source.startswith("store:") or is_public_name(source))
        written = source.removeprefix("store:") if source and is_shown else name
        found = [written, *(ref for digest in (by_ref.get(written), *digests) for ref in by_digest.get(digest, ()))]
        others = [each for each in dict.fromkeys(found) if name not in (each, each.replace("@", "."))]
        return name, without_paths(" or ".join([each for each in others if not each.startswith(PREFIX)][:MOST_NAMES]))

    sources = model_sources(store, document.digest)
    written = {name: source.name for name, source in sources.items()}
    models = [called(each.name, written.get(each.name), artifacts_of(each, sources)) for each in document.spec.models]
    slices = [called(each.name, _source_of(store, each.artifact), [each.artifact]) for each in document.spec.slices]
    return KnownAs({name: text for name, text in models if text}, {name: text for name, text in slices if text})


def _source_of(store: Volume, data: Digest) -> str | None:
    artifact = find_artifact(store, data)
    return artifact.sources[0].name if artifact and artifact.sources else None
