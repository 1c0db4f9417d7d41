"""Token tables for every model on every slice, for evaluators that read text, chat or token ids.

No row is cut, and none gets a second start token. Importing this imports no torch.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
import numpy as np
import pyarrow as pa

from artifactstore.checkpoints.adapters import saved_vocabulary
from artifactstore.checkpoints.files import ADAPTER_WEIGHTS, json_in
from artifactstore.checkpoints.safetensors import read_header
from artifactstore.plugin import BaseParams, Encoder, Inputs, ModelFiles
from artifactstore.slices.chat import ChatTemplate, Passage
from artifactstore.slices.chat_templates import choose_templates, unwritten_caveats
from artifactstore.slices.stored import collector_paused
from artifactstore.slices.texts import answered, answers, choice_text, continuation, is_target, says_something
from artifactstore.slices.tokenizer import Ids, Tokenizer, Tokenizers, as_ids
from artifactstore.slices.words import EncodedTexts, Spans
from artifactstore.token_table import TokenRow, from_table
from manifests.codec import fingerprint
from manifests.digest import Digest
from manifests.errors import BadInputError, about
from manifests.rows import Choice, Row
from manifests.spec import Tokens

_WORDS_ONLY = "{% for message in messages %}{{ message.content }}{{ '\\n' }}{% endfor %}"


class PromptParams(BaseParams, frozen=True, kw_only=True):
    bos: Annotated[
        bool | Literal["auto"],
        msgspec.Meta(
            description="A start token: for plain text and where the tokenizer adds one (auto), always, never"
        ),
    ] = "auto"
    chat_template: Annotated[
        str | None, msgspec.Meta(description="A Jinja file, or the name of the model whose template all models use")
    ] = None
    chat_template_kwargs: Annotated[
        dict[str, Any] | None, msgspec.Meta(description="Arguments for the chat template, unless a row has its own")
    ] = None
    unwritten: Annotated[
        Literal["refuse", "allow"], msgspec.Meta(description="For turns, calls or tools that the template leaves out")
    ] = "refuse"


class TextParams(PromptParams, frozen=True, kw_only=True):
    eos: Annotated[bool, msgspec.Meta(description="Add an end token to each text or completion, and score it")] = False
    turns: Annotated[Literal["all", "last"], msgspec.Meta(description="The assistant turns to score")] = "all"

    @staticmethod
    def of(params: PromptParams) -> "TextParams":
        """For an evaluator that offers only some of these."""
        return TextParams(**{key: getattr(params, key) for key in TextParams.__struct_fields__ if hasattr(params, key)})


Params = TypeVar("Params", bound=TextParams)


@dataclass(frozen=True)
class Tokenised(Generic[Params]):
    tokens: dict[tuple[str, str], Tokens]  # by model and slice
    params: Params  # `chat_template` is the template's source, if there are chat rows and all models use one
    notes: list[str]
    tokenizers: dict[str, Any]  # transformers' tokenizer for each model, or None
    templates: dict[str, str]  # each model's chat template, if there are chat rows


def tokenise_text(
    inputs: Inputs,
    params: Params,
    *,
    prompts_only: bool = False,
    keep_unanswered: bool = False,
    around: Callable[["TextEncoder"], Encoder] | None = None,
) -> Tokenised[Params]:
    """With `prompts_only`, each row ends where the model is to go on, and has no spans.

    With `keep_unanswered`, only the rows that do not end with an answer are encoded so, instead of being left out.
    `around` makes an evaluator's own encoder from the one that has each model's tokenizer and template.
    """
    with collector_paused():
        kinds = {name: set(map(_kind, inputs.rows(name))) for name in inputs.slices}
    _require_effect(params, set().union(*kinds.values()))
    loader = Tokenizers()
    tokenizers = {model.name: loader.of(model) for model in inputs.models}
    # A model without a tokenizer reads only ready-made ids, which are taken to mean what they mean to the others.
    assumed = next((each.vocabulary for each in tokenizers.values() if each), fingerprint("token ids"))
    vocabularies = {name: each.vocabulary if each else assumed for name, each in tokenizers.items()}

    notes, templates = [], {}
    if any("chat" in found for found in kinds.values()):
        chosen = choose_templates(inputs.models, vocabularies, params.chat_template, inputs.folder)
        notes, templates = [chosen.note], chosen.sources
        inputs.caveats.extend(chosen.caveats)
    if len(set(vocabularies.values())) > 1 and around is None:
        notes.append("The models' tokenizers differ, so their figures per token cannot be compared.")

    @cache
    def encoder(tokenizer: Tokenizer | None, vocabulary: Digest, template: str | None) -> TextEncoder:
        own = msgspec.structs.replace(params, chat_template=template)
        return TextEncoder(tokenizer, vocabulary, own, prompts_only, keep_unanswered)

    encoders = {name: encoder(each, vocabularies[name], templates.get(name)) for name, each in tokenizers.items()}
    tokens = {}
    checked: set[tuple[Digest, int]] = set()
    for name in inputs.slices:
        for model in inputs.models:
            own = around(encoders[model.name]) if around else encoders[model.name]
            try:
                table = tokens[model.name, name] = inputs.tokenise(name, own, model.name)
            except BadInputError as error:
                raise BadInputError(f"{error.message} (for model {model.name})", error.hint) from None
            if "chat" in kinds[name]:
                inputs.caveats.extend(unwritten_caveats(name, model.name, encoders[model.name].chat.unwritten))
                encoders[model.name].chat.unwritten.clear()
            size, tokenizer = vocabulary_size(model), tokenizers[model.name]
            could_exceed = size and ("ids" in kinds[name] or (tokenizer and tokenizer.largest_id >= size))
            if could_exceed and (table.artifact, size) not in checked:
                _require_ids_below(size, inputs.table(table), name, model.name)
                checked.add((table.artifact, size))
    libraries = {name: tokenizer and tokenizer.library for name, tokenizer in tokenizers.items()}
    shared = next(iter(templates.values())) if len(set(templates.values())) == 1 else None
    return Tokenised(tokens, msgspec.structs.replace(params, chat_template=shared), notes, libraries, templates)


def _require_effect(params: TextParams, kinds: set[str]) -> None:
    unused = [] if "chat" in kinds else ["chat_template", "chat_template_kwargs", "unwritten", "turns"]
    unused += ["eos"] if kinds == {"chat"} else []
    for field in msgspec.structs.fields(params):
        if field.name in unused and getattr(params, field.name) != field.default:
            rows = "every row is chat" if "chat" in kinds else "no row is chat"
            raise BadInputError(
                f"`{field.name}` would have no effect, since {rows}",
                hint="Remove it."
                + ("" if "chat" in kinds else " `chat = true` on a slice makes chat rows of prompts."),
            )


def _kind(row: Row) -> str:
    return "chat" if row.messages is not None else "ids" if row.tokens is not None else "text"


def vocabulary_size(model: ModelFiles) -> int:
    """Or 0, if the config of a user's own architecture does not say. An adapter may have resized it."""
    if model.adapter and (file := model.adapter / ADAPTER_WEIGHTS).exists():
        shapes = {name: tensor.shape for name, tensor in read_header(file, f"The adapter of {model.name}").items()}
        if rows := saved_vocabulary(shapes):
            return max(rows.values())
    config = json_in(model.checkpoint)
    return int(config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size") or 0)


def _require_ids_below(size: int, table: pa.Table, slice_name: str, model: str) -> None:
    for batch in table.to_batches():
        if batch["tokens"].values.to_numpy().max() >= size:
            row = next(row for row in from_table(pa.table(batch)) if row.tokens.max() >= size)
            raise BadInputError(
                f"Slice {slice_name}: row {row.id} has the token id {row.tokens.max()}, "
                f"and the vocabulary of {model} has ids 0 to {size - 1}",
                hint="Use ids, or a tokenizer, made for this model. For a .bin file, check `dtype`.",
            )


@dataclass(frozen=True)
class TextEncoder:
    """Implements `plugin.Encoder`. `params.chat_template` is the template's source."""

    tokenizer: Tokenizer | None
    vocabulary: Digest
    params: TextParams
    prompts_only: bool = False
    keep_unanswered: bool = False

    @cached_property
    def key(self) -> Digest:
        settings = [getattr(self.params, name) for name in TextParams.__struct_fields__]
        settings += [self.prompts_only, self.keep_unanswered]
        return fingerprint([self.tokenizer and self.tokenizer.key, self.vocabulary, settings])

    def encode(self, rows: Sequence[tuple[int, Row]]) -> Iterable[TokenRow | str]:
        return self._encode_plain(rows) or self._encode_each(rows)

    def _encode_plain(self, rows: Sequence[tuple[int, Row]]) -> list[TokenRow] | None:
        """The same in a few array operations, if each row is a whole text that needs nothing but one start token."""
        texts = [row.text for _, row in rows if row.text and row.targets is None]
        if not texts or len(texts) < len(rows) or self.prompts_only or self.params.eos:
            return None
        tokenizer, prefix = self.require_tokenizer(), self._prefix(rows[0][1], as_ids([]), [])
        if not (tokenizer.words and tokenizer.keeps_every_text and len(prefix) == 1):
            return None
        joined = EncodedTexts(texts, tokenizer.words)
        if prefix[0] in joined.ids[starts := joined.bounds[:-1]]:
            return None
        ids, bounds = np.insert(joined.ids, starts, prefix[0]), joined.bounds + np.arange(len(rows) + 1)
        return [
            TokenRow(number, row.id, row.group, ids[start:end], ((1, end - start),), size, row.columns)
            for (number, row), (start, end), size in zip(
                rows, pairwise(bounds.tolist()), joined.sizes.tolist(), strict=True
            )
        ]

    def _encode_each(self, rows: Sequence[tuple[int, Row]]) -> Iterator[TokenRow | str]:
        passages = [self._passages(row) for _, row in rows]
        flat = [passage for of_row in passages for passage in of_row]
        texts, spans = [passage.text for passage in flat], [passage.spans for passage in flat]
        encoded = iter(self.require_tokenizer().encode(texts, spans) if flat else ())
        keeps_all = bool(flat) and self.require_tokenizer().keeps_every_text
        for (number, row), of_row in zip(rows, passages, strict=True):
            if row.tokens is not None:
                yield self._from_ids(number, row, as_ids(row.tokens))
            elif not of_row:
                yield self._why_empty(row)
            for passage in of_row:
                ids, targets = next(encoded)
                size = passage.bytes if keeps_all or self._keeps(passage, ids) else None
                yield self._finish(number, row, ids, targets, size)

    def _keeps(self, passage: Passage, ids: Ids) -> bool:
        tokenizer = self.require_tokenizer()
        if passage.spans == [(0, len(passage.text))]:
            return tokenizer.keeps(passage.text, ids)
        return all(tokenizer.keeps(passage.text[start:end]) for start, end in passage.spans)

    def _as_prompt(self, row: Row) -> bool:
        return self.prompts_only or (self.keep_unanswered and not _ends_with_an_answer(row))

    def _passages(self, row: Row) -> list[Passage]:
        if row.moves is not None:
            raise BadInputError("its rows are chess games", hint='Set `evaluator = "chess"`.')
        if row.choices and isinstance(row.gold, int) and not self._as_prompt(row):
            context, right = self.requests(row)[row.gold]
            size = len(continuation(row, choice_text(row.choices[row.gold])).encode())
            return [Passage(context + right, [(len(context), len(context) + len(right))], size)]
        if row.messages is not None:
            return self._chat_passages(row)
        if self._as_prompt(row):
            text = row.text[: row.targets[0][0]] if row.text and row.targets else row.text or row.prompt
            return [Passage(text, [], None)] if text else []
        if row.text and row.targets is not None:
            return [Passage(row.text, list(row.targets), len("".join(answers(row)).encode()))]
        prompt, answer = row.prompt or "", row.text or row.completion
        if not answer:
            return []
        return [Passage(prompt + answer, [(len(prompt), len(prompt) + len(answer))], len(answer.encode()))]

    def requests(self, row: Row) -> list[tuple[str, str]]:
        """For each of the row's choices, the text before it and the text that is scored."""
        texts = [each for each in row.choices or () if isinstance(each, str)]
        with about(f"row {row.id}"):
            if not texts:
                return [self._as_answer(row, each) for each in row.choices or ()]
            context = self.chat.prompt(row)[0].text if row.messages else row.prompt or ""
        return [(context, continuation(row, each)) for each in texts]

    def _as_answer(self, row: Row, turns: Choice) -> tuple[str, str]:
        """Turns are scored as they are trained on: as the template writes them, with the token that ends them."""
        passages = self.chat.answers(answered(row, turns), last_only=False)
        if not passages or not passages[0].spans:
            raise BadInputError("one of its answers is empty", hint="Correct the row, or leave it out.")
        text, spans, _ = passages[0]
        return text[: spans[0][0]], text[spans[0][0] : spans[-1][1]]

    def _chat_passages(self, row: Row) -> list[Passage]:
        chat = self.chat
        with about(f"row {row.id}"):
            return (
                chat.prompt(row) if self._as_prompt(row) else chat.answers(row, last_only=self.params.turns == "last")
            )

    @cached_property
    def chat(self) -> ChatTemplate:
        # Chat rows turn up unplanned in the training slices of an evaluation on plain text.
        source, arguments = self.params.chat_template or _WORDS_ONLY, self.params.chat_template_kwargs
        return ChatTemplate(source, self.require_tokenizer(), arguments, allow=self.params.unwritten == "allow")

    def _why_empty(self, row: Row) -> str:
        if row.text is not None:
            return "with empty text"
        if self._as_prompt(row):
            return "with an empty prompt"
        if row.messages is not None:
            is_context = any(turn["role"] == "assistant" and not is_target(turn) for turn in row.messages)
            return "with no assistant turn to score" if is_context else "with no assistant turn"
        return "with no completion" if row.completion is None else "with an empty completion"

    def _from_ids(self, number: int, row: Row, ids: Ids) -> TokenRow | str:
        if self._as_prompt(row):
            return self._finish(number, row, ids[: row.answer_start], [], None)
        return self._finish(number, row, ids, row.targets or [(row.answer_start or 0, len(ids))], None)

    def _finish(self, number: int, row: Row, ids: Ids, spans: Spans, size: int | None) -> TokenRow | str:
        """Add the start and end tokens, and move the spans to match."""
        spans = [(start, end) for start, end in spans if start < end]
        if not ids or not (spans or self._as_prompt(row)):
            return "with no tokens to score"
        if self.params.eos and spans and row.messages is None and ids[-1] != (end := self.special("end")):
            ids.append(end)
            spans.append((spans.pop()[0] if spans[-1][1] == len(ids) - 1 else len(ids) - 1, len(ids)))
        prefix = self._prefix(row, ids, spans)
        shift = len(prefix)
        targets = tuple([(start + shift or 1, end + shift) for start, end in spans if end + shift > 1])
        if spans and not targets:
            return "with no tokens to score"
        return TokenRow(
            number, row.id, row.group, np.frombuffer(as_ids(prefix) + ids, np.int32), targets, size, row.columns
        )

    def _prefix(self, row: Row, ids: Ids, spans: Spans) -> list[int]:
        if self.params.bos is True:
            prefix = [self.special("start")]
        elif self.params.bos is False or self.tokenizer is None or row.tokens is not None or row.messages is not None:
            prefix = []
        # A completion with no token of prompt before it is scored like plain text, or its first token would be lost.
        elif self.tokenizer.start is not None and (row.text is not None or (spans and spans[0][0] == 0)):
            prefix = self.tokenizer.prefix or [self.tokenizer.start]
        else:
            prefix = self.tokenizer.prefix
        return [] if ids[: len(prefix)].tolist() == prefix else prefix

    def special(self, which: Literal["start", "end"]) -> int:
        token: int | None = getattr(self.require_tokenizer(), which)
        if token is None:
            key = "bos" if which == "start" else "eos"
            raise BadInputError(f"`{key}` is true, and the tokenizer has no {which} token", hint=f"Remove `{key}`.")
        return token

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise BadInputError(
                "the model has no tokenizer, so it can only read token ids as they are",
                hint="Save a tokenizer in its folder, or name one with the model's `tokenizer` key.",
            )
        return self.tokenizer


@dataclass(frozen=True)
class AroundText:
    """The base of an evaluator's own encoder whose lines still read as text, so that `prepare` can show the first."""

    text: TextEncoder

    @property
    def vocabulary(self) -> Digest:
        return self.text.vocabulary

    @property
    def key(self) -> Digest:
        return fingerprint([self.text.key, type(self).__name__])


def _ends_with_an_answer(row: Row) -> bool:
    if row.messages:
        return is_target(row.messages[-1]) and says_something(row.messages[-1])
    return bool(row.text or row.completion or len(row.tokens or ()) > (row.answer_start or 0))
