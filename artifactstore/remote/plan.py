"""What a push sends, in an order in which whatever a record names goes up before the record.

Records travel as the bytes that were stored. Attempt records, logs, host names, trust, grants and what recipe made a
spec all stay at home.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import Self, get_args

from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import SignedCell, SignedTime
from artifactstore.remote import layout
from artifactstore.remote.backend import origin_serves
from artifactstore.remote.consent import may_be_listed, notes_to_send, require_no_inputs, require_no_paths
from artifactstore.remote.layout import NameRecord, RecordKind, RecordPath
from artifactstore.remote.transfer import Upload
from artifactstore.results.find import locate_result
from artifactstore.results.pulled import approval_behind, read_envelope, read_provenance
from artifactstore.results.reproductions import read_statement, statement_paths
from artifactstore.store import names, records
from artifactstore.store.artifacts import Artifact, digests_in, find_artifact, load_artifact
from artifactstore.store.blobs import blob_size, has_blob
from artifactstore.store.disk import read_file
from artifactstore.store.graph import Graph
from artifactstore.store.refs import identify
from artifactstore.store.specs import CHUNKS, SpecPaths, chunk_folder, is_sealed, is_spec, load_spec, pulled_for
from artifactstore.store.volume import Volume
from manifests.codec import encode
from manifests.digest import Digest, digest_of, short, to_hex
from manifests.errors import ArtstoreError, IntegrityError
from manifests.references import references
from manifests.run import ChunkRecord


class PushPlan:
    def __init__(self, store: Volume, *, with_inputs: bool) -> None:
        self.store, self._with_inputs = store, with_inputs
        self.is_backup, self.may_be_public = False, True
        self._histories = names.histories(store)  # a name that cannot be read stops only a backup
        self._labels = names.labels_of(self._histories.values())
        self.whole: dict[Digest, Artifact] = {}
        self.results: set[Digest] = set()
        self._specs: set[Digest] = set()
        self._named: dict[Digest, Artifact] = {}  # their manifests travel, with or without their files
        self.chunk_records: set[str] = set()  # the paths of those that it signs for
        self._chunks: dict[Digest, str] = {}
        self._records: dict[RecordPath, tuple[bytes, str]] = {}

    @classmethod
    def of_refs(cls, store: Volume, refs: Iterable[str], *, with_inputs: bool) -> Self:
        plan = cls(store, with_inputs=with_inputs)
        plan._add_refs([refs] if isinstance(refs, str) else refs)
        return plan

    @classmethod
    def of_store(cls, store: Volume, key: Callable[[], SigningKey], *, may_be_public: bool = False) -> Self:
        """All that gc would keep, apart from the chunks behind a finished result.

        `key` is called only if there are finished cells to sign for.
        """
        plan = cls(store, with_inputs=True)
        plan._add_everything(cache(key))
        plan.is_backup, plan.may_be_public = True, may_be_public
        return plan

    @classmethod
    def of_progress(cls, store: Volume, used: SignedTime, key: SigningKey, pushed: Collection[str]) -> Self:
        """A running spec, its time, and its finished chunks but for those whose records' paths are in `pushed`."""
        plan = cls(store, with_inputs=False)
        plan._add_spec(used.spec)
        plan._add_record("times", (used.spec,), encode(used.envelope), _work_of(used.spec))
        for signed in plan._own_cells(used.spec, lambda: key, pushed):
            plan._add_cell(used.spec, signed, encode(signed.envelope))
        return plan

    @classmethod
    def of_sealed_run(cls, store: Volume, spec: Digest) -> Self:
        """Its result, whatever that holds, since it goes where the chunks went. The inputs stay."""
        plan = cls(store, with_inputs=False)
        plan._add_result(spec, SpecPaths(spec).seal)
        return plan

    def uploads(self, prefix: str) -> list[Upload]:
        """In the order in which they must go up."""

        def record(path: RecordPath, data: bytes, owner: str) -> Upload:
            return Upload(self.store, prefix + str(path), len(data), path.digest, owner, data)

        uploads = []
        for digest, artifact in self._named.items():
            owner, whole = self.label(artifact), digest in self.whole
            if whole:
                paths = zip(layout.file_paths(digest, artifact.manifest), artifact.manifest.files, strict=True)
                for place, entry in paths:
                    upload = Upload.of_blob(self.store, prefix + place, entry.size, entry.digest, owner)
                    uploads.append(upload._replace(within=(digest, entry.path)))
            for note in artifact.stored_notes if self._with_inputs else notes_to_send(artifact, whole=whole):
                uploads.append(record(RecordPath("notes", (digest,), digest_of(note)), note, owner))
            manifest = RecordPath("manifests" if whole else "inputs", (), digest)
            uploads.append(record(manifest, artifact.manifest.to_bytes(), owner))
        for digest, owner in self._chunks.items():
            uploads.append(Upload.of_blob(self.store, prefix + layout.blob_path(digest), None, digest, owner))
        for path in sorted(self._records, key=lambda path: get_args(RecordKind).index(path.kind)):
            uploads.append(record(path, *self._records[path]))
        return list({upload.path: upload for upload in uploads}.values())

    def needs(self) -> set[Digest]:
        """A spec keeps its own chunks."""
        return {*self._named, *self._specs}

    def leave_to_origins(self, *, deep: bool) -> dict[Digest, str]:
        """Take out of a backup the files that can be fetched again. Never a result's: `pull` needs those with it."""
        left = {}
        for digest in sorted(set(self.whole) - self.results) if self.is_backup else ():
            if origin := self._origin_that_serves(self.whole[digest], deep=deep):
                left[digest] = origin
                del self.whole[digest]
        return left

    def label(self, artifact: Artifact) -> str:
        return f"{artifact.kind} {self._labels.get(artifact.digest, [short(artifact.digest)])[0]}"

    def _origin_that_serves(self, artifact: Artifact, *, deep: bool) -> str | None:
        for origin in artifact.origins:
            with suppress(ArtstoreError):  # when in doubt, it is sent
                if origin_serves(self.store, origin, artifact, deep=deep):
                    return origin
        return None

    def _add_refs(self, refs: Iterable[str]) -> None:
        for ref in refs:
            artifact = find_artifact(self.store, digest := identify(self.store, ref))
            if is_spec(self.store, digest):
                load_spec(self.store, digest)  # a newer one would otherwise be said to have no result
            if artifact is None or artifact.kind == "result":
                located = locate_result(self.store, ref)
                result = self._add_result(located.spec, located.path)
                if not self._with_inputs:
                    require_no_inputs(self.store, load_spec(self.store, located.spec).spec, self.whole[result])
                if located.result not in (None, result):
                    raise IntegrityError(
                        f"{ref} is not the signed result of its spec, {short(located.spec)}",
                        hint="Name the spec to push the signed one. `artstore audit` says what differs.",
                    )
            else:
                artifact.require_bytes(artifact.manifest.files)
                if not self._with_inputs:
                    require_no_paths(artifact, self.label(artifact))
                self._add_artifact(artifact, whole=True)
        for tags in self._histories.values():
            if any(tag.digest in self.whole for tag in tags):
                # Withdrawn versions go too, or whoever pulls the name would give their numbers out again.
                self._add_name(tags[: max(tag.version for tag in tags if tag.withdrawn or tag.digest in self.whole)])

    def _add_everything(self, key: Callable[[], SigningKey]) -> None:
        graph = Graph(self.store)
        for fault in graph.faults.values():  # a backup that left something out would mislead
            raise fault
        for artifact in (graph.artifacts[digest] for digest in sorted(graph.kept())):
            self._add_artifact(artifact, whole=_has_files(artifact))
        for spec in graph.specs:
            self._add_spec(spec)
            for path in pulled_for(self.store, spec, "result"):
                self._add_result(spec, path)
            if is_sealed(self.store, spec):
                self._add_result(spec, SpecPaths(spec).seal)
            else:
                self._add_cells(spec, key)
        for tags in self._histories.values():
            self._add_name(tags)

    def _add_artifact(self, artifact: Artifact, *, whole: bool) -> None:
        if whole:
            self.whole[artifact.digest] = artifact
        lineage = [artifact]
        while lineage:
            if (each := lineage.pop()).digest not in self._named:
                self._named[each.digest] = each
                parents = filter(None, (find_artifact(self.store, parent) for parent in each.parents))
                lineage += (parent for parent in parents if self._with_inputs or may_be_listed(parent))

    def _add_spec(self, spec: Digest) -> None:
        document = load_spec(self.store, spec)
        self._specs.add(spec)
        for digest in dict.fromkeys(reference.digest for reference in references(document.spec)):
            artifact = self._named.get(digest) or load_artifact(self.store, digest)
            self._add_artifact(artifact, whole=self._with_inputs and _has_files(artifact))
        self._add_record("specs", (), document.data, f"spec {short(spec)}")

    def _add_result(self, spec: Digest, path: str) -> Digest:
        signed = read_provenance(self.store, spec, path)
        approval, artifact = approval_behind(self.store, signed), load_artifact(self.store, signed.result)
        self._add_spec(spec)
        self._add_artifact(artifact, whole=True)
        owner, approval_path = self.label(artifact), SpecPaths(spec).approval(approval.digest)
        self._add_record("approvals", (spec, approval.digest), self._stored(approval_path), owner)
        self._add_record("results", (spec, signed.result), self._stored(path), owner)
        for statement in statement_paths(self.store, spec, signed.result):
            about = read_statement(self.store, statement).about
            self._add_record("reproductions", about, self._stored(statement), owner)
        self.results.add(signed.result)
        return signed.result

    def _add_cells(self, spec: Digest, key: Callable[[], SigningKey]) -> None:
        for path in pulled_for(self.store, spec, "cell"):
            self._add_cell(spec, SignedCell.verify(read_envelope(self.store, path)), self._stored(path))
        for signed in self._own_cells(spec, key):
            self._add_cell(spec, signed, encode(signed.envelope))

    def _add_cell(self, spec: Digest, signed: SignedCell, data: bytes) -> None:
        self._chunks |= dict.fromkeys(signed.chunks.values(), _work_of(spec))
        self._add_record("cells", (spec,), data, _work_of(spec))

    def _own_cells(
        self, spec: Digest, key: Callable[[], SigningKey], but: Collection[str] = ()
    ) -> Iterator[SignedCell]:
        for cell in load_spec(self.store, spec).spec.cell_keys:
            for environment in digests_in(self.store, f"{CHUNKS}/{to_hex(cell)}"):
                if chunks := self._sound_chunks(folder := chunk_folder(cell, environment), but):
                    self.chunk_records |= {f"{folder}/{number}" for number in chunks}
                    yield SignedCell.sign(key(), cell, environment, chunks)

    def _sound_chunks(self, folder: str, but: Collection[str]) -> dict[int, Digest]:
        numbers = (number for number in records.numbers(self.store, folder) if f"{folder}/{number}" not in but)
        found = {number: records.read(self.store, f"{folder}/{number}", ChunkRecord) for number in numbers}
        return {number: chunk.blob for number, chunk in found.items() if chunk and has_blob(self.store, chunk.blob)}

    def _add_name(self, tags: list[names.Tag]) -> None:
        if tags:
            about = layout.name_digest(tags[-1].name), tags[-1].digest
            self._add_record("names", about, encode(NameRecord.of(tags)), f"the name {tags[-1].name}")

    def _add_record(self, kind: RecordKind, about: tuple[Digest, ...], data: bytes, owner: str) -> None:
        self._records[RecordPath(kind, about, digest_of(data))] = (data, owner)

    def _stored(self, path: str) -> bytes:
        return read_file(self.store.path(path))


def _work_of(spec: Digest) -> str:
    return f"finished work of spec {short(spec)}"


def _has_files(artifact: Artifact) -> bool:
    """One that was pulled without them may since have been given them by another, which has then been removed."""
    sizes = (blob_size(artifact.volume, entry.digest) for entry in artifact.manifest.files)
    return not artifact.only_named or (not artifact.pruned and None not in sizes)
