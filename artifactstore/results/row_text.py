"""Whether a result gives away its rows without meaning to: by its labels, or by the reason that a cell was dropped.

A label is a row's id or group, or its value under `by` or `keep`. It is judged by its shape and by the row that it
labels, since no record says which column an id came from. That works as well for a result of an earlier version.
"""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from typing import Literal

import msgspec

from artifactstore.privacy import has_path, strings_in
from artifactstore.results.find import read_result
from artifactstore.store.artifacts import Artifact, find_artifact, load_artifact
from artifactstore.store.specs import is_spec, load_spec
from artifactstore.store.volume import Volume
from manifests.digest import Digest
from manifests.errors import BadInputError
from manifests.result import ROWS_PARQUET, Result
from manifests.rows import ROWS_FILE, Row
from manifests.spec import Spec

QUOTES_A_ROW = "Its message may quote a row, and is only in the log."

_ROWS_PER_HEARTBEAT = 4096

_LONGEST_NAME = 64
_MOST_WORDS = 4
_WORD = re.compile(r"[A-Za-z][a-z]{0,19}|[\w.-]{0,3}|[\d.-]+", re.ASCII)
_NAME = re.compile(r"[\w.:/+@#<>-]+", re.ASCII)
_HASH = re.compile(r"(\w+:)?[0-9a-fA-F_-]+")
_SENTENCE = re.compile(r"\n|\s\S*[.?!:=]$|[。？！，]|[^\x00-\u2e7f]{12}")
_TOKEN_IDS = re.compile(r"\d+(?:(?:, *| +)\d+){2}|\[\d+(?:, *\d+)*\]")
_FILE = re.compile(r"(?i)\.(txt|text|md|raw|jsonl?|csv|tsv|parquet|pgn|html?|pdf|docx?|gz|bz2|xz|zst)$|^\.?/[^/]")
_BETWEEN_IDS = re.compile(r"(?<!\\)/")  # as `cross` joins them

_FRAGMENT = re.compile(r"""(?=(?<!\S)(\S+(?: \S+){3}))|(?=(?<!\w)['"]([^'"]{3,}))|(?=(?<![\w-])([\w-]{10,}))""")

Shape = Literal["word", "name", "phrase", "text"]
Alive = Callable[[], None]


def slice_rows(artifact: Artifact, alive: Alive = lambda: None) -> Iterator[Row]:
    """`BadInputError` if the slice was pulled without its rows."""
    decode = msgspec.json.Decoder(Row).decode
    with artifact.open(ROWS_FILE) as lines:
        for number, line in enumerate(lines, 1):
            if not number % _ROWS_PER_HEARTBEAT:
                alive()
            yield decode(line)


def has_private_labels(store: Volume, spec: Spec, result: Result, artifact: Artifact) -> bool:
    """Whether a sealed result's labels are row text or files' names. When in doubt, they are."""
    if result.labels_are_names:
        return False
    with suppress(BadInputError):
        return slices_have_private_labels(store, spec)
    return not _shows_only_names(artifact)


def slices_have_private_labels(store: Volume, spec: Spec, alive: Alive = lambda: None) -> bool:
    slices = [(load_artifact(store, digest), keep) for digest, keep in {(s.artifact, s.keep) for s in spec.slices}]
    if any(labels_are_private(slice_rows(each, alive), keep) for each, keep in slices):
        return True
    return any(_hands_down_private_labels(store, parent) for each, _ in slices for parent in each.parents)


def labels_are_private(rows: Iterable[Row], keep: Sequence[str] = ()) -> bool:
    """A short label may stand in its row by chance, so it counts only if that is so in most rows."""
    labelled: Counter[str] = Counter()
    repeating: Counter[str] = Counter()
    for number, row in enumerate(rows):
        labels = [("id", None if row.id == str(number) else row.id), ("group", row.group), *row.by.items()]
        for field, label in (*labels, *((name, row.columns.get(name)) for name in keep)):
            if isinstance(label, list | dict):
                return True
            if label and isinstance(label, str):
                found = _found_in(row, label)
                if found == "surely":
                    return True
                labelled[field] += 1
                repeating[field] += found == "perhaps"
    return any(2 * repeating[field] > total for field, total in labelled.items())


