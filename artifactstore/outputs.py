"""Writing a file outside the store. The caller has made sure that whatever it replaces is artstore's own output."""

import os
from pathlib import Path

from manifests.digest import digest_of

_LARGEST_MARKED = 2**28  # a larger file is not read


def write_whole(file: Path, data: bytes) -> None:
    """Whole or not at all."""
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


def write_marked(file: Path, body: bytes, mark: str) -> None:
    """With a last line, `mark`, whose `{}` holds the hash of the rest."""
    write_whole(file, body + _last_line(body, mark))


def is_unedited(file: Path, mark: str) -> bool:
    """Whether the file is empty or still as `write_marked` wrote it, and so holds nothing of its own."""
    if not file.is_file() or file.stat().st_size > _LARGEST_MARKED:
        return False
    data = file.read_bytes()
    body = data[: -len(_last_line(b"", mark))]
    return data in (b"", body + _last_line(body, mark))


def _last_line(body: bytes, mark: str) -> bytes:
    return mark.format(digest_of(body)).encode()
