"""An artifact: a manifest that has been checked against its digest, with the notes that lie beside it."""

import os
import shlex
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO, get_args

from artifactstore.store.blobs import blob_file, blob_stamp, broken
from artifactstore.store.disk import blocks_of
from artifactstore.store.hashing import hash_blocks
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Kind, Manifest, Note
from manifests.digest import Digest, short
from manifests.errors import BadInputError

_KINDS: tuple[Kind, ...] = get_args(Kind)  # the most telling first


@dataclass(frozen=True)
class Artifact:
    digest: Digest
    manifest: Manifest = field(repr=False, compare=False)
    notes: tuple[Note, ...] = field(repr=False, compare=False)
    volume: Volume = field(repr=False, compare=False)
    only_named: bool = field(default=False, repr=False, compare=False)  # pulled without its bytes, on purpose

    @property
    def kind(self) -> Kind:
        return min((note.kind for note in self.notes), key=_KINDS.index, default="files")

    @property
    def facts(self) -> dict[str, Any]:
        """What is known without loading anything, such as a checkpoint's architecture or a slice's rows."""
        kind = self.kind
        return {name: value for note in self.notes if note.kind == kind for name, value in note.facts.items()}

    @property
    def parents(self) -> tuple[Digest, ...]:
        return tuple(dict.fromkeys(parent for note in self.notes for parent in note.parents))

    @property
    def origins(self) -> tuple[str, ...]:
        return tuple(sorted({note.origin for note in self.notes if note.origin}))

    def entry(self, path: str) -> Entry:
        if path not in self._entries:
            raise BadInputError(
                f'{short(self.digest)} has no file "{path}"', hint=f"`artstore show {short(self.digest)}` lists them."
            )
        return self._entries[path]

    def open(self, path: str) -> BinaryIO:
        """Open one file for reading, after hashing it in full."""
        entry = self.entry(path)
        self.require_bytes([entry])
        try:
            file = open(blob_file(self.volume, entry.digest), "rb")  # noqa: SIM115 (the caller closes it)
        except FileNotFoundError:
            raise broken(self.volume, entry.digest, path) from None
        if hash_blocks(blocks_of(file.fileno())) != entry.digest:
            file.close()
            raise broken(self.volume, entry.digest, path)
        os.lseek(file.fileno(), 0, os.SEEK_SET)
        return file

    def get(self, dest: Path | str) -> Path:
        """Copy the files into the new or empty folder `dest`, checking each."""
        from artifactstore.store.checkout import check_out

        self.require_bytes(self.manifest.files)
        check_out(self.volume, self.manifest, Path(dest))
        return Path(dest)

    def require_bytes(self, entries: Iterable[Entry]) -> None:
        """Refuse files that were never meant to be here, in other words than those for damage."""
        if self.only_named and any(blob_stamp(self.volume, entry.digest) is None for entry in entries):
            source = self.origins[0] if self.origins else "SOURCE"
            raise BadInputError(
                f"{short(self.digest)} is only named in this store: it was pulled without its files",
                hint=f"Bring them in with `artstore add {shlex.quote(source)}`.",
            )

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return {entry.path: entry for entry in self.manifest.files}
