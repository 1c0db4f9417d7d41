"""Tokenising a slice into its stored token table, which is what an evaluator's `plan` is given.

Each slice is tokenised once for each distinct encoder, a batch at a time. A row that was made from a sample is read
only by a model with its vocabulary, and perhaps only by its author.
"""

import gc
import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from pathlib import Path
from typing import Any

import pyarrow as pa
from msgspec.structs import replace

from artifactstore.plugin import Encoder, ModelFiles
from artifactstore.progress import track
from artifactstore.slices.held_out import shared_runs, with_copied_rows
from artifactstore.slices.preview import shown, with_gold
from artifactstore.slices.shots import as_read
from artifactstore.slices.stored import collector_paused, read_batches, read_rows
from artifactstore.slices.text_tokens import AroundText, TextEncoder
from artifactstore.slices.texts import SYSTEM_ROLES
from artifactstore.sources import add
from artifactstore.store.blobs import materialised
from artifactstore.store.refs import resolve
from artifactstore.store.volume import Volume
from artifactstore.text import count, reasons
from artifactstore.token_table import SCHEMA, TABLE_FILE, TokenRow, from_table, map_table, to_table
from manifests.codec import fingerprint
from manifests.digest import Digest, from_hex
from manifests.errors import BadInputError, about
from manifests.rows import Row
from manifests.samples import Answer, origin_of
from manifests.spec import Slice, Task, Tokens

_OF_ANOTHER = "from another model's samples"
_BATCHES_UNCOLLECTED = 8


@dataclass
class TokenCounts:
    """Exact counts of what an encoder gave."""

    lengths: Counter[int] = field(default_factory=Counter)  # sequences, by their number of tokens
    targets: int = 0
    left_out: Counter[str] = field(default_factory=Counter)
    has_bytes: bool = True

    @property
    def tokens(self) -> int:
        return sum(length * rows for length, rows in self.lengths.items())


def encode_slice(store: Volume, bound: Slice, encoder: Encoder, counts: TokenCounts) -> Iterator[list[TokenRow]]:
    with track(f"Tokenising {bound.name}", bound.rows, "rows") as advance, collector_paused():
        for batches, batch in enumerate(read_batches(resolve(store, bound.artifact)), start=1):
            with about(f"Slice {bound.name}"):
                encoded = list(encoder.encode([(number, as_read(row)) for number, row in batch]))
            rows = [row for row in encoded if not isinstance(row, str)]
            counts.left_out.update(reason for reason in encoded if isinstance(reason, str))
            counts.lengths.update([len(row.tokens) for row in rows])
            counts.targets += sum([end - start for row in rows for start, end in row.spans])
            counts.has_bytes &= None not in [row.bytes for row in rows]
            if rows:
                yield rows
            advance(len(batch))
            if batches % _BATCHES_UNCOLLECTED == 0:
                gc.collect(0)  # an encoder's own cycles must not pile up


