"""Sources, as recipes and commands write them: a path, `store:REF`, `sha256:…`, `hf://…` or `s3://…`, and storing them.

`Source.parse` alone tells the kinds apart. Adding is fetching or listing, then describing, then recording.
"""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self

from artifactstore.checkpoints.describe import describe
from artifactstore.checkpoints.files import Files, stored_files
from artifactstore.globs import excluding, has_wildcard, matching_on_disk, split_at_wildcard
from artifactstore.store import names
from artifactstore.store.artifacts import Artifact, checked_manifest, has_artifact, record_artifact, set_withdrawn
from artifactstore.store.gc import keep_reserve
from artifactstore.store.ingest import GIT, Listing, Select, ingest, scan
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import printable
from manifests.artifact import Entry, Kind, folders_of
from manifests.digest import PREFIX, Digest
from manifests.errors import BadInputError

Scheme = Literal["path", "store", "hub", "s3"]

_SCHEMES: dict[str, Scheme] = {"store:": "store", PREFIX: "store", "hf://": "hub", "s3://": "s3"}


@dataclass(frozen=True)
class Source:
    text: str  # as it was written
    scheme: Scheme
    folder: Path  # where a relative path starts

    @classmethod
    def parse(cls, source: Path | str, folder: Path = Path()) -> Self:
        written = (scheme for start, scheme in _SCHEMES.items() if isinstance(source, str) and source.startswith(start))
        return cls(os.fspath(source), next(written, "path"), folder)

    @property
    def path(self) -> Path:
        """Where a local source lies."""
        return self.folder / Path(self.text).expanduser()

    @property
    def is_remote(self) -> bool:
        return self.scheme in ("hub", "s3")

    @property
    def name(self) -> str:
        """What to call it in a record: one on disk or in a bucket without its folders, any other as it was written."""
        is_private = self.scheme in ("path", "s3")
        return printable(os.path.basename(os.path.abspath(self.text)) if is_private else self.text)

    @property
    def is_glob(self) -> bool:
        """A file or folder whose own name has a wildcard is not one."""
        return has_wildcard(self.text) and not (self.scheme == "path" and self.path.exists())

    @property
    def ref(self) -> str | None:
        """The ref of the stored artifact that this names as a whole, if it does."""
        return self.text.removeprefix("store:") if self.scheme == "store" and not self.is_glob else None

    def split_pattern(self) -> tuple[str, str]:
        """A stored source without its pattern of files, and that pattern. A remote matches its patterns itself."""
        first, _, rest = self.text.partition("/")
        if self.scheme != "store" or not has_wildcard(rest):
            return self.text, ""
        more, pattern = split_at_wildcard(rest)  # a name may have slashes too
        return f"{first}/{more}" if more else first, pattern

    def local_matches(self) -> list[str]:
        """The files and folders that a local glob matches, as paths from `folder`."""
        return matching_on_disk(str(Path(self.text).expanduser()), self.folder)


def bind(
    store: Volume, source: str, folder: Path, select: Select | None = None, facts: Mapping[str, Any] | None = None
) -> Artifact:
    """Store a source, or only the files of it that `select` picks, so that a spec can name it by digest."""
    parsed = Source.parse(source, folder)
    if parsed.scheme == "store":
        artifact = resolve(store, source)
        return subset(store, artifact, select) if select else artifact
    return add(store, parsed.path if parsed.scheme == "path" else source, select=select, facts=facts)


def add(
    store: Volume,
    source: Path | str,
    *,
    name: str | None = None,
    parents: Sequence[str | Artifact] = (),
    kind: Kind | None = None,
    facts: Mapping[str, Any] | None = None,
    select: Select | None = None,
    exclude: Sequence[str] = (),
) -> Artifact:
    """Store a file, a folder or a remote's address. `select` picks from the sorted paths before any is read."""
    if name is not None:
        names.require_name(name)
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    left_out: Counter[str] = Counter()
    with store.writing():
        made_from = _digests(store, parents)
        if (parsed := Source.parse(source)).is_remote:
            from artifactstore.remote.backend import fetch_source

            fetched = fetch_source(store, parsed.text, partial(_remaining, select, patterns, left_out))
            artifact = compose(store, fetched.entries, parents=made_from, kind=kind, facts=facts, origin=fetched.origin)
        else:
            listing = _list_files(store, source, select, [GIT, *patterns])
            left_out = listing.left_out
            # Described first, so that a broken checkpoint is refused before it is copied.
            described = _described({path: listing.file(path) for path in listing.stamps}, kind, facts)
            artifact = record_artifact(store, ingest(store, listing), *described, made_from)
        artifact = set_withdrawn(artifact, made_from, withdrawn=False)
        if name is not None:
            names.assign(store, name, artifact.digest)
    keep_reserve(store, artifact.manifest.size)
    return replace(artifact, left_out={f"matching {pattern}": number for pattern, number in left_out.items()})


