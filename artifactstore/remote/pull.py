"""`pull`: records are checked first, then files are hashed, and only then does anything become visible.

A pull adds no trust, makes no approval live, seals no result and moves no name. Signed work is kept as pulled results
and cells. Only the records that the refs need are read, so no other can stop a pull by being damaged or newer.
"""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import TypeVar

import msgspec

from artifactstore.approval.signing import SignedApproval, SignedCell, SignedProvenance
from artifactstore.remote import layout
from artifactstore.remote.backend import Remote, fetch_origin
from artifactstore.remote.layout import RECORDS, NameRecord, RecordKind, RecordPath, name_digest
from artifactstore.remote.transfer import Download, NotFoundError, RemoteFile, download, in_parallel, size_of
from artifactstore.results.pulled import pulled_record
from artifactstore.results.reproductions import SignedReproduction
from artifactstore.store import names
from artifactstore.store.artifacts import Artifact, admit, publish_or_repair
from artifactstore.store.blobs import has_blob
from artifactstore.store.refs import digest_start, hint_for_unknown, read_spec_file
from artifactstore.store.specs import SpecPaths, put_spec
from artifactstore.store.volume import Volume
from manifests.artifact import Kind, Manifest, Note, require_safe_paths
from manifests.attestation import Envelope
from manifests.codec import decode, encode
from manifests.digest import Digest, digest_of, short, to_hex
from manifests.errors import ArtstoreError, BadInputError, IntegrityError
from manifests.references import references
from manifests.spec import SpecDocument

LARGEST_RECORD = 512 * 2**20
DISTRUST = "The remote is damaged or was changed by hand. Ask its owner to push to a new one."

T = TypeVar("T")
Histories = dict[str, list[NameRecord]]


class PulledArtifact(msgspec.Struct, frozen=True):
    digest: Digest
    kind: Kind
    only_named: bool


class PulledResult(msgspec.Struct, frozen=True):
    spec: Digest
    result: Digest
    runner: str
    approver: str


class Pulled(msgspec.Struct, frozen=True):
    address: str  # pinned
    downloaded_files: int
    downloaded_bytes: int
    artifacts: list[PulledArtifact]
    specs: list[Digest]
    results: list[PulledResult]
    cell_signers: list[str]
    names: dict[str, Digest]
    names_not_taken: dict[str, list[Digest]]  # in use here, or pushed by stores that disagree


class RemoteIndex:
    """The records that pushes have left at one version. Each is checked against the digest in its name when read."""

    def __init__(self, remote: Remote) -> None:
        self.remote, self.address, self.version = remote, remote.address(), remote.head()
        self._files: dict[RecordPath, RemoteFile] = {}
        self._read: dict[RecordPath, bytes] = {}
        self._by_subject: dict[tuple[RecordKind, Digest], list[RecordPath]] = defaultdict(list)
        for file in remote.list_files(self.version, remote.prefix + RECORDS):
            if path := RecordPath.parse(file.path.removeprefix(remote.prefix)):
                self._files[path] = file
                self._by_subject[path.kind, path.subject].append(path)
        if not self._files:
            raise NotFoundError(
                f"{self.address} holds nothing that `artstore push` put there",
                hint=f"Check the folder in the address. For plain files, run: artstore add {self.address}",
            )

    def all(self, *kinds: RecordKind) -> list[RecordPath]:
        return [path for path in self._files if path.kind in kinds]

    def about(self, kind: RecordKind, subjects: Iterable[Digest]) -> list[RecordPath]:
        return [path for subject in subjects for path in self._by_subject.get((kind, subject), ())]

    def read(self, paths: Iterable[RecordPath]) -> dict[RecordPath, bytes]:
        wanted = list(dict.fromkeys(paths))
        new = [path for path in wanted if path not in self._read]
        self._read.update(zip(new, in_parallel(self._download, new), strict=True))
        return {path: self._read[path] for path in wanted}

    def parse(self, paths: Iterable[RecordPath], kind: type[T]) -> dict[RecordPath, T]:
        return {path: decode(data, kind, self.describe(path)) for path, data in self.read(paths).items()}

    def envelopes(self, kind: RecordKind, specs: Iterable[Digest]) -> Iterator[tuple[RecordPath, Envelope, bytes]]:
        """Each with the bytes that it came as, which are what the store keeps."""
        for path, envelope in self.parse(self.about(kind, specs), Envelope).items():
            data = self._read[path]
            # Base64 has spare bits, and the store would take a change in those for damage.
            self.require(msgspec.json.decode(data) == msgspec.json.decode(encode(envelope)), path)
            yield path, envelope, data

    def histories(self, subjects: Iterable[Digest]) -> Histories:
        """What each name has meant. It has several histories only if stores that disagree pushed it."""
        found: Histories = defaultdict(list)
        records = self.parse(self.about("names", subjects), NameRecord).values()
        for record in sorted(records, key=lambda record: (-len(record.versions), -len(record.withdrawn or ()))):
            if not names.is_name(record.name) or not record.versions:
                raise IntegrityError(f'The record of the name "{record.name}" is not one of ours', hint=DISTRUST)
            if not any(longer.versions[: len(record.versions)] == record.versions for longer in found[record.name]):
                found[record.name].append(record)
        return found

    def resolve(self, ref: str) -> Digest:
        """The artifact or spec here that a name, `name@vN`, a digest's start or a spec file means."""
        name = ref.partition("@v")[0]
        if names.is_name(name) and (histories := self.histories([name_digest(name)]).get(name)):
            tags = [tag for record in histories for tag in (record.tags[-1:] if ref == name else record.tags)]
            if ref == name and all(tag.withdrawn for tag in tags):
                raise NotFoundError(f"The name {name} was withdrawn in {self.address}", f"It last meant {tags[0].ref}")
            matches = {tag.digest for tag in tags if ref in (name, tag.ref)}
        else:
            start = digest_start(read_spec_file(Path(ref)).digest if os.path.isfile(ref) else ref)
            digests = {path.digest for path in self.all("manifests", "inputs", "specs")}
            matches = {digest for digest in digests if start and to_hex(digest).startswith(start)}
        if len(matches) > 1:
            choices = ", ".join(map(short, sorted(matches)[:8]))
            raise BadInputError(f'"{ref}" could mean {choices} in {self.address}', hint="Give one of these.")
        if not matches:
            raise NotFoundError(
                f'Nothing in {self.address} is called "{ref}"', hint_for_unknown(ref, "Leave it out to pull all.")
            )
        return matches.pop()

    def describe(self, path: RecordPath) -> str:
        return f"{path} in {self.address}"

    def require(self, condition: bool, path: RecordPath) -> None:
        if not condition:
            raise IntegrityError(f"{self.describe(path)} is not as `push` writes it", hint=DISTRUST)

    def _download(self, path: RecordPath) -> bytes:
        file = self._files[path]
        data = b"".join(file.read()) if file.size <= LARGEST_RECORD else b""
        if digest_of(data) != path.digest:
            raise IntegrityError(f"{self.describe(path)} does not match the digest in its name", hint=DISTRUST)
        return data


