"""Models as a recipe gives them under `[models]`, where a bare string stands for `source`.

A glob gives a model for each match, and `store:NAME@*` one for each version.
Every name can be a table's cell and a path in zarr.
"""

import os
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

import msgspec
from msgspec.structs import replace

from artifactstore.checkpoints.files import WEIGHT_SUFFIXES
from artifactstore.globs import has_wildcard
from artifactstore.models.versions import Versions
from artifactstore.sources import Source
from artifactstore.store.refs import is_every_version
from manifests.errors import BadInputError, about, suggest
from manifests.spec import Precision

NonEmpty = Annotated[str, msgspec.Meta(min_length=1)]

_LONGEST_NAME = 200  # bytes; file systems stop at 255
_NAME = re.compile(r'(?!__|zarr\.json$)\w[^/\\:*?"<>|]*(?<![. ])')


class Expect(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    sha256: str | None = None  # of the one weights file, or the artifact's digest
    parameters: int | None = None


class ModelRecipe(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    source: NonEmpty | None = None
    like: NonEmpty | None = None  # another model of the recipe, whose keys it has unless it sets them
    base: NonEmpty | None = None  # another model of the recipe, or a source
    adapter: NonEmpty | None = None
    scale: float | None = None  # in place of the adapter's own
    other_base: bool = False  # run the adapter on this base although its lineage names another
    config: NonEmpty | dict[str, Any] | None = None
    tokenizer: NonEmpty | None = None
    loader: NonEmpty | None = None  # FILE.py:FUNCTION
    dtype: Precision | None = None
    chat_template: NonEmpty | None = None  # a Jinja file, a model that has a template, or the template itself
    system: NonEmpty | None = None
    trained_on: NonEmpty | tuple[NonEmpty, ...] = ()
    expect: Expect = Expect()


def expand(models: Mapping[str, str | ModelRecipe], folder: Path, versions: Versions) -> dict[str, ModelRecipe]:
    expanded: dict[str, ModelRecipe] = {}
    taken: dict[str, str] = {}
    written = {label: ModelRecipe(source=each) if isinstance(each, str) else each for label, each in models.items()}
    for label in written:
        with about(f"Model `{label}`"):
            whole = _with_keys_of_like(written, [label])
        for name, recipe in _matches(label, whole, folder, versions):
            require_model_name(name)
            folded = unicodedata.normalize("NFC", name).casefold()
            if folded in taken:
                raise BadInputError(
                    f"The models `{taken[folded]}` and `{name}` would share a folder in the result",
                    hint="Give them names that differ by more than letter case.",
                )
            taken[folded] = name
            expanded[name] = recipe
    return expanded


def _with_keys_of_like(written: Mapping[str, ModelRecipe], chain: Sequence[str]) -> ModelRecipe:
    """Of the last model in a chain, in which each is like the next."""
    recipe = written[chain[-1]]
    if recipe.like is None:
        return recipe
    if recipe.like not in written:
        raise BadInputError(
            f"It is like `{recipe.like}`, which is no model of the recipe", suggest(recipe.like, written)
        )
    if recipe.like in chain:
        raise BadInputError(f"`like` leads back to `{recipe.like}`", hint="Give one of these models a `source`.")
    if recipe.source or recipe.base or recipe.adapter:
        raise BadInputError("`like` gives it another model's weights", hint="Remove `source`, `base` and `adapter`.")
    own, unset = msgspec.structs.asdict(replace(recipe, like=None)), ModelRecipe()
    changes = {key: value for key, value in own.items() if value != getattr(unset, key)}
    return replace(_with_keys_of_like(written, [*chain, recipe.like]), **changes)


def _matches(label: str, recipe: ModelRecipe, folder: Path, versions: Versions) -> Iterator[tuple[str, ModelRecipe]]:
    key, source = ("adapter", recipe.adapter) if recipe.adapter else ("source", recipe.source)
    parsed = Source.parse(source or "", folder)
    if parsed.scheme == "store" and is_every_version(parsed.text):
        for tag in versions.present(label, parsed.text):
            yield f"{label}.v{tag.version}", replace(recipe, **{key: f"store:{tag.ref}"})
        return
    if parsed.scheme != "path" or not parsed.is_glob:
        yield label, recipe
        return
    pattern = Path(parsed.text).expanduser()
    if "**" in pattern.parts:
        raise BadInputError(f"Model `{label}`: {source} has `**`", hint="Use one `*` for each level, as in sweep/*/*.")
    paths = map(Path, parsed.local_matches())
    suffixes = WEIGHT_SUFFIXES if key == "source" else ()
    found = [path for path in paths if (folder / path).is_dir() or path.suffix in suffixes]
    if not found:
        raise BadInputError(f"Model `{label}`: {source} matches no model", hint="Paths are relative to the recipe.")
    for path in found:
        parts = (path if (folder / path).is_dir() else path.with_suffix("")).parts
        varying = [part for part, written in zip(parts, pattern.parts, strict=True) if has_wildcard(written)]
        yield ".".join([label, *varying]), replace(recipe, **{key: os.path.join(".", path)})


def require_model_name(name: str) -> None:
    if not (name.isprintable() and _NAME.fullmatch(name) and len(name.encode()) <= _LONGEST_NAME):
        raise BadInputError(
            f"`{name}` cannot name a model, since it also names a folder in the result",
            hint=f'Start with a letter or digit, keep within {_LONGEST_NAME} bytes, and leave out / \\ : * ? " < > |.',
        )
