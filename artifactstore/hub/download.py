"""Files from the Hub into blobs. Each is checked in a scratch folder, before it enters the store."""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from artifactstore.hub.hashes import RemoteFile
from artifactstore.hub.threads import side_by_side
from artifactstore.progress import Advance, track
from artifactstore.store.core import ArtifactStore
from manifests.digest import Digest, from_hex
from manifests.errors import IntegrityError

# What has arrived is stored this often, so that a download that is cut off goes on from there.
FILES_A_ROUND = 500
BYTES_A_ROUND = 8 * 2**30

Sources = Callable[[RemoteFile], Iterable[Iterable[bytes]]]
IsRight = Callable[[RemoteFile, Path, Digest], bool]


def download(store: ArtifactStore, files: Sequence[RemoteFile], sources: Sources, is_right: IsRight) -> list[Digest]:
    """Store each file from the first of its sources that gives the right bytes. This needs `writing`."""

    def receive(file: RemoteFile) -> Path:
        target = scratch / hashlib.sha256(file.path.encode()).hexdigest()
        for pieces in sources(file):
            if is_right(file, target, _write(pieces, target, advance)):
                return target
        raise IntegrityError(
            f"{file.path} on the Hub does not match its hash",
            hint="It was not stored. Try again; if it fails again, the Hub's copy is damaged or was changed.",
        )

    digests: dict[str, Digest] = {}
    with store.scratch() as scratch, track("Downloading", sum(file.size for file in files), "bytes") as advance:
        for batch in _rounds(files):
            received = dict(zip((file.path for file in batch), side_by_side(receive, batch), strict=True))
            digests |= {entry.path: entry.digest for entry in store.absorb(received)}
    return [digests[file.path] for file in files]


def _rounds(files: Sequence[RemoteFile]) -> Iterator[list[RemoteFile]]:
    batch, size = [], 0
    for number, file in enumerate(files, 1):
        batch.append(file)
        size += file.size
        if len(batch) == FILES_A_ROUND or size >= BYTES_A_ROUND or number == len(files):
            yield batch
            batch, size = [], 0


def _write(pieces: Iterable[bytes], target: Path, advance: Advance) -> Digest:
    hasher = hashlib.sha256()
    with target.open("wb") as file:
        for piece in pieces:
            file.write(piece)
            hasher.update(piece)
            advance(len(piece))
    return from_hex(hasher.hexdigest())
