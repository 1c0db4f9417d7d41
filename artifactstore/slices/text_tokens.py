"""Token tables for every model on every slice, for evaluators that read text. Importing this imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import msgspec
import pyarrow.compute as pc

from artifactstore.plugin import Inputs, ModelFiles
from artifactstore.slices.chat import choose_template
from artifactstore.slices.text_encoder import TextEncoder, TextParams
from artifactstore.slices.tokenizer import Tokenizer, Tokenizers, read_json
from manifests.codec import fingerprint
from manifests.digest import Digest
from manifests.errors import BadInputError
from manifests.spec import Tokens

__all__ = ["TextParams", "Tokenised", "tokenise_text"]

Params = TypeVar("Params", bound=TextParams)


@dataclass(frozen=True)
class Tokenised(Generic[Params]):
    tokens: dict[tuple[str, str], Tokens]  # by model and slice
    params: Params  # `chat_template` is the template's source, if any slice has chat rows
    notes: list[str]
    tokenizers: dict[str, Any]  # transformers' tokenizer for each model, or None


def tokenise_text(inputs: Inputs, params: Params, *, prompts_only: bool = False) -> Tokenised[Params]:
    """With `prompts_only`, each row ends where the model is to go on, and has no spans."""
    notes = []
    template = None
    if any(row.messages is not None for name in inputs.slices for row in inputs.rows(name)):
        template, note = choose_template(inputs.models, params.chat_template, inputs.folder)
        notes.append(note)
    params = msgspec.structs.replace(params, chat_template=template)

    loader = Tokenizers()
    tokenizers = {model.name: loader.of(model) for model in inputs.models}
    encoders = _encoders(tokenizers, params, prompts_only)
    if len({encoder.vocabulary for encoder in encoders.values()}) > 1:
        notes.append("The models' tokenizers differ, so their figures per token cannot be compared.")

    tokens = {}
    largest_ids: dict[Digest, int] = {}
    for name in inputs.slices:
        for model in inputs.models:
            try:
                table = tokens[model.name, name] = inputs.tokenise(name, encoders[model.name], model.name)
            except BadInputError as error:
                raise BadInputError(f"{error.message} (for model {model.name})", error.hint) from None
            if table.artifact not in largest_ids:
                largest_ids[table.artifact] = pc.max(pc.list_flatten(inputs.table(table)["tokens"])).as_py()
            _require_in_vocabulary(inputs, model, name, table, largest_ids[table.artifact])
    libraries = {name: tokenizer and tokenizer.library for name, tokenizer in tokenizers.items()}
    return Tokenised(tokens, params, notes, libraries)


def _encoders(
    tokenizers: Mapping[str, Tokenizer | None], params: TextParams, prompts_only: bool
) -> dict[str, TextEncoder]:
    # A model without a tokenizer reads only ready-made ids, which are taken to mean what they mean to the others.
    assumed = next((each.vocabulary for each in tokenizers.values() if each), fingerprint("token ids"))
    shared = {
        each: TextEncoder(each, each.vocabulary if each else assumed, params, prompts_only)
        for each in tokenizers.values()
    }
    return {name: shared[tokenizer] for name, tokenizer in tokenizers.items()}


def _require_in_vocabulary(inputs: Inputs, model: ModelFiles, name: str, tokens: Tokens, largest: int) -> None:
    config = read_json(model.checkpoint / "config.json")
    size = config.get("vocab_size") or (config.get("text_config") or {}).get("vocab_size")
    if size is None or largest < size:
        return
    table = inputs.table(tokens)
    outside = pc.greater_equal(ids := pc.list_flatten(table["tokens"]), size)
    position = pc.index(outside, True).as_py()
    line = pc.list_parent_indices(table["tokens"])[position].as_py()
    raise BadInputError(
        f"Slice {name}: row {table['id'][line]} has the token id {ids[position]}, "
        f"and the vocabulary of {model.name} has ids 0 to {size - 1}",
        hint="Use ids, or a tokenizer, made for this model. For a .bin file, check `dtype`.",
    )
