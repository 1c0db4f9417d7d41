"""A report's file. Its last line holds the hash of the rest, and only a file whose last line still does is replaced.

So a model card that began as a report is as safe as any other file.
"""

import os
import secrets
from pathlib import Path

from manifests.digest import digest_of
from manifests.errors import BadInputError

_LARGEST = 2**28  # a larger file is no report, and is not read


def require_replaceable(file: Path) -> None:
    if not file.parent.is_dir():
        raise BadInputError(f"There is no folder {file.parent}", hint="Make it, or name another file with -o.")
    if file.exists() and not (file.is_file() and _holds_nothing_of_its_own(file)):
        raise BadInputError(
            f"{file} exists, and is not an earlier report as artstore wrote it",
            hint="It was left as it is. Name another file with -o, or move this one away.",
        )


def write_report(file: Path, text: str) -> None:
    """Whole or not at all."""
    require_replaceable(file)
    target, body = file.resolve(), text.encode() + b"\n"
    draft = target.with_name(f".artstore-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as out:
            if target.exists():
                os.fchmod(out.fileno(), target.stat().st_mode & 0o777)  # a private report stays private
            out.write(body + _mark(body))
        draft.replace(target)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(file)) from None
    finally:
        draft.unlink(missing_ok=True)


def _mark(body: bytes) -> bytes:
    return f"<!-- artstore report {digest_of(body)} -->\n".encode()


def _holds_nothing_of_its_own(file: Path) -> bool:
    if file.stat().st_size > _LARGEST:
        return False
    data = file.read_bytes()
    body = data[: -len(_mark(b""))]
    return data in (b"", body + _mark(body))