def compose(
    store: Volume,
    entries: Iterable[Entry],
    *,
    parents: Sequence[str | Artifact] = (),
    kind: Kind | None = None,
    facts: Mapping[str, Any] | None = None,
    origin: str | None = None,
) -> Artifact:
    """An artifact made of blobs that are already stored."""
    with store.writing():
        manifest = checked_manifest(store, entries)
        files = stored_files(store, manifest.files)
        return record_artifact(store, manifest, *_described(files, kind, facts), _digests(store, parents), origin)


def subset(store: Volume, artifact: Artifact, select: Select) -> Artifact:
    """Some of an artifact's files, as its child. If all are picked, the artifact itself."""
    entries = [artifact.entry(path) for path in set(select([entry.path for entry in artifact.manifest.files]))]
    artifact.require_bytes(entries)
    return artifact if len(entries) == len(artifact.manifest.files) else compose(store, entries, parents=[artifact])


def withdraw_parent(store: Volume, ref: str, parent: str) -> Artifact:
    """A parent that was never pulled is named by the start of its digest."""
    artifact, start = resolve(store, ref), PREFIX + parent.removeprefix(PREFIX)
    recorded = (*artifact.parents, *artifact.withdrawn_parents)
    absent = [each for each in recorded if each.startswith(start) and not has_artifact(store, each)]
    digest = absent[0] if len(absent) == 1 and len(start) >= len(PREFIX) + 8 else resolve(store, parent).digest
    if digest not in recorded:
        raise BadInputError(f"{parent} is not a parent of {ref}", hint=f"`artstore lineage {ref}` shows what is.")
    return set_withdrawn(artifact, [digest], withdrawn=True)


def require_addable(source: Path | str) -> None:
    """All that can be checked before a store is made."""
    if not Source.parse(source).is_remote and not os.path.exists(source):
        hint = "Check the path. For the Hub, write hf://[datasets/]ORG/REPO, and for a bucket s3://BUCKET/PATH."
        raise BadInputError(f"{source} does not exist", hint=hint)


def _remaining(
    select: Select | None, exclude: Sequence[str], left_out: Counter[str], paths: Sequence[str]
) -> Sequence[str]:
    """Of a remote's paths, those that a folder with the same files would give."""
    excluded_by, kept = excluding(exclude), []
    for path in paths:
        if pattern := next(filter(None, map(excluded_by, [*folders_of([path]), path])), None):
            left_out[pattern] += 1
        else:
            kept.append(path)
    return select(kept) if select else kept


def _list_files(store: Volume, source: Path | str, select: Select | None, exclude: Sequence[str]) -> Listing:
    if not os.fspath(source) or Path(source).resolve() == store.root:
        raise BadInputError(f'"{source}" cannot be added', hint="Name a file, a folder, hf://… or s3://….")
    listing = scan(Path(source), store.root, select, exclude)
    if not listing.stamps:
        raise BadInputError(f"{source} holds no files to add", hint="Check the path.")
    return listing


def _digests(store: Volume, parents: Sequence[str | Artifact]) -> list[Digest]:
    return [resolve(store, parent.digest if isinstance(parent, Artifact) else parent).digest for parent in parents]


def _described(files: Files, kind: Kind | None, facts: Mapping[str, Any] | None) -> tuple[Kind, dict[str, Any]]:
    if kind is not None:
        return kind, dict(facts or {})
    kind, found = describe(files)
    return kind, found | dict(facts or {})
