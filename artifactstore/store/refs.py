"""What a ref means: a name, a name with `@vN`, a digest or its first 8 or more digits, or a spec's file."""

import difflib
import os
import re
import shlex
from collections.abc import Sequence
from pathlib import Path

from artifactstore.store import names
from artifactstore.store.artifacts import ARTIFACTS, Artifact, digests_in, has_artifact, load_artifact
from artifactstore.store.specs import SPECS, has_spec_records, is_spec
from artifactstore.store.volume import Volume
from artifactstore.text import day
from manifests.digest import PREFIX, Digest, from_hex, short, to_hex
from manifests.errors import BadInputError, IntegrityError
from manifests.spec import SpecDocument

FEWEST_DIGITS = 8  # with fewer, a mistyped name could be the start of some digest
EVERY_VERSION = "@*"
_DIGITS = re.compile("[0-9a-f]{1,64}")
_VERSIONED = re.compile(r"(.+)@v(\d{1,9})")

LARGEST_SPEC = 64 << 20
_FILE_HINT = "Give a file that `artstore prepare` wrote, or a spec's digest."


def resolve(volume: Volume, ref: str) -> Artifact:
    digest = _stored(volume, ref)
    if is_spec(volume, digest):
        raise BadInputError(f"{ref} is a spec, not an artifact", hint="`artstore ls` lists the artifacts.")
    return load_artifact(volume, digest)


def is_every_version(ref: str) -> bool:
    return ref.endswith(EVERY_VERSION)


def every_version(volume: Volume, ref: str) -> list[names.Tag]:
    """What `NAME@*` means, oldest first: all versions since the name was last withdrawn, also those that are gone."""
    name = ref.removeprefix("store:").removesuffix(EVERY_VERSION)
    return [tag for tag in standing_history(volume, name) if not tag.withdrawn]


def standing_history(volume: Volume, name: str) -> list[names.Tag]:
    """That of a name which exists, and is not withdrawn."""
    if not (tags := names.history(volume, name)):
        raise _unknown(volume, name, name, "Give a name, without a version. `artstore ls` lists them.")
    if tags[-1].withdrawn:
        raise BadInputError(
            f"The name {name} was withdrawn on {day(tags[-1].withdrawn)}",
            hint=f"What it last meant is {tags[-1].ref}, and `artstore tag {tags[-1].ref} {name}` gives it back.",
        )
    return tags


def refs_starting(volume: Volume, start: str) -> list[str]:
    """Names, a name's versions after `@`, and digests once a digit is given. It only lists folders."""
    name, versioned, _ = start.partition("@")
    if versioned:
        found = [f"{name}@v{number + 1}" for number in range(len(names.history(volume, name)))]
    else:
        found = names.all_names(volume)
    if start or not found:
        found += map(short, digests_in(volume, ARTIFACTS) + digests_in(volume, SPECS))
    return [ref for ref in found if ref.startswith(start)]


def specs_starting(volume: Volume, start: str) -> list[str]:
    return [ref for ref in map(short, digests_in(volume, SPECS)) if start and ref.startswith(start)]


def identify(volume: Volume, ref: str) -> Digest:
    """The digest of an artifact or a spec, from a ref of the store or a spec file."""
    if not os.path.isfile(ref):
        return _stored_or_explained(volume, ref)
    try:
        stored = _stored(volume, ref)
    except BadInputError:
        return read_spec_file(Path(ref)).digest
    try:
        in_file = read_spec_file(Path(ref)).digest
    except BadInputError:
        return stored
    if in_file != stored:  # a name may have come from somebody else's push
        raise BadInputError(f"{ref} is both a spec file and a name in the store", f"Write ./{ref} or store:{ref}")
    return stored


def read_spec_file(file: Path) -> SpecDocument:
    if file.suffix == ".toml":
        hint = f"Give the spec that this writes: artstore prepare {shlex.quote(str(file))}"
        raise BadInputError(f"{file} is a recipe, not a spec", hint=hint)
    try:
        if file.stat().st_size > LARGEST_SPEC:
            raise BadInputError(f"{file} is not a spec: it is larger than 64 MiB", hint=_FILE_HINT)
        return SpecDocument.from_json(file.read_text("utf-8-sig").encode(), file)
    except OSError as error:
        cause = error.strerror
    except UnicodeDecodeError:
        cause = "it is not UTF-8 text"
    except IntegrityError as error:
        cause = error.message.removeprefix(f"{file} is damaged: ")
    raise BadInputError(f"{file} cannot be read as a spec: {cause}", hint=_FILE_HINT)


def digest_start(ref: str) -> str | None:
    """The digits of a ref that can be a digest or its start."""
    digits = ref.removeprefix(PREFIX).lower()
    return digits if _DIGITS.fullmatch(digits) and len(digits) >= FEWEST_DIGITS else None


def hint_for_unknown(ref: str, otherwise: str) -> str:
    is_too_short = _DIGITS.fullmatch(ref.removeprefix(PREFIX).lower()) and not digest_start(ref)
    return f"For a digest, give at least {FEWEST_DIGITS} digits." if is_too_short else otherwise


def _stored_or_explained(volume: Volume, ref: str) -> Digest:
    try:
        return _stored(volume, ref)
    except BadInputError:
        if ref.endswith(".json") and not os.path.exists(ref):
            raise BadInputError(f"{ref} does not exist", hint=_FILE_HINT) from None
        if os.path.isdir(ref):
            hint = "A spec is a file that `artstore prepare` writes; `artstore add` stores a folder."
            raise BadInputError(f"{ref} is a folder, and nothing in the store has that name", hint=hint) from None
        raise


def _stored(volume: Volume, ref: str) -> Digest:
    """The digest of the artifact or the spec that `ref` means. A name comes first."""
    ref = ref.removeprefix("store:")
    versioned = _VERSIONED.fullmatch(ref)
    name = versioned[1] if versioned else ref
    if versioned and (meant := names.meaning(volume, name, int(versioned[2]))) and has_artifact(volume, meant):
        return meant  # without reading the others, since a sweep asks for each in turn
    if tags := names.history(volume, name):
        if not versioned and tags[-1].withdrawn:
            tags = standing_history(volume, name)
        return _version(volume, name, names.digests_of(tags), int(versioned[2]) if versioned else len(tags))
    if is_every_version(ref):
        newest = every_version(volume, ref)[-1]
        raise BadInputError(f"{ref} means every version, and only one will do here", f"Name one, such as {newest.ref}")
    matches = _starting_with(volume, digits) if (digits := digest_start(ref)) else []
    if len(matches) > 1:
        raise BadInputError(
            f'"{ref}" is the start of {len(matches):,} digests: {", ".join(map(short, matches[:8]))}',
            hint="Give more digits.",
        )
    if not matches:
        raise _unknown(volume, ref, name, hint_for_unknown(ref, "`artstore ls` lists what is there."))
    return matches[0]


def _unknown(volume: Volume, ref: str, name: str, otherwise: str) -> BadInputError:
    known = {each.lower(): each for each in names.all_names(volume)}
    nearest = [known[each] for each in difflib.get_close_matches(name.lower(), known, n=1)]
    return BadInputError(
        f'Nothing in the store at {volume.root} is called "{ref}"',
        hint=f"Did you mean `{nearest[0]}`?" if nearest else otherwise,
    )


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
    known = [from_hex(digits)] if len(digits) == 64 else digests_in(volume, ARTIFACTS) + digests_in(volume, SPECS)
    candidates = (digest for digest in known if to_hex(digest).startswith(digits))
    return [digest for digest in candidates if has_artifact(volume, digest) or has_spec_records(volume, digest)]
