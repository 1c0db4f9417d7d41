"""A store of artifacts. Each method imports its own machinery, so that opening a store stays quick."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING, Any

from artifactstore.store import blobs, catalogue, names
from artifactstore.store.artifact import Artifact
from artifactstore.store.paths import require_safe_paths
from artifactstore.store.refs import is_spec, lookup
from artifactstore.store.reserve import keep_reserve, with_room
from artifactstore.store.specs import artifact_or_result, identify
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Kind, Manifest, Note
from manifests.digest import Digest, digest_of
from manifests.errors import BadInputError, IntegrityError

if TYPE_CHECKING:
    from artifactstore.store.diff import Difference
    from artifactstore.store.gc import Collected
    from artifactstore.store.lineage import Lineage
    from artifactstore.store.scan import Select
    from artifactstore.store.verify import Verification
    from artifactstore.store.view import View


class ArtifactStore(Volume):
    def put(self, data: bytes) -> Digest:
        """Store one blob. gc frees it unless a record names it by the end of the `writing` around this call."""
        return blobs.put_blob(self, data)

    def read(self, digest: Digest) -> bytes:
        """One blob's bytes, checked against its digest."""
        return blobs.read_blob(self, digest)

    def absorb(self, files: Mapping[str, Path]) -> list[Entry]:
        """Move regular files out of a `scratch` folder into blobs, without copying. Like `put`, it needs `writing`."""
        return blobs.absorb(self, files)

    def has_blob(self, digest: Digest) -> bool:
        """Whether a blob is here and sound. A large one is hashed only if it was touched since it last was."""
        return blobs.is_sound(self, digest)

    def blob_path(self, digest: Digest) -> Path:
        return Path(blobs.blob_file(self, digest))

    def add(
        self,
        source: Path | str,
        *,
        name: str | None = None,
        parents: Sequence[str | Artifact] = (),
        kind: Kind | None = None,
        facts: Mapping[str, Any] | None = None,
        origin: str | None = None,
        select: Select | None = None,
    ) -> Artifact:
        """Store a file, a folder or an `hf://` address. `select` picks from the sorted paths before any is read."""
        if name is not None:
            names.require_name(name)
        with self.writing():
            made_from = self._digests(parents)
            if isinstance(source, str) and source.startswith("hf://"):
                from artifactstore.hub.fetch import fetch

                fetched = fetch(self, source, select)
                manifest, origin = Manifest(tuple(fetched.entries)), origin or fetched.origin
                artifact = self._compose(manifest, made_from, kind, facts, origin)
            else:
                artifact = self._record(*self._ingest(source, select, kind, facts), made_from, origin)
            if name is not None:
                names.assign(self, name, artifact.digest)
        keep_reserve(self, artifact.manifest.size)
        return artifact

    def compose(
        self,
        entries: Iterable[Entry],
        *,
        parents: Sequence[str | Artifact] = (),
        kind: Kind | None = None,
        facts: Mapping[str, Any] | None = None,
        origin: str | None = None,
    ) -> Artifact:
        """An artifact made of blobs that are already stored."""
        manifest = Manifest(tuple(sorted(entries, key=lambda entry: entry.path)))
        with self.writing():
            blobs.require_sound_cached(self, digest_of(manifest.to_bytes()), manifest.files)
            return self._compose(manifest, self._digests(parents), kind, facts, origin)

    def subset(self, artifact: Artifact, select: Select) -> Artifact:
        """Some of an artifact's files, as its child. If all are picked, the artifact itself."""
        entries = [artifact.entry(path) for path in set(select([entry.path for entry in artifact.manifest.files]))]
        artifact.require_bytes(entries)
        return artifact if len(entries) == len(artifact.manifest.files) else self.compose(entries, parents=[artifact])

    def admit(self, manifest: Manifest, notes: Sequence[Note], *, only_named: bool = False) -> Artifact:
        """Take in an artifact's records from another store. Its blobs come first, unless it is to be `only_named`."""
        data = manifest.to_bytes()
        if any(note.artifact != digest_of(data) for note in notes):
            raise IntegrityError("A note is about another artifact than its own", hint="Do not trust its source.")
        require_safe_paths(manifest)
        with self.writing():
            if not only_named:
                blobs.require_sound_cached(self, digest_of(data), manifest.files)
                blobs.flush_blobs(self, (entry.digest for entry in manifest.files))
            return catalogue.record_artifact(self, data, notes, only_named=only_named)

    def resolve(self, ref: str) -> Artifact:
        """The artifact with this name, `name@vN`, digest or unique digest prefix."""
        digest = lookup(self, ref)
        if is_spec(self, digest):
            raise BadInputError(f"{ref} is a spec, not an artifact", hint="`artstore ls` lists the artifacts.")
        return catalogue.load_artifact(self, digest)

    def ls(self, kind: Kind | None = None, *, name: str | None = None) -> list[Artifact]:
        """The artifacts, or those of one kind, or those with a name that matches a pattern such as `run-*`."""
        found = [artifact for artifact in catalogue.all_artifacts(self) if kind in (None, artifact.kind)]
        if name is None:
            return found
        matching = (each for each in names.all_names(self) if fnmatchcase(each, name))
        named = {digest for each in matching for digest in names.history(self, each)}
        return [artifact for artifact in found if artifact.digest in named]

    def history(self, name: str) -> list[Digest]:
        """What a name has meant, from version 1 on."""
        return names.history(self, name)

    def diff(self, first: str, second: str) -> Difference:
        """Which files differ between two artifacts, and which tensors in their safetensors."""
        from artifactstore.store.diff import diff

        return diff(artifact_or_result(self, first), artifact_or_result(self, second))

    def lineage(self, ref: str) -> Lineage:
        """What an artifact or a spec was made from, and what has used it."""
        from artifactstore.store.lineage import lineage

        return lineage(self, identify(self, ref))

    def verify(self, ref: str | None = None, *, against: Path | str | None = None) -> Verification:
        """Hash all that an artifact, a spec or the whole store needs. Look at `.ok`: damage is reported, not raised."""
        from artifactstore.store.verify import verify

        return verify(self, ref, None if against is None else Path(against))

    def rm(self, *refs: str, dry_run: bool = False) -> list[Digest]:
        """Remove artifacts and specs that nothing else needs. `gc` then frees their bytes."""
        from artifactstore.store.removal import remove

        return with_room(self, lambda: remove(self, refs, dry_run=dry_run))

    def gc(self, *, dry_run: bool = False) -> Collected:
        """Free what nothing needs. It is safe beside writers and runs."""
        from artifactstore.store.gc import collect

        return with_room(self, lambda: collect(self, dry_run=dry_run))

    def view(self, digest: Digest) -> AbstractContextManager[View]:
        """An artifact as a private folder of links into the store. It is for libraries, never for users."""
        from artifactstore.store.view import open_view

        return open_view(self, digest)

    def _ingest(
        self, source: Path | str, select: Select | None, kind: Kind | None, facts: Mapping[str, Any] | None
    ) -> tuple[Manifest, Kind, dict[str, Any]]:
        from artifactstore.store.ingest import ingest
        from artifactstore.store.scan import scan

        if not os.fspath(source) or Path(source).resolve() == self.root:
            raise BadInputError(f'"{source}" cannot be added', hint="Name a file, a folder or an hf:// address.")
        snapshot = scan(Path(source), self.root, select)
        if not snapshot.stamps:
            raise BadInputError(f"{source} holds no files to add", hint="Check the path.")
        # Described first, so that a broken checkpoint is refused before it is copied.
        described = _described({path: snapshot.file(path) for path in snapshot.stamps}, kind, facts)
        return ingest(self, snapshot), *described

    def _compose(
        self,
        manifest: Manifest,
        parents: Sequence[Digest],
        kind: Kind | None,
        facts: Mapping[str, Any] | None,
        origin: str | None,
    ) -> Artifact:
        require_safe_paths(manifest)
        blobs.flush_blobs(self, (entry.digest for entry in manifest.files))
        files = {entry.path: self.blob_path(entry.digest) for entry in manifest.files}
        return self._record(manifest, *_described(files, kind, facts), parents, origin)

    def _digests(self, parents: Sequence[str | Artifact]) -> tuple[Digest, ...]:
        wanted = (parent.digest if isinstance(parent, Artifact) else parent for parent in parents)
        return tuple(dict.fromkeys(self.resolve(ref).digest for ref in wanted))

    def _record(
        self, manifest: Manifest, kind: Kind, facts: dict[str, Any], parents: Sequence[Digest], origin: str | None
    ) -> Artifact:
        data = manifest.to_bytes()
        digest = digest_of(data)
        note = Note(digest, kind, tuple(parent for parent in parents if parent != digest), origin, facts)
        return catalogue.record_artifact(self, data, [note])


def _described(
    files: Mapping[str, Path | str], kind: Kind | None, facts: Mapping[str, Any] | None
) -> tuple[Kind, dict[str, Any]]:
    if kind is not None:
        return kind, dict(facts or {})
    from artifactstore.checkpoints.describe import describe

    kind, found = describe(files)
    return kind, found | dict(facts or {})
