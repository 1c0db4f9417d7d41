"""What each record points to: the one walk behind gc, `rm`, `lineage`, `push` and `audit`."""

from collections.abc import Iterator
from typing import NamedTuple

from manifests.artifact import Manifest, Note
from manifests.attestation import Envelope
from manifests.digest import Digest
from manifests.run import ChunkRecord, Draft
from manifests.spec import Spec

Referrer = Manifest | Note | Spec | ChunkRecord | Draft | Envelope


class Reference(NamedTuple):
    role: str
    digest: Digest


def references(record: Referrer) -> list[Reference]:
    """Manifests and chunk records point to blobs, envelopes to their subjects, and the rest to artifacts."""
    match record:
        case Manifest():
            return [Reference(entry.path, entry.digest) for entry in record.files]
        case Note():
            return [Reference("parent", parent) for parent in record.parents]
        case Spec():
            return list(dict.fromkeys(_inputs(record)))
        case ChunkRecord():
            return [Reference("chunk", record.blob)]
        case Draft():
            return [Reference("result", record.result)]
        case Envelope():
            return [Reference(subject.name, subject.digest) for subject in record.untyped_statement().subject]


def _inputs(spec: Spec) -> Iterator[Reference]:
    for model in spec.models:
        yield Reference(f"model {model.name}", model.weights.checkpoint)
        if model.weights.adapter:
            yield Reference(f"adapter {model.name}", model.weights.adapter)
        for training in model.trained_on:
            yield Reference(f"training data of {model.name}", training)
    for data_slice in spec.slices:
        yield Reference(f"slice {data_slice.name}", data_slice.artifact)
        for digest in data_slice.task.data.values() if data_slice.task else ():
            yield Reference(f"dataset of {data_slice.name}", digest)
    for cell in spec.cells:
        yield Reference(f"tokens of {cell.slice}", cell.tokens.artifact)
    for name, digest in spec.evidence.items():
        yield Reference(f"evidence {name}", digest)