@dataclass
class _Signed:
    """The specs and statements of a pull, once each has been checked."""

    files: dict[str, bytes] = field(default_factory=dict)
    results: list[PulledResult] = field(default_factory=list)
    cells: list[SignedCell] = field(default_factory=list)


def pull(store: Volume, index: RemoteIndex, refs: Sequence[str] = ()) -> Pulled:
    """Bring in what `refs` mean at the remote, or all of it."""
    asked = {index.resolve(ref) for ref in refs}
    wanted = asked or {path.digest for path in index.all("manifests", "inputs", "specs")}
    spec_paths = index.about(
        "specs", wanted | {path.subject for path in index.all("results") if path.about[1] in wanted}
    )
    specs = [SpecDocument.from_canonical(data, index.describe(path)) for path, data in index.read(spec_paths).items()]
    signed = _read_signed(index, specs)

    results = {result.result for result in signed.results}
    needed = (wanted - {spec.digest for spec in specs}) | results
    needed |= {reference.digest for spec in specs for reference in references(spec.spec)}
    manifests, notes = _read_artifacts(index, needed)
    whole = {path.digest for path in index.about("manifests", needed)}
    if lacking := (needed - set(manifests)) | (results - whole):
        raise IntegrityError(f"{index.address} names the artifact {short(min(lacking))} and lacks it", hint=DISTRUST)
    histories = _read_names(index, refs, needed)

    with store.writing():
        files = _download(store, index, {digest: manifests[digest] for digest in whole}, signed.cells)
        artifacts = {
            digest: admit(store, manifest, notes.get(digest, []), only_named=digest not in whole)
            for digest, manifest in manifests.items()
        }
        for spec in specs:
            put_spec(store, spec)
        publish_or_repair(store, signed.files)
        taken, left = _take_names(store, histories)
        for digest in (asked | set(taken.values())).intersection(artifacts):
            artifacts[digest] = _from_its_origin(store, artifacts[digest])
    return Pulled(
        address=index.remote.address(index.version),
        downloaded_files=len(files),
        downloaded_bytes=size_of(files),
        artifacts=[PulledArtifact(digest, each.kind, each.only_named) for digest, each in sorted(artifacts.items())],
        specs=sorted(spec.digest for spec in specs),
        results=signed.results,
        cell_signers=sorted({cell.runner.openssh for cell in signed.cells}),
        names=taken,
        names_not_taken=left,
    )