def quotes_a_row(store: Volume, spec: Spec, slice_name: str, message: str, alive: Alive = lambda: None) -> bool:
    """Whether a failure's message holds token ids, or a stretch of a row. With no rows to compare, any quote does."""
    if message == QUOTES_A_ROW:
        return False
    if _TOKEN_IDS.search(re.sub(r"(?i)(size|shape)\W*[\d, ]+", "", message)):
        return True
    found = {"".join(match) for match in _FRAGMENT.findall(message)}
    fragments = [each for each in found if not _WORD.fullmatch(each) or f"'{each}'" in message]
    digest = spec.slice_named(slice_name).artifact
    with suppress(BadInputError):
        rows = slice_rows(load_artifact(store, digest), alive)
        passages = (passage for row in rows for passage in (*_passages(row), *strings_in([*row.columns.values()])))
        return any(_overlap(passage, message, fragments) for passage in passages)
    return bool(re.search(r"""(?<!\w)['"]""", message))


def _overlap(passage: str, message: str, fragments: Iterable[str]) -> bool:
    return (passage in message and _shape(passage) != "word") or any(each in passage for each in fragments)


def _found_in(row: Row, label: str) -> Literal["surely", "perhaps", "no"]:
    parts = _parts(label)
    if any(shape == "text" for _, shape in parts):
        return "surely"
    found: Literal["perhaps", "no"] = "no"
    for passage in _passages(row):
        for part, shape in parts:
            if part in passage:
                is_whole = part == passage.strip()
                if shape == "phrase" and (is_whole or part.count(" ") > 1):
                    return "surely"
                # A word within a row is its topic, as "poet" is of "You are a poet."
                if shape != "word" or (is_whole and part == label):
                    found = "perhaps"
    return found


@lru_cache(maxsize=1024)
def _parts(label: str) -> list[tuple[str, Shape]]:
    if _FILE.search(label) or has_path(label):
        return [(label, "text")]
    parts = (part.replace("\\/", "/") for part in _BETWEEN_IDS.split(label))
    return [(part, _shape(part)) for part in parts if part]


def _shape(part: str) -> Shape:
    if _WORD.fullmatch(part):
        return "word"
    if (len(part) > _LONGEST_NAME and not _HASH.fullmatch(part)) or _FILE.search(part):
        return "text"
    if _NAME.fullmatch(part):
        return "name"
    return "text" if len(part.split()) > _MOST_WORDS or _SENTENCE.search(part) or _TOKEN_IDS.search(part) else "phrase"


def _passages(row: Row) -> list[str]:
    passages = [each for each in (row.text, row.prompt, row.completion, row.moves and " ".join(row.moves)) if each]
    if row.messages:
        passages += strings_in([turn.get("content") for turn in row.messages])
    if row.gold is not None or row.shots:
        answers = (each if isinstance(each, str) else [turn["content"] for turn in each] for each in row.choices or ())
        passages += filter(None, strings_in([*answers, row.gold, row.shots if isinstance(row.shots, str) else None]))
    return passages


def _hands_down_private_labels(store: Volume, parent: Digest) -> bool:
    """Rows that were made from samples keep their prompts' labels, and hold those prompts only as token ids."""
    artifact = find_artifact(store, parent)
    if artifact is None or artifact.kind != "result" or artifact.only_named:
        return False
    result = read_result(artifact)
    if not is_spec(store, result.spec):
        return not result.labels_are_names and not _shows_only_names(artifact)
    return has_private_labels(store, load_spec(store, result.spec).spec, result, artifact)


def _shows_only_names(artifact: Artifact) -> bool:
    """For a result whose slices are not here."""
    import pyarrow.parquet as pq

    with suppress(BadInputError), artifact.open(ROWS_PARQUET) as file:
        table = pq.ParquetFile(file).read(["id", "group"])
        labels = (str(label) for column in table.columns for label in column.unique().drop_null().to_pylist())
        return bool(table.columns) and all(shape in ("word", "name") for each in labels for _, shape in _parts(each))
    return False
