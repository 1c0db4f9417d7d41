"""A recipe that was a dict, as a TOML file that gives the same spec from wherever it lies."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from artifactstore.outputs import MarkedOutput
from manifests.errors import BadInputError

_SAVED = MarkedOutput(
    "a recipe as `compare` saved it", "# Written by artstore compare, which replaces it only while it is unedited: {}"
)
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def require_savable(file: Path) -> None:
    if file.suffix != ".toml":
        raise BadInputError(f"{file} cannot be a recipe's name", hint="End it in .toml.")
    _SAVED.require_replaceable(file)


def save_recipe(file: Path, recipe: Mapping[str, Any]) -> None:
    """The recipe's paths start from the working folder."""
    folder = os.path.relpath(Path.cwd(), file.parent.resolve())
    text = "\n".join(_lines(recipe if folder == "." else {"folder": folder, **recipe})) + "\n"
    try:
        _SAVED.write(file, text)
    except UnicodeEncodeError:
        raise BadInputError(f"{file} would hold a name that is not UTF-8", hint="Rename that file.") from None


def toml_value(value: Any) -> str:
    """TOML writes strings, numbers and booleans as JSON does, but for DEL. It has no null."""
    if isinstance(value, Mapping):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(toml_value, value))}]"
    return _UNPRINTABLE.sub(lambda found: f"\\u{ord(found[0]):04x}", json.dumps(value, ensure_ascii=False))


def _lines(recipe: Mapping[str, Any]) -> Iterator[str]:
    yield from _pairs({key: value for key, value in recipe.items() if not isinstance(value, Mapping)})
    for section, table in recipe.items():
        if section == "slices":
            for name, keys in table.items():
                yield from ("", f"[slices.{_key(name)}]", *_pairs(keys))
        elif isinstance(table, Mapping):
            yield from ("", f"[{section}]", *_pairs(table))


def _pairs(table: Mapping[str, Any]) -> list[str]:
    return [f"{_key(key)} = {toml_value(value)}" for key, value in table.items() if value is not None]


def _key(key: str) -> str:
    return key if re.fullmatch("[A-Za-z0-9_-]+", key) else toml_value(key)