def _read_signed(index: RemoteIndex, specs: Sequence[SpecDocument]) -> _Signed:
    digests, signed = sorted(spec.digest for spec in specs), _Signed()
    approvals = {}
    for _, envelope, data in index.envelopes("approvals", digests):
        approval = SignedApproval.verify(envelope)
        approvals[approval.spec, approval.digest] = approval, data
    for path, envelope, data in index.envelopes("results", digests):
        result = SignedProvenance.verify(envelope)
        if (result.spec, result.result) != path.about or (result.spec, result.approval) not in approvals:
            raise IntegrityError(f"{index.describe(path)} is misplaced, or lacks its approval", hint=DISTRUST)
        approval, approval_data = approvals[result.spec, result.approval]
        signed.files[SpecPaths(result.spec).approval(approval.digest)] = approval_data
        signed.files |= dict.fromkeys(pulled_record(result.spec, result), data)
        signed.results.append(PulledResult(result.spec, result.result, result.runner.openssh, approval.terms.approver))
    for path, envelope, data in index.envelopes("reproductions", digests):
        statement = SignedReproduction.verify(envelope)
        index.require(statement.about == path.about, path)
        signed.files[statement.path] = data
    for path, envelope, data in index.envelopes("cells", digests):
        signed.cells.append(SignedCell.verify(envelope))
        signed.files |= dict.fromkeys(pulled_record(path.subject, signed.cells[-1]), data)
    return signed


def _read_artifacts(
    index: RemoteIndex, digests: set[Digest]
) -> tuple[dict[Digest, Manifest], dict[Digest, list[bytes]]]:
    """The manifests and notes of these artifacts and of their ancestors, as far as the remote has them."""
    manifests: dict[Digest, Manifest] = {}
    notes: dict[Digest, list[bytes]] = {}
    while paths := {path.digest: path for path in index.about("inputs", digests) + index.about("manifests", digests)}:
        for path, manifest in index.parse(paths.values(), Manifest).items():
            index.require(digest_of(manifest.to_bytes()) == path.digest, path)
            require_safe_paths(manifest)
            manifests[path.digest] = manifest
        generation = index.parse(index.about("notes", paths), Note)
        for path, note in generation.items():
            index.require(note.artifact == path.subject, path)
            notes.setdefault(note.artifact, []).append(index.read([path])[path])
        digests = {parent for note in generation.values() for parent in note.parents} - set(manifests)
    return manifests, notes


def _read_names(index: RemoteIndex, refs: Sequence[str], pulled: set[Digest]) -> Histories:
    subjects = {path.subject for path in index.all("names") if not refs or path.about[1] in pulled}
    return index.histories(subjects | {name_digest(ref.partition("@v")[0]) for ref in refs})


def _download(
    store: Volume, index: RemoteIndex, manifests: dict[Digest, Manifest], cells: Iterable[SignedCell]
) -> list[RemoteFile]:
    """Store each blob that is not here yet, from one of its paths."""
    paths = {blob: layout.blob_path(blob) for cell in cells for blob in cell.chunks.values()}
    for digest, manifest in manifests.items():
        paths.update(zip((entry.digest for entry in manifest.files), layout.file_paths(digest, manifest), strict=True))
    expected = {index.remote.prefix + path: blob for blob, path in paths.items() if not has_blob(store, blob)}
    there = index.remote.look_up(index.version, list(expected))
    if gone := sorted(set(expected) - set(there)):
        raise IntegrityError(f"{gone[0]} is missing from {index.address}", hint=DISTRUST)
    download(store, index.address, [Download(there[path], partial(_is_blob, blob)) for path, blob in expected.items()])
    return [there[path] for path in expected]


def _is_blob(blob: Digest, staged: Path, found: Digest) -> bool:
    return found == blob


def _take_names(store: Volume, pushed: Histories) -> tuple[dict[str, Digest], dict[str, list[Digest]]]:
    taken, left = {}, {}
    for name, histories in sorted(pushed.items()):
        if not names.history(store, name) and len(histories) == 1:
            names.adopt(store, histories[0].tags)
        ours = names.history(store, name)
        if _meaning(ours) not in (_meaning(record.tags) for record in histories):
            left[name] = [record.versions[-1] for record in histories]
        elif not ours[-1].withdrawn:
            taken[name] = ours[-1].digest
    return taken, left


def _meaning(tags: Sequence[names.Tag]) -> list[tuple[Digest, bool]]:
    """Without the dates, in which two stores that agree may differ."""
    return [(tag.digest, bool(tag.withdrawn)) for tag in tags]


def _from_its_origin(store: Volume, artifact: Artifact) -> Artifact:
    """A backup may have left out what its origin still held."""
    if not artifact.only_named or not artifact.origins:
        return artifact
    paths, failures = {entry.path for entry in artifact.manifest.files}, []
    for origin in artifact.origins:
        try:
            fetch_origin(store, origin, lambda listed: [path for path in listed if path in paths])
            return admit(store, artifact.manifest, artifact.stored_notes)
        except ArtstoreError as error:
            failures.append(error.message)
    raise ArtstoreError(
        f"The files of {short(artifact.digest)} were left to their origin, which failed: {'; '.join(failures)}",
        hint="All that the remote itself holds was pulled. Pull again, or add those files from another copy.",
    )
