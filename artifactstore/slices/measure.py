"""How much a slice holds, in rows, tokens and optimizer steps. A slice is tokenised once for each tokenizer.

What is kept is the number of sequences of each length, from which every other figure follows exactly.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from importlib.metadata import version
from itertools import accumulate as running_totals
from itertools import islice
from pathlib import Path

import msgspec

from artifactstore.checkpoints.files import CONFIG, tokenizer_files
from artifactstore.slices.chat_templates import template_in
from artifactstore.slices.preview import ShownRow, shown, with_all_choices, with_gold
from artifactstore.slices.shots import as_read
from artifactstore.slices.stored import read_rows
from artifactstore.slices.table import TokenCounts, encode_slice
from artifactstore.slices.text_tokens import TextEncoder, TextParams
from artifactstore.slices.texts import is_target
from artifactstore.slices.tokenizer import Tokenizers
from artifactstore.sources import Source, add
from artifactstore.store.artifacts import Artifact
from artifactstore.store.cache import Cache
from artifactstore.store.links import link_artifact
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import count, reasons
from manifests.codec import fingerprint
from manifests.digest import short
from manifests.errors import BadInputError
from manifests.rows import Row
from manifests.spec import Slice


class Lengths(msgspec.Struct, frozen=True):
    min: int
    median: int
    p95: int
    max: int


class Measured(msgspec.Struct, frozen=True, omit_defaults=True):
    """A figure that needs a tokenizer or a `seq_len` is None without one."""

    rows: int
    steps: int | None = None  # in one epoch, with a row in each sequence
    tokens: int | None = None
    targets: int | None = None
    lengths: Lengths | None = None
    left_out: dict[str, int] = {}
    longer_than_seq_len: int | None = None
    packed_steps: int | None = None  # in one epoch, with the rows laid end to end and cut into full sequences

    def lines(self) -> Iterator[tuple[str, str]]:
        """Labels and values, for people."""
        yield "rows", f"{self.rows:,}{reasons(self.left_out)}"
        if self.lengths:
            yield "tokens", f"{self.tokens:,}, of which {self.targets:,} are targets"
            named = msgspec.structs.asdict(self.lengths).items()
            yield "lengths", ", ".join(f"{name} {length:,}" for name, length in named)
        if self.steps is not None:
            over = f" ({count(self.longer_than_seq_len, 'row')} too long)" if self.longer_than_seq_len else ""
            yield "steps", f"{self.steps:,} an epoch with a row in each sequence{over}"
        if self.packed_steps is not None:
            yield "packed", f"{count(self.packed_steps, 'step')} an epoch with the rows packed into full sequences"


def steps_per_epoch(sequences: int, batch: int, accumulate: int = 1) -> int:
    """As transformers' Trainer counts: a last, smaller step is a step. `batch` is the sum over all devices."""
    return -(-sequences // (batch * accumulate))


def measure(
    store: Volume,
    artifact: Artifact,
    *,
    tokenizer: str | None = None,
    seq_len: int | None = None,
    batch: int | None = None,
    accumulate: int | None = None,
) -> Measured:
    """Measure a slice. `tokenizer` is a folder, a ref or an hf:// address; rows of token ids need none."""
    if artifact.kind != "slice":
        raise BadInputError(f"{short(artifact.digest)} is not a slice", hint="Make one with `artstore slice`.")
    rows = artifact.facts.get("rows") or sum(1 for _ in read_rows(artifact))
    per_step = (batch or 1, accumulate or 1)
    steps = steps_per_epoch(rows, *per_step) if batch or accumulate or seq_len else None
    if not (tokenizer or seq_len):
        return Measured(rows, steps)
    with _tokenizer_folder(store, tokenizer) as folder:
        counts = _token_counts(store, Slice(short(artifact.digest), artifact.digest, rows), folder, tokenizer or "")
    measured = Measured(rows, steps, counts.tokens, counts.targets, _lengths(counts), dict(counts.left_out))
    if not seq_len:
        return measured
    return msgspec.structs.replace(
        measured,
        longer_than_seq_len=sum(number for length, number in counts.lengths.items() if length > seq_len),
        packed_steps=steps_per_epoch(counts.tokens // seq_len, *per_step),
    )


class _CachedCounts(msgspec.Struct):
    lengths: dict[int, int]
    targets: int
    left_out: dict[str, int]


_COUNTS = Cache("measures", _CachedCounts)


def _token_counts(store: Volume, bound: Slice, folder: Path | None, name: str) -> TokenCounts:
    key, template = (Tokenizers().key(folder, folder), template_in(folder)) if folder else (None, None)
    asked = fingerprint([bound.artifact, key, template, version("transformers"), version("artstore")])
    if kept := _COUNTS.recall(store, asked):
        return TokenCounts(Counter(kept.lengths), kept.targets, Counter(kept.left_out))
    counts = TokenCounts()
    for _ in encode_slice(store, bound, _encoder(read_rows(resolve(store, bound.artifact)), folder, name), counts):
        pass
    _COUNTS.remember(store, {asked: _CachedCounts(counts.lengths, counts.targets, counts.left_out)})
    return counts


def preview(store: Volume, artifact: Artifact, tokenizer: str | None, rows: int) -> list[ShownRow]:
    first = list(islice(read_rows(artifact), rows))
    with _tokenizer_folder(store, tokenizer) as folder:
        encoder = _encoder(first, folder, tokenizer or "", decodes=True)
        return [with_gold(each, row) for row in first for each in _shown(as_read(row), encoder)]


def _shown(row: Row, encoder: TextEncoder) -> list[ShownRow]:
    readings = [msgspec.structs.replace(row, gold=number) for number in range(len(row.choices or ()))] or [row]
    found = [
        ShownRow(row.id, 0, 0, [], encoded) if isinstance(encoded, str) else shown(encoded, encoder.tokenizer)
        for encoded in encoder.encode(list(enumerate(readings)))
    ]
    return [with_all_choices(found)] if row.choices else found


def _encoder(rows: Iterable[Row], folder: Path | None, name: str, *, decodes: bool = False) -> TextEncoder:
    """For these rows under the default parameters. Token ids need a tokenizer only if it `decodes` them."""
    kinds = {(row.tokens is None, row.messages is not None, _is_unanswered(row)) for row in rows}
    is_text, is_chat, is_unanswered = zip(*kinds, strict=True)
    loader = Tokenizers()
    key, template = (loader.key(folder, folder), template_in(folder)) if folder else (None, None)
    if any(is_text) and key is None:
        problem = f"{name} has no tokenizer" if name else "Reading text as a model does needs a tokenizer"
        raise BadInputError(problem, hint="Give --tokenizer a model's folder, ref or hf:// address.")
    if any(is_chat) and template is None:
        raise BadInputError(f"{name} has no chat template", hint="Name the tokenizer of a chat model.")
    tokenizer = loader.load(folder, folder, name) if folder and (decodes or any(is_text)) else None
    return TextEncoder(tokenizer, fingerprint(key), TextParams(chat_template=template), all(is_unanswered))


def _is_unanswered(row: Row) -> bool:
    if row.choices:
        return False
    if row.messages is not None:
        return not any(map(is_target, row.messages))
    return row.prompt is not None and row.completion is None


def _lengths(counts: TokenCounts) -> Lengths | None:
    lengths = sorted(counts.lengths)
    if not lengths:
        return None
    totals = list(running_totals(counts.lengths[length] for length in lengths))
    median, p95 = (lengths[bisect_left(totals, share * totals[-1])] for share in (0.5, 0.95))
    return Lengths(lengths[0], median, p95, lengths[-1])


@contextmanager
def _tokenizer_folder(store: Volume, source: str | None) -> Iterator[Path | None]:
    if source is None or Path(source).is_dir():
        yield Path(source) if source else None
        return
    if Source.parse(source).is_remote:
        artifact = add(store, source, select=_tokenizer_files, kind="files")
    else:
        artifact = resolve(store, source)
    with link_artifact(store, artifact.digest) as linked:
        # Opening a file checks it. The weights beside these are not read, so they are not hashed.
        for path in _tokenizer_files([entry.path for entry in artifact.manifest.files]):
            artifact.open(path).close()
        linked.lay_out(headers_only=True)
        yield linked.folder


def _tokenizer_files(paths: Sequence[str]) -> list[str]:
    return [*tokenizer_files(paths), *(path for path in paths if path == CONFIG)]
