"""What a ref means: a name, a name with `@vN`, a digest, or the start of just one digest. A name comes first."""

import difflib
import re
from collections.abc import Sequence

from artifactstore.store import names
from artifactstore.store.catalogue import ARTIFACTS, digests_in, has_artifact
from artifactstore.store.disk import exists
from artifactstore.store.spec_layout import SPECS, SpecPaths
from artifactstore.store.volume import Volume
from manifests.digest import PREFIX, Digest, from_hex, short, to_hex
from manifests.errors import BadInputError

_DIGITS = re.compile("[0-9a-f]{1,64}")
_VERSIONED = re.compile(r"(.+)@v(\d{1,9})")


def is_spec(volume: Volume, digest: Digest) -> bool:
    return exists(volume.path(SpecPaths(digest).spec))


def has_spec_records(volume: Volume, digest: Digest) -> bool:
    """Whether a spec is here, or has been approved or sealed here and then lost its file."""
    paths = SpecPaths(digest)
    return any(exists(volume.path(path)) for path in (paths.spec, paths.grants, paths.seal))


def lookup(volume: Volume, ref: str) -> Digest:
    """The digest of the artifact or the spec that `ref` means."""
    ref = ref.removeprefix("store:")
    versioned = _VERSIONED.fullmatch(ref)
    name = versioned[1] if versioned else ref
    if versions := names.history(volume, name):
        return _version(volume, name, versions, int(versioned[2]) if versioned else len(versions))
    matches = _starting_with(volume, ref.removeprefix(PREFIX).lower())
    if len(matches) > 1:
        raise BadInputError(
            f'"{ref}" is the start of {len(matches):,} digests: {", ".join(map(short, matches[:8]))}',
            hint="Give more digits.",
        )
    if not matches:
        nearest = difflib.get_close_matches(name, names.all_names(volume), n=1)
        raise BadInputError(
            f'Nothing in the store at {volume.root} is called "{ref}"',
            hint=f"Did you mean `{nearest[0]}`?" if nearest else "`artstore ls` lists what is there.",
        )
    return matches[0]


def _version(volume: Volume, name: str, versions: Sequence[Digest], number: int) -> Digest:
    if not 1 <= number <= len(versions):
        raise BadInputError(f"{name} has no version {number}", hint=f"Its newest is {name}@v{len(versions)}.")
    if not has_artifact(volume, versions[number - 1]):
        kept = [each for each, digest in enumerate(versions, start=1) if has_artifact(volume, digest)]
        raise BadInputError(
            f"{name}@v{number} ({short(versions[number - 1])}) was removed, or was never pulled",
            hint=f"The newest version that is here is {name}@v{kept[-1]}." if kept else "Add it again.",
        )
    return versions[number - 1]


def _starting_with(volume: Volume, digits: str) -> list[Digest]:
    if not _DIGITS.fullmatch(digits):
        return []
    known = [from_hex(digits)] if len(digits) == 64 else digests_in(volume, ARTIFACTS) + digests_in(volume, SPECS)
    candidates = (digest for digest in known if to_hex(digest).startswith(digits))
    return [digest for digest in candidates if has_artifact(volume, digest) or has_spec_records(volume, digest)]
