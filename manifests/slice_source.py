"""What a slice was cut from, and how. It is a fact in a note, and so no part of the slice's digest.

A note is not signed. What vouches for a source is that slicing it again gives the slice's digest.
"""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import msgspec

from manifests.artifact import Note
from manifests.digest import Digest

SOURCE = "source"  # the fact's name


class SliceSource(msgspec.Struct, frozen=True):
    name: str | None  # a file's or folder's own name, a ref or a pinned address; None if `push` left it out
    digest: Digest | None  # the SHA-256 of one file, else that of a manifest; None if it could not be hashed
    size: int | None
    files: int
    keys: dict[str, Any]  # those of its recipe that chose and shaped the rows
    withheld: tuple[str, ...] = ()  # the keys that `push` left out


def sources_in(notes: Iterable[Note]) -> list[SliceSource]:
    """One for each way that the rows arrived, the fullest first. A slice of 0.1.0 has none."""
    found = []
    for note in notes:
        with suppress(msgspec.ValidationError):  # users may give facts of their own
            found.append(msgspec.convert(note.facts.get(SOURCE), SliceSource))
    return sorted(found, key=lambda source: (len(source.withheld), source.name is None, source.digest is None))
