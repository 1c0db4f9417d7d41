"""A manifest's paths, which may come from anyone: none leaves its folder, and none is written over another."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from artifactstore.store.disk import folders_of
from manifests.artifact import Manifest
from manifests.errors import BadInputError, IntegrityError

_HINT = "artstore never writes such a manifest. Do not trust the place that it came from."


def require_safe_paths(manifest: Manifest) -> None:
    paths = [entry.path for entry in manifest.files]
    for path in paths:
        enclosed = f"/{path}/"
        if "//" in enclosed or "/../" in enclosed or "/./" in enclosed or "\0" in path:
            raise IntegrityError(f'A manifest holds the path "{path}", which is not inside its folder', hint=_HINT)
    if paths != sorted(set(paths)):
        raise IntegrityError("A manifest's paths are repeated or out of order", hint=_HINT)
    if clashes := set(paths).intersection(folders_of(paths)):
        raise IntegrityError(f'A manifest holds "{min(clashes)}" both as a file and as a folder', hint=_HINT)


@contextmanager
def laid_out(manifest: Manifest, folder: str) -> Iterator[None]:
    """Make a manifest's folders inside a new one, for the caller to create each file in, exclusively."""
    require_safe_paths(manifest)
    try:
        for inner in folders_of(entry.path for entry in manifest.files):
            os.mkdir(f"{folder}/{inner}")
        yield
    except FileExistsError as error:
        path = os.path.relpath(error.filename2 or error.filename, folder)
        raise BadInputError(
            f'This disk cannot tell "{path}" from another path in the artifact that differs only in case or accents',
            hint="Use a folder on a case-sensitive disk.",
        ) from None