class SliceInputs:
    """Implements `plugin.Inputs` over a store."""

    def __init__(self, store: Volume, models: Sequence[ModelFiles], slices: Sequence[Slice], folder: Path) -> None:
        self.models = models
        self.slices = [bound.name for bound in slices]
        self.folder = folder
        self.caveats: list[str] = []
        self._store = store
        self._bound = {bound.name: bound for bound in slices}
        self._tables: dict[tuple[Digest, Digest], tuple[Tokens, Encoder]] = {}  # by slice and encoder
        self._prompted: set[str] = set()  # the models whose own template or system prompt had rows to act on
        self._authors: dict[str, set[Digest | None]] = {}  # by slice

    def rows(self, slice_name: str) -> Iterator[Row]:
        return read_rows(resolve(self._store, self._bound[slice_name].artifact))

    def tokenise(self, slice_name: str, encoder: Encoder, model: str | None = None) -> Tokens:
        bound = self._bound[slice_name]
        of_model = encoder
        if files := next((each for each in self.models if each.name == model), None):
            if slice_name not in self._authors:
                self._authors[slice_name] = _authors_of(self.rows(slice_name))
            of_model = _as_read_by(files, encoder, self._authors[slice_name], slice_name)
            of_model = self._prompted_as(files, of_model, slice_name)
        key = (bound.artifact, of_model.key)
        if key not in self._tables:
            self._tables[key] = self._store_table(bound, of_model), encoder
        return self._tables[key][0]

    def _prompted_as(self, model: ModelFiles, encoder: Encoder, slice_name: str) -> Encoder:
        if not _has_own_prompting(model):
            return encoder
        first_roles = Counter(row.messages[0]["role"] for row in self.rows(slice_name) if row.messages)
        if first_roles or model.weights.digest in self._authors[slice_name]:  # its samples were drawn so
            self._prompted.add(model.name)
        if not (model.weights.system and first_roles):
            return encoder
        if replaced := sum(first_roles[role] for role in SYSTEM_ROLES):
            rows = f"{count(replaced, 'row')} of {slice_name}"
            self.caveats.append(f"In {rows}, the system prompt of {model.name} takes the place of the row's own.")
        return _WithSystem(encoder, model.weights.system)

    def require_prompting_used(self) -> None:
        for model in self.models:
            if _has_own_prompting(model) and model.name not in self._prompted:
                key = "system" if model.weights.system else "chat_template"
                raise BadInputError(
                    f"Model `{model.name}`: `{key}` would have no effect, since it reads no chat row",
                    hint="Remove it. `chat = true` on a slice makes chat rows of prompts.",
                )

    def table(self, tokens: Tokens) -> pa.Table:
        (entry,) = resolve(self._store, tokens.artifact).manifest.files
        with materialised(self._store, entry) as file:
            return map_table(Path(file))

    def task(self, slice_name: str) -> Task | None:
        return self._bound[slice_name].task

    def source_params(self, slice_name: str) -> Mapping[str, Any] | None:
        from artifactstore.results.find import specs_behind  # not at the top, since it imports cryptography

        found = [spec.params for spec in specs_behind(self._store, self._bound[slice_name].artifact)]
        return found[0] if found and all(each == found[0] for each in found) else None

    def first_row(self) -> list[str]:
        """Lines that show the first row that `plan` tokenised as text, in brief."""
        for (source, _), (tokens, own) in self._tables.items():
            if isinstance(encoder := own.text if isinstance(own, AroundText) else own, TextEncoder):
                name = next(name for name, bound in self._bound.items() if bound.artifact == source)
                (row,) = from_table(self.table(tokens).slice(0, 1))
                first = with_gold(
                    shown(row, encoder.tokenizer, brief=True), next(islice(self.rows(name), row.row, None))
                )
                return list(first.lines(f" of {name}"))
        return []

    def audited_slices(self) -> list[Slice]:
        """The slices, with shared runs counted by the encoders that `plan` used. If one loses rows, plan again."""
        return [self._audited(bound) for bound in self._bound.values()]

    def _audited(self, bound: Slice) -> Slice:
        if (found := bound.held_out) is None:
            return bound
        encoders = {
            tokens.artifact: (tokens, encoder)
            for (source, _), (tokens, encoder) in self._tables.items()
            if source == bound.artifact
        }
        shared: dict[int, float] = {}
        for tokens, encoder in encoders.values():
            for row, share in shared_runs(self._store, self.table(tokens), encoder, found.training).items():
                shared[row] = max(share, shared.get(row, 0))
        # Ids and text could not be compared until now. Rows that are allowed may have been counted already.
        if found.uncompared and not (found.action == "allow" and found.overlapping_rows):
            copied = [row for row, share in shared.items() if share > 0.5]
            bound = with_copied_rows(self._store, bound, copied) if copied else bound
        return replace(bound, held_out=replace(bound.held_out or found, rows_with_shared_runs=len(shared)))

    def _store_table(self, bound: Slice, encoder: Encoder) -> Tokens:
        counts = TokenCounts()
        targets = _TargetHash() if any(map(_has_own_prompting, self.models)) else None
        with self._store.writing(), self._store.scratch() as work:
            with pa.OSFile(str(work / TABLE_FILE), "wb") as out, pa.ipc.new_file(out, SCHEMA) as writer:
                for rows in encode_slice(self._store, bound, encoder, counts):
                    writer.write_table(to_table(rows))
                    if targets:
                        targets.add(rows)
            if not counts.lengths:
                raise BadInputError(
                    f"Slice {bound.name} has nothing to evaluate{reasons(counts.left_out)}",
                    hint="Check that the recipe names the right columns.",
                )
            artifact = add(self._store, work / TABLE_FILE, kind="tokens", parents=[bound.artifact], facts={})
        return Tokens(
            artifact.digest,
            encoder.vocabulary,
            rows=counts.lengths.total(),
            tokens=counts.tokens,
            targets=counts.targets,
            longest=max(counts.lengths),
            left_out=dict(sorted(counts.left_out.items())),
            has_bytes=counts.has_bytes,
            target_ids=targets.digest() if targets else None,
        )


