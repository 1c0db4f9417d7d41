"""Reads a recipe, as a file or a dict. A mistake is reported with its place, and an unknown key with the nearest."""

import re
import tomllib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, TypeVar, get_args, get_origin, get_type_hints

import msgspec
import msgspec.inspect

from artifactstore.models.recipe import ModelRecipe
from artifactstore.slices.recipe import SliceRecipe
from artifactstore.text import parse_duration
from manifests.codec import DEEPEST, is_too_deep
from manifests.errors import BadInputError, RecipeError, suggest
from manifests.spec import DeviceChoice, Gate, Limits, Positive

MOST_BYTES = 10 * 2**20

T = TypeVar("T")


class LimitsRecipe(msgspec.Struct, forbid_unknown_fields=True):
    budget: str = "1h"
    attempts: Positive = 3
    device: DeviceChoice = "any"
    gpus: Positive = 1
    max_dropped: Annotated[int, msgspec.Meta(ge=0)] = 0
    stall: str = "30m"


class RecipeFile(msgspec.Struct, forbid_unknown_fields=True):
    """What `artstore.toml` holds."""

    evaluator: str
    slices: Annotated[dict[str, str | SliceRecipe], msgspec.Meta(min_length=1)]
    title: Annotated[str, msgspec.Meta(max_length=200)] = ""
    models: dict[str, str | ModelRecipe] = {}
    params: dict[str, Any] = {}
    limits: LimitsRecipe = msgspec.field(default_factory=LimitsRecipe)
    gate: Gate = {}
    evidence: dict[str, str] = {}
    folder: str = ""  # where relative paths start, from the recipe's own folder


@dataclass(frozen=True)
class RecipeText:
    """A recipe's text, for placing errors in it. A dict has neither file nor text."""

    file: Path | None = None
    text: str = ""

    def convert(self, value: Any, kind: type[T], *keys: str) -> T:
        try:
            return msgspec.convert(value, kind)
        except msgspec.ValidationError as error:
            problem, _, place = str(error).partition(" - at `$")
            keys = (*keys, *re.findall(r"\.(\w+)", place))
            if unknown := re.fullmatch(r"Object contains unknown field `(.*)`", problem, re.DOTALL):
                known = {field.encode_name for field in _fields_at(kind, place)}
                raise self.error(f"unknown key `{unknown[1]}`", suggest(unknown[1], known), *keys, unknown[1]) from None
            raise self.error(_reworded(problem), _expected(kind, place), *keys) from None

    def error(self, problem: str, hint: str, *keys: str) -> BadInputError:
        line = self._line_of(keys)
        place = f"{self.file or 'The recipe'}{f', line {line}' if line else ''}"
        error = RecipeError(": ".join(filter(None, [place, ".".join(keys), problem])), hint)
        error.keys, error.problem = keys, problem
        return error

    def _line_of(self, keys: tuple[str, ...]) -> int | None:
        """TOML parsers keep no positions, so look for each key after the one that holds it."""
        position = None
        for key in keys:
            pattern = re.compile(rf"""^[^#\n]*?(?<![\w-])["']?{re.escape(key)}["']?\s*[=.\]]""", re.MULTILINE)
            if found := pattern.search(self.text, position or 0):
                position = found.start()
        return None if position is None else self.text.count("\n", 0, position) + 1


@dataclass(frozen=True)
class Recipe:
    source: RecipeText
    title: str
    evaluator: str
    models: dict[str, str | ModelRecipe]
    slices: dict[str, SliceRecipe]
    params: dict[str, Any]  # typed once the evaluator is known
    limits: Limits
    gate: Gate
    evidence: dict[str, str]
    folder: Path


def read_recipe(given: Path | Mapping[str, Any]) -> Recipe:
    """A dict holds what the file would, and its paths start from the working folder."""
    source, document = _parse(given) if isinstance(given, Path) else (RecipeText(), dict(given))
    if isinstance(gate := document.get("gate"), dict):
        _check_gate(source, gate)
    _check_named_entries(source, document)
    written = source.convert(document, RecipeFile)
    slices = {name: SliceRecipe(source=s) if isinstance(s, str) else s for name, s in written.slices.items()}
    limits = _limits(source, written.limits)
    return Recipe(
        source,
        " ".join(written.title.split()),
        written.evaluator,
        written.models,
        slices,
        written.params,
        limits,
        written.gate,
        written.evidence,
        (source.file.parent if source.file else Path()) / written.folder,
    )


