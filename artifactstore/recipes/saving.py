"""A recipe that was a dict, as a TOML file that gives the same spec from wherever it lies."""

import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from artifactstore.outputs import is_unedited, write_marked
from manifests.errors import BadInputError

_MARK = "# Written by artstore compare, which replaces it only while it is unedited: {}\n"
_UNPRINTABLE = re.compile("[\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def require_savable(file: Path) -> None:
    if file.suffix != ".toml":
        raise BadInputError(f"{file} cannot be a recipe's name", hint="End it in .toml.")
    if not file.parent.is_dir():
        raise BadInputError(f"There is no folder {file.parent}", hint="Make it, or save the recipe in another.")
    if file.exists() and not is_unedited(file, _MARK):
        raise BadInputError(
            f"{file} exists, and is not a recipe as `compare` saved it",
            hint="It was left as it is. Save under another name, or move this one away.",
        )


def save_recipe(file: Path, recipe: Mapping[str, Any]) -> None:
    """The recipe's paths start from the working folder."""
    require_savable(file)
    folder = os.path.relpath(Path.cwd(), file.parent.resolve())
    text = "\n".join(_lines(recipe if folder == "." else {"folder": folder, **recipe})) + "\n\n"
    try:
        write_marked(file, text.encode(), _MARK)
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