def _has_own_prompting(model: ModelFiles) -> bool:
    return bool(model.weights.system or model.weights.chat_template)


class _TargetHash:
    """Of each target's row and id, however a row is cut into sequences."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()

    def add(self, rows: Iterable[TokenRow]) -> None:
        for row in rows:
            for start, end in row.spans:
                self._hash.update((row.tokens[start:end].astype("<i8") + (row.row << 32)).tobytes())

    def digest(self) -> Digest:
        return from_hex(self._hash.hexdigest())


@dataclass(frozen=True)
class _WithSystem:
    """Implements `plugin.Encoder`."""

    encoder: Encoder
    system: str

    @property
    def vocabulary(self) -> Digest:
        return self.encoder.vocabulary

    @property
    def key(self) -> Digest:
        return fingerprint([self.encoder.key, {"system": self.system}])

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterable[TokenRow | str]:
        return self.encoder.encode([(number, self._prompted(row)) for number, row in rows])

    def _prompted(self, row: Row) -> Row:
        if not row.messages:
            return row
        role = row.messages[0]["role"]
        role, turns = (role, row.messages[1:]) if role in SYSTEM_ROLES else ("system", row.messages)
        return replace(row, messages=({"role": role, "content": self.system}, *turns))


@dataclass(frozen=True)
class _AsModel:
    """Implements `plugin.Encoder`."""

    encoder: Encoder
    author: Digest | None

    @property
    def vocabulary(self) -> Digest:
        return self.encoder.vocabulary

    @property
    def key(self) -> Digest:
        return fingerprint([self.encoder.key, self.author])

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow | str]:
        mine = [(number, row) for number, row in rows if self._reads(row)]
        yield from [_OF_ANOTHER] * (len(rows) - len(mine))
        yield from self.encoder.encode(mine)

    def _reads(self, row: Row) -> bool:
        origin = origin_of(row.columns)
        if origin and origin.only_for != self.author:
            return False
        if isinstance(origin, Answer) and origin.vocabulary != self.vocabulary:
            raise BadInputError(
                "its ids were sampled with another vocabulary, and would mean other text to this model",
                hint='Compare models that share a tokenizer, or sample from each and set `answers = "own"`.',
            )
        return True


def _authors_of(rows: Iterable[Row]) -> set[Digest | None]:
    """Whom the rows are for, None being any model. If the first was not made from a sample, no more are read."""
    origins = takewhile(bool, (origin_of(row.columns) for row in rows))
    return {origin.only_for for origin in origins if origin}


def _as_read_by(model: ModelFiles, encoder: Encoder, authors: set[Digest | None], slice_name: str) -> Encoder:
    """The encoder for the rows of a slice that one model reads."""
    if not authors:
        return encoder
    author = None if None in authors else model.weights.digest
    if author not in authors:
        raise BadInputError(
            f"Slice {slice_name} gives each model the rows of its own samples, and has none for these weights",
            hint='Set `answers = "baseline"`, or leave the model out. One that failed no sample has none to correct.',
        )
    return _AsModel(encoder, author)