def _check_gate(source: RecipeText, table: dict[str, Any], *of_slice: str) -> None:
    """Its values are of three kinds, and msgspec would not say which of them a key takes."""
    for key, value in table.items():
        keys = ("gate", *of_slice, key)
        if key == "require" and of_slice:
            raise source.error("this is for the whole gate", "Put it directly under [gate].", *keys)
        if isinstance(value, dict) and of_slice:
            raise source.error("expected a number", 'Quote a name that has a dot, as in [gate."v1.2"].', *keys)
        if isinstance(value, dict):
            _check_gate(source, value, key)
        elif key == "require" and value not in ("all", "any"):
            raise source.error('expected "all" or "any"', "Choose from: all, any.", *keys)
        elif key != "require" and (isinstance(value, bool) or not isinstance(value, int | float)):
            raise source.error(f"expected a number, got {value!r:.40}", "Write one such as 0.5, without quotes.", *keys)


def _check_named_entries(source: RecipeText, document: dict[str, Any]) -> None:
    """One at a time, because msgspec's errors do not say which key of a table they are about."""
    for section, kind in get_type_hints(RecipeFile).items():
        if get_origin(kind) is dict and isinstance(entries := document.get(section), dict):
            for name, value in entries.items():
                source.convert(value, get_args(kind)[1], section, name)


def _parse(file: Path) -> tuple[RecipeText, dict[str, Any]]:
    if file.is_dir():
        raise BadInputError(f"{file} is a folder, not a recipe", hint="Name the .toml file, or run `artstore init`.")
    if file.suffix in (".json", ".jsonl"):
        raise BadInputError(f"{file} is not a recipe", hint="Name a .toml file. A spec goes to `artstore approve`.")
    if not file.is_file():
        raise BadInputError(f"There is no recipe {file}", hint="`artstore init` writes one to start from.")
    if file.stat().st_size > MOST_BYTES:
        raise BadInputError(f"{file} is over 10 MiB, which is too large for a recipe", hint="Name a TOML recipe.")
    try:
        text = file.read_text("utf-8-sig")
        with suppress(RecursionError):
            if not is_too_deep(document := tomllib.loads(text)):
                return RecipeText(file, text), document
        raise BadInputError(f"{file} is nested too deeply", hint=f"Use at most {DEEPEST} levels of tables and lists.")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BadInputError(f"{file}, line {line}: not UTF-8, which TOML must be", hint="Save it as UTF-8.") from None
    except tomllib.TOMLDecodeError as error:
        hint = 'Mend that line. In TOML a key stands once, and spaces and quotes are plain ones: budget = "10m".'
        raise BadInputError(f"{file} is not valid TOML: {error}", hint) from None


def _limits(source: RecipeText, written: LimitsRecipe) -> Limits:
    values = msgspec.structs.asdict(written)
    for key in ("budget", "stall"):
        try:
            values[key] = parse_duration(values[key])
        except BadInputError as error:
            raise source.error(error.message, error.hint, "limits", key) from None
    if written.gpus > 1 and written.device == "cpu":
        raise source.error('several GPUs, but device = "cpu"', "Remove one of the two.", "limits", "gpus")
    return Limits(**values)


def _reworded(problem: str) -> str:
    for python, toml in {"`str`": "text in quotes", "`object`": "a table", "`array`": "a list"}.items():
        problem = problem.replace(python, toml)
    problem = problem.replace("Object missing required field", "missing key").replace("Invalid enum", "unknown")
    return problem[0].lower() + problem[1:]


def _expected(kind: type, place: str) -> str:
    literals = (each for each in _types_at(kind, place) if isinstance(each, msgspec.inspect.LiteralType))
    choices = [str(value) for each in literals for value in each.values]
    return f"Choose from: {', '.join(choices)}." if choices else "`artstore init` writes a recipe that shows each form."


def _fields_at(kind: type, place: str) -> list[msgspec.inspect.Field]:
    structs = (each for each in _types_at(kind, place) if isinstance(each, msgspec.inspect.StructType))
    return [field for struct in structs for field in struct.fields]


def _types_at(kind: type, place: str) -> list[msgspec.inspect.Type]:
    """The types allowed at a place such as `.expect.rows` inside `kind`."""
    outer, dot, key = re.sub(r"\[.*?\]|`", "", place).rpartition(".")
    if not dot:
        return list(_alternatives(msgspec.inspect.type_info(kind)))
    return [each for field in _fields_at(kind, outer) if field.encode_name == key for each in _alternatives(field.type)]


def _alternatives(kind: msgspec.inspect.Type) -> Iterator[msgspec.inspect.Type]:
    match kind:
        case msgspec.inspect.UnionType():
            for each in kind.types:
                yield from _alternatives(each)
        case msgspec.inspect.Metadata(type=inner) | msgspec.inspect.DictType(value_type=inner):
            yield from _alternatives(inner)
        case msgspec.inspect.CollectionType(item_type=inner):
            yield from _alternatives(inner)
        case _:
            yield kind
