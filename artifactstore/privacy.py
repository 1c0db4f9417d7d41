"""What text gives away about this machine: its paths, its files' names and the secrets in its environment."""

import os
import re
from collections.abc import Callable, Iterator
from typing import Any

HIDDEN = "…"

_WORD = r"""[^\s/\\'"`,;:()\[\]{}<>|]++"""
_FOLDER = rf"{_WORD}(?: {_WORD}){{0,3}}[/\\]"
_FILE = rf"{_WORD}(?:(?: {_WORD}){{0,2}} [\w-]+\.[a-z]{{2,11}}\b)?"
_DRIVE = r"[A-Za-z]:\\(?![nrt]\b)(?=\w)"  # and not an escape in a program's source
_ROOT = rf"(?:file://)?/(?!(?:bin|dev|etc|proc|sys|usr)/){_FOLDER}|(?:~[\w.-]*|\.\.)/(?=[\w.])|{_DRIVE}"
_PATH = re.compile(rf"(?<![\w/\\.<*)\]{HIDDEN}-])(?:{_ROOT})(?:{_FOLDER})*(?P<name>{_FILE})?")
_SECRET_VARIABLE = re.compile("(TOKEN|SECRET|PASSWORD|(API|SECRET|SECRET_ACCESS)_KEY)$")
_SHORTEST_SECRET = 12

# What libraries, and nearly everyone, call their files. A name made only of these and numbers says nothing.
_USUAL = """
    adapter added additional args arrow attributes base best bin bpe card chat checkpoint checkpoints ckpt config corpus
    csv data dataset default dev epoch eval final games generation gguf git gitattributes gz held index info iter jinja
    json jsonl last latest license log map md merges model npy of optimizer out parquet part pgn preprocessor pt pth
    pytorch raw readme result rng rows safetensors samples scaler scheduler sentencepiece shard skipped special spiece
    state step tekken template templates test tiktoken tokenizer tokens train trainer training tsv txt val valid
    validation vocab weights zst
"""
_USUAL_WORDS = frozenset(_USUAL.split())


def has_path(text: str) -> bool:
    """Whether it names a place on somebody's machine. The system's own folders do not count."""
    return _PATH.search(text) is not None


def is_path(text: str) -> bool:
    return "\n" not in text and _PATH.match(text) is not None


def without_paths(text: str, *, keep_names: bool = False) -> str:
    return _PATH.sub(rf"{HIDDEN}/\g<name>" if keep_names else HIDDEN, text)


def is_usual_name(path: str) -> bool:
    return _USUAL_WORDS.issuperset(re.findall(r"[^\W\d_]+|\d{7,}", path.lower()))


def is_public_name(source: str) -> bool:
    """Of a source as `Source.name` gives it. An address on the Hub travels with its artifact anyway."""
    return source.startswith("hf://") or is_usual_name(source.removeprefix("store:"))


def secrets_in_environment() -> list[str]:
    values = (value for name, value in os.environ.items() if _SECRET_VARIABLE.search(name))
    return [value for value in values if len(value) >= _SHORTEST_SECRET]


def strings_in(value: Any) -> Iterator[str]:
    """Those at any depth of a JSON value, keys included."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.items() if isinstance(value, dict) else value:
            yield from strings_in(each)


def with_strings(value: Any, change: Callable[[str], str]) -> Any:
    """A JSON value with each string changed. Keys that become equal are numbered, so that no entry is lost."""
    if isinstance(value, list | tuple):
        return [with_strings(each, change) for each in value]
    if not isinstance(value, dict):
        return change(value) if isinstance(value, str) else value
    changed: dict[Any, Any] = {}
    for number, (key, each) in enumerate(value.items(), 1):
        new = with_strings(key, change)
        changed[f"{new} ({number})" if new in changed else new] = with_strings(each, change)
    return changed
