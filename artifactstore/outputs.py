"""Writing a file outside the store, where nothing may be replaced but artstore's own output."""

import os
from dataclasses import dataclass
from pathlib import Path

from manifests.digest import digest_of
from manifests.errors import BadInputError

_LARGEST_MARKED = 2**28  # a larger file is not read


def write_whole(file: Path, data: bytes) -> None:
    """Whole or not at all. The caller has made sure that the file may be replaced."""
    target = file.resolve()
    draft = target.with_name(f".artstore-{os.urandom(8).hex()}")
    try:
        with draft.open("xb") as out:
            if target.exists():
                os.fchmod(out.fileno(), target.stat().st_mode & 0o777)  # a private file stays private
            out.write(data)
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        draft.unlink(missing_ok=True)


def require_folder_of(file: Path) -> None:
    if not file.parent.is_dir():
        raise BadInputError(f"There is no folder {file.parent}", hint="Make it, or name a file in another.")


@dataclass(frozen=True)
class MarkedOutput:
    """A kind of file whose last line holds the hash of the rest. It replaces only an empty file or an unedited one."""

    what: str
    last_line: str  # with `{}` for the hash

    def require_replaceable(self, file: Path) -> None:
        require_folder_of(file)
        if file.exists() and not self._is_unedited(file):
            raise BadInputError(
                f"{file} exists, and is not {self.what}",
                hint="It was left as it is. Name another file, or move this one away.",
            )

    def write(self, file: Path, text: str) -> None:
        self.require_replaceable(file)
        write_whole(file, self._marked(text.encode() + b"\n"))

    def _is_unedited(self, file: Path) -> bool:
        if not file.is_file() or file.stat().st_size > _LARGEST_MARKED:
            return False
        data = file.read_bytes()
        return data in (b"", self._marked(data[: -len(self._marked(b""))]))

    def _marked(self, body: bytes) -> bytes:
        return body + self.last_line.format(digest_of(body)).encode() + b"\n"
