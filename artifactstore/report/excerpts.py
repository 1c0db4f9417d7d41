"""The rows that a result's views point to, with their samples, cut to a length that a page can hold."""

import json
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import islice, takewhile
from string import ascii_uppercase

from tokenizers import Tokenizer

from artifactstore.privacy import without_paths
from artifactstore.slices.texts import choice_text
from artifactstore.store.artifacts import Artifact, load_artifact
from artifactstore.store.blobs import read_blob
from artifactstore.store.volume import Volume
from artifactstore.text import count, shorten
from manifests.codec import decode
from manifests.errors import BadInputError
from manifests.result import Examples, Result
from manifests.rows import ROWS_FILE, Row
from manifests.samples import SAMPLES_FILE, Sample, Slot
from manifests.spec import Spec

MOST_CHARACTERS = 360  # of one quote
MOST_IN_A_NAME = 60
MOST_MESSAGES = 4  # the last ones, since the answer is what is scored
_TOKENIZER_FILE = "tokenizer.json"


@dataclass(frozen=True)
class Quote:
    label: str
    text: str
    omitted: int = 0  # characters
    ending: str = ""  # what follows those, where the end matters


@dataclass(frozen=True)
class Option:
    letter: str
    quote: Quote
    is_right: bool


@dataclass(frozen=True)
class Excerpt:
    id: str
    group: str | None
    quotes: Sequence[Quote]
    choices: Sequence[Option] = ()
    samples: Mapping[str, Quote] = field(default_factory=dict)  # each model's first


def read_excerpts(
    store: Volume, spec: Spec, result: Result, files: Artifact | None = None, *, quote: bool
) -> dict[tuple[str, int], Excerpt]:
    """By slice and row number; without `quote`, only labels. A slice that was pulled without its bytes gives none."""
    views = [view for view in result.views if isinstance(view, Examples)]
    wanted: dict[str, set[int]] = defaultdict(set)
    for view in views:
        wanted[view.slice].update(view.rows)
    decoder = _Decoder(store, spec)
    samples = _samples(files, views, decoder) if quote and files else {}

    def excerpt(row: Row, place: tuple[str, int]) -> Excerpt:
        labels = _label(row.id), row.group and _label(row.group)
        if not quote:
            return Excerpt(*labels, quotes=[])
        return Excerpt(*labels, list(_quotes(row, decoder)), list(_options(row)), samples.get(place, {}))

    return {
        (bound.name, number): excerpt(row, (bound.name, number))
        for bound in spec.slices
        if wanted[bound.name]
        for number, row in _rows(load_artifact(store, bound.artifact), wanted[bound.name])
    }


def _samples(
    files: Artifact, views: Sequence[Examples], decoder: "_Decoder"
) -> dict[tuple[str, int], dict[str, Quote]]:
    wanted = {(model, view.slice, row) for view in views for model in view.samples for row in view.rows}
    found: dict[tuple[str, int], dict[str, Quote]] = defaultdict(dict)
    if wanted and _has_bytes(files, SAMPLES_FILE):
        with files.open(SAMPLES_FILE) as lines:
            for line in takewhile(lambda _: wanted, lines):
                slot = decode(line, Slot, SAMPLES_FILE)
                if (key := (slot.model, slot.slice, slot.row)) in wanted:
                    wanted.remove(key)
                    found[slot.slice, slot.row][slot.model] = _sample(decode(line, Sample, SAMPLES_FILE), decoder)
    return found


def _sample(sample: Sample, decoder: "_Decoder") -> Quote:
    label = f"{sample.model}'s sample" + (", cut short" if sample.finish_reason == "length" else "")
    if marked := sample.marked:
        answer = "no answer" if marked.answer is None else f"the answer {shorten(marked.answer, MOST_IN_A_NAME)}"
        label += f": {answer}, which is {'right' if marked.correct else 'wrong'}"
    return decoder.quote(label, sample.completion_ids) if sample.text is None else _with_ending(label, sample.text)


def _options(row: Row) -> Iterator[Option]:
    for number, choice in enumerate(row.choices or ()):
        letter = ascii_uppercase[number] if len(row.choices or ()) <= len(ascii_uppercase) else str(number)
        yield Option(letter, _quote("", choice_text(choice)), number == row.gold)


def _rows(artifact: Artifact, numbers: Collection[int]) -> Iterator[tuple[int, Row]]:
    if _has_bytes(artifact, ROWS_FILE):
        with artifact.open(ROWS_FILE) as lines:
            for number, line in enumerate(islice(lines, max(0, *numbers) + 1)):
                if number in numbers:
                    yield number, decode(line, Row, ROWS_FILE)


def _has_bytes(artifact: Artifact, path: str) -> bool:
    try:
        artifact.require_bytes([artifact.entry(path)])
    except BadInputError:
        return False
    return True


class _Decoder:
    """Shows token ids as the first model's tokenizer reads them, or as numbers if there is none that can."""

    def __init__(self, store: Volume, spec: Spec) -> None:
        self._store, self._models = store, spec.models

    def quote(self, part: str, ids: Sequence[int]) -> Quote:
        if self._tokenizer and all(map(self._tokenizer.id_to_token, set(ids))):
            return _quote(f"{part}, decoded", self._tokenizer.decode(list(ids), skip_special_tokens=False))
        return _quote(f"{part}, as ids", " ".join(map(str, ids)))

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        for digest in reversed(self._models[0].weights.artifacts if self._models else ()):
            artifact = load_artifact(self._store, digest)
            if _has_bytes(artifact, _TOKENIZER_FILE):
                try:
                    return Tokenizer.from_buffer(read_blob(self._store, artifact.entry(_TOKENIZER_FILE).digest))
                except ValueError:  # a run on token ids never read it, so it may be anything
                    return None
        return None


def _label(label: str) -> str:
    return shorten(without_paths(label, keep_names=True), MOST_IN_A_NAME)


def _quotes(row: Row, decoder: _Decoder) -> Iterator[Quote]:
    for label, text in (("", row.text), ("prompt", row.prompt), ("completion", row.completion)):
        if text is not None:
            yield _quote(label, text) if row.gold is None else _with_ending(label, text)
    if row.messages:
        if earlier := row.messages[:-MOST_MESSAGES]:
            yield Quote(f"after {count(len(earlier), 'earlier message')}", "")
        for message in row.messages[-MOST_MESSAGES:]:
            content = message.get("content") or {key: value for key, value in message.items() if key != "role"}
            text = content if isinstance(content, str) else json.dumps(content, ensure_ascii=False)
            yield _quote(shorten(str(message.get("role")), MOST_IN_A_NAME), text)
    if row.tokens and row.answer_start:
        yield decoder.quote("prompt", row.tokens[: row.answer_start])
        yield decoder.quote("completion", row.tokens[row.answer_start :])
    elif row.tokens:
        yield decoder.quote("tokens", row.tokens)
    if row.moves:
        yield _quote("", " ".join(row.moves))
    if isinstance(row.gold, str):
        yield _with_ending("gold", row.gold)


def _quote(label: str, text: str) -> Quote:
    return Quote(label, text[:MOST_CHARACTERS], max(0, len(text) - MOST_CHARACTERS))


def _with_ending(label: str, text: str) -> Quote:
    """The middle is left out, since a question or an answer stands last."""
    if len(text) <= MOST_CHARACTERS:
        return Quote(label, text)
    return Quote(label, text[: MOST_CHARACTERS // 2], len(text) - MOST_CHARACTERS, text[-MOST_CHARACTERS // 2 :])
