"""Where things lie in a remote. Every path holds the digest of its content, so no push has a reason to overwrite.

The layout is the same in every kind of remote, so it keeps to the limits of the strictest, which is a git repo: 10,000
entries in a folder, hence the folders named by a digest's first two digits.
"""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple, Self, cast, get_args

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from artifactstore.store.names import Tag, digests_of
from manifests.artifact import Manifest, folders_of
from manifests.codec import Record
from manifests.digest import Digest, digest_of, from_hex, to_hex

RECORDS = "records"
FOLDER_ENTRIES = 10_000

# What each kind of record is about, in the order in which they go up:
RecordKind = Literal[
    "notes",  # an artifact
    "inputs",  # nothing: a manifest that travels without its files
    "manifests",  # nothing: a manifest that follows its files
    "specs",  # nothing
    "approvals",  # a spec, and the digest of the statement
    "results",  # a spec and its result
    "reproductions",  # the same
    "times",  # a spec. Ahead of its cells, so that no work shows whose time does not
    "cells",  # a spec
    "names",  # the digest of the name, and its newest version
]
_SUBJECTS = dict(zip(get_args(RecordKind), (1, 0, 0, 0, 2, 2, 2, 1, 1, 2), strict=True))
_RECORD = re.compile(rf"{RECORDS}/(\w+)/[0-9a-f]{{2}}/((?:[0-9a-f]{{64}}\.)+)json")
# Names that a remote may refuse, or that git would act on.
_AWKWARD = re.compile(r"(?i)(^|/)\.(git|gitattributes|gitignore|gitmodules|cache)(/|$)|[\\\x00-\x1f]")


class NameRecord(Record, frozen=True):
    """What is absent is left out, so that a name of 0.1.0 gives the record that its backups hold."""

    name: str
    versions: tuple[Digest, ...]
    dates: dict[str, str] | UnsetType = UNSET  # by `name@vN`, as are the next two
    because: dict[str, Digest] | UnsetType = UNSET
    withdrawn: dict[str, str] | UnsetType = UNSET
    format: Literal[1, 2] = 2  # only one with `withdrawn` is written as 2

    @classmethod
    def of(cls, tags: Sequence[Tag]) -> Self:
        dates = {tag.ref: tag.date for tag in tags if tag.date}
        because = {tag.ref: tag.because for tag in tags if tag.because}
        withdrawn = {tag.ref: tag.withdrawn for tag in tags if tag.withdrawn}
        versions = tuple(digests_of(tags))
        return cls(tags[0].name, versions, dates or UNSET, because or UNSET, withdrawn or UNSET, 2 if withdrawn else 1)

    @property
    def tags(self) -> list[Tag]:
        dates, because, withdrawn = self.dates or {}, self.because or {}, self.withdrawn or {}
        bare = (Tag(self.name, number, digest) for number, digest in enumerate(self.versions, start=1))
        return [
            replace(tag, date=dates.get(tag.ref), because=because.get(tag.ref), withdrawn=withdrawn.get(tag.ref))
            for tag in bare
        ]


class RecordPath(NamedTuple):
    """A record's file name says what it is about, so that a pull of one ref reads only that ref's records."""

    kind: RecordKind
    about: tuple[Digest, ...]
    digest: Digest

    @classmethod
    def parse(cls, path: str) -> Self | None:
        if not (found := _RECORD.fullmatch(path)):
            return None
        *about, digest = map(from_hex, found[2].rstrip(".").split("."))
        return cls(cast(RecordKind, found[1]), tuple(about), digest) if _SUBJECTS.get(found[1]) == len(about) else None

    @property
    def subject(self) -> Digest:
        return self.about[0] if self.about else self.digest

    def __str__(self) -> str:
        name = ".".join(map(to_hex, (*self.about, self.digest)))
        return f"{RECORDS}/{self.kind}/{name[:2]}/{name}.json"


def name_digest(name: str) -> Digest:
    return digest_of(name.encode())


def artifact_folder(digest: Digest) -> str:
    return f"artifacts/{to_hex(digest)[:2]}/{to_hex(digest)}"


def blob_path(digest: Digest) -> str:
    # A git remote usually has an LFS rule for this suffix, so its .gitattributes does not grow.
    return f"blobs/{to_hex(digest)[:2]}/{to_hex(digest)}.bin"


def file_paths(digest: Digest, manifest: Manifest) -> list[str]:
    """Where each file lies: under its own name, unless a remote may not take that name or its folder."""
    paths = [entry.path for entry in manifest.files]
    entries = Counter(path.rpartition("/")[0] for path in (*paths, *folders_of(paths)))
    crowded = tuple(f"{folder}/" if folder else "" for folder, number in entries.items() if number > FOLDER_ENTRIES)
    folder = artifact_folder(digest)
    return [
        blob_path(entry.digest) if _AWKWARD.search(path) or path.startswith(crowded) else f"{folder}/{path}"
        for path, entry in zip(paths, manifest.files, strict=True)
    ]
