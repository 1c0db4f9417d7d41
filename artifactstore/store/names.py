"""Names, each with a history that only grows: `best` is the newest version, and `best@v2` always means the same.

A withdrawal ends the versions so far, and deletes none of their records, so no number is ever given out again.
"""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Literal
from urllib.parse import unquote

import msgspec

from artifactstore.store import records
from artifactstore.store.disk import list_folder
from artifactstore.store.volume import Volume
from artifactstore.text import timestamp
from manifests.codec import Record
from manifests.digest import Digest
from manifests.errors import BadInputError

NAMES = "names"
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+=/-]{0,79}")
_DIGEST_LIKE = re.compile("[0-9a-fA-F]{12,64}")
_RECORD_FILE = r"v[1-9][0-9]{0,8}\.(json|withdrawn)"


class Version(Record, frozen=True):
    artifact: Digest
    date: str | None = None  # 0.1.0 recorded none
    because: Digest | None = None  # the spec whose gate it had met
    format: Literal[1] = 1


class Withdrawal(Record, frozen=True):
    """Lies beside what was the newest version, and ends that and all before it."""

    date: str
    format: Literal[1] = 1


class Tag(msgspec.Struct, frozen=True):
    """One version of a name."""

    name: str
    version: int
    digest: Digest
    date: str | None = None
    because: Digest | None = None
    withdrawn: str | None = None  # when

    @property
    def ref(self) -> str:
        return f"{self.name}@v{self.version}"


def is_name(name: str) -> bool:
    return bool(_NAME.fullmatch(name)) and not _DIGEST_LIKE.fullmatch(name)


def name_in(ref: str) -> str:
    """A ref without `store:` and without its version."""
    return ref.removeprefix("store:").partition("@")[0]


def require_name(name: str) -> None:
    if not is_name(name):
        raise BadInputError(
            f'"{name}" cannot be a name',
            hint="Use up to 80 letters, digits and . _ - + = /, starting with a letter or digit, and unlike a digest.",
        )


def history(volume: Volume, name: str) -> list[Tag]:
    """What a name has meant, from version 1 on. Empty for a name that does not exist."""
    newest, ends = recorded_numbers(volume, name) if is_name(name) else (0, set())
    tags, withdrawn = [], None
    for number in range(newest, 0, -1):
        if number in ends:
            withdrawn = records.require(volume, withdrawal_name(name, number), Withdrawal).date
        version = records.require(volume, version_name(name, number), Version)
        tags.append(Tag(name, number, version.artifact, version.date, version.because, withdrawn))
    return tags[::-1]


def meaning(volume: Volume, name: str, number: int) -> Digest | None:
    version = records.read(volume, version_name(name, number), Version) if is_name(name) else None
    return version.artifact if version else None


def recorded_numbers(volume: Volume, name: str) -> tuple[int, set[int]]:
    """The newest version's number, whether or not each is there, and those beside which a withdrawal lies."""
    files = [file[1:].split(".") for file in records.names(volume, _folder(name), _RECORD_FILE)]
    newest = max((int(number) for number, _ in files), default=0)
    return newest, {int(number) for number, suffix in files if suffix == "withdrawn"}


def all_names(volume: Volume) -> list[str]:
    listed = set(filter(is_name, map(unquote, list_folder(volume.path(NAMES)))))
    return sorted(name for name in listed if _is_folder(volume.path(_folder(name))))


def _is_folder(path: str) -> bool:
    """Unlike `os.path.isdir`, this raises an I/O error, which would otherwise hide a name from `prune`."""
    with suppress(FileNotFoundError):
        return stat.S_ISDIR(os.stat(path).st_mode)
    return False


def histories(volume: Volume) -> dict[str, list[Tag]]:
    """Those that can be read. The others are named in a warning."""
    with records.passing_over():
        return dict(records.read_each(all_names(volume), lambda name: (name, history(volume, name))))
    return {}


def labels(volume: Volume) -> dict[Digest, list[str]]:
    """The refs by which people know each artifact: `best` for a newest version, `best@v1` for an earlier one."""
    return labels_of(histories(volume).values())


def labels_of(each_history: Iterable[Sequence[Tag]]) -> dict[Digest, list[str]]:
    found: dict[Digest, list[str]] = {}
    for tags in each_history:
        for tag in (tag for tag in tags if not tag.withdrawn):
            found.setdefault(tag.digest, []).append(tag.name if tag is tags[-1] else tag.ref)
    return found


def assign(volume: Volume, name: str, artifact: Digest, because: Digest | None = None) -> Tag:
    """Make `artifact` the name's newest version, unless it is already, and for no other reason."""
    require_name(name)
    while True:
        tags = history(volume, name)
        newest = tags[-1] if tags and not tags[-1].withdrawn else None
        if newest and newest.digest == artifact and because in (None, newest.because):
            volume.disk.flush_names([version_name(name, newest.version)])
            return newest
        if _claim(volume, tag := Tag(name, len(tags) + 1, artifact, timestamp(), because)):
            return tag


def withdraw(volume: Volume, newest: Tag) -> None:
    """End a name. If somebody gives it a newer version meanwhile, that one stands, as if it had come just after."""
    volume.raise_format(2)  # 0.1.0 would go on using the name
    records.create(volume, withdrawal_name(newest.name, newest.version), Withdrawal(newest.withdrawn or timestamp()))


def adopt(volume: Volume, tags: Sequence[Tag]) -> bool:
    """Take over a name's history from elsewhere, if what it has meant here, if anything, is how that history begins."""
    require_name(name := tags[0].name)
    theirs = digests_of(tags)
    while len(ours := digests_of(history(volume, name))) < len(theirs) and ours == theirs[: len(ours)]:
        if _claim(volume, tag := tags[len(ours)]) and tag.withdrawn:
            withdraw(volume, tag)
    return ours == theirs


def digests_of(tags: Sequence[Tag]) -> list[Digest]:
    return [tag.digest for tag in tags]


def version_name(name: str, number: int) -> str:
    return f"{_folder(name)}/v{number}.json"


def withdrawal_name(name: str, number: int) -> str:
    return f"{_folder(name)}/v{number}.withdrawn"


def _claim(volume: Volume, tag: Tag) -> bool:
    return records.create(volume, version_name(tag.name, tag.version), Version(tag.digest, tag.date, tag.because))


def _folder(name: str) -> str:
    # Capitals are escaped too, so that `Best` and `best` stay apart on a case-blind disk.
    return f"{NAMES}/" + re.sub("[A-Z/]", lambda found: f"%{ord(found[0]):02x}", name)
