"""Answers a chunk's requests: likelihoods, and text that is generated until a stop string.

Each model reads as much as its own context holds, as under lm-eval, and a longer request loses its start.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import msgspec
import pyarrow as pa
from msgspec import Meta

from artifactstore.plugin import BaseParams, Chunk, ModelFiles
from artifactstore.progress import Advance, rescaled
from artifactstore.slices.tokenizer import Tokenizers
from artifactstore.token_table import TokenRow
from evaluators.engine.params import Dtype
from evaluators.engine.sample_text import StopStrings, end_tokens
from evaluators.facts import LABELS, Facts
from evaluators.likelihoods import score_requests
from manifests.codec import fingerprint
from manifests.spec import Positive

if TYPE_CHECKING:
    from evaluators.engine.model import Model

DEFAULT_CONTEXT = 2048  # lm-eval's, for a model that has no limit
GENERATION = "generation"  # among a line's columns, unless it asks for likelihoods

_TYPES = {"logprobs": pa.float64(), "is_greedy": pa.bool_(), "texts": pa.large_string()}


class Params(BaseParams, frozen=True, kw_only=True):
    summary_only: ClassVar = ("chat_template", "chat_template_kwargs", "max_gen_toks", "samples")

    dtype: Dtype = "float32"
    context: Annotated[
        Positive | None, Meta(description="The most tokens that a model reads at once; by default, its own limit")
    ] = None
    chat_template: Annotated[
        str | None, Meta(description="For slices with chat = true: a Jinja file, or the model whose template all use")
    ] = None
    chat_template_kwargs: Annotated[dict[str, Any] | None, Meta(description="Arguments for the chat template")] = None
    max_gen_toks: Annotated[
        Positive | None, Meta(description="The most tokens that are generated, in place of each task's own limit")
    ] = None
    seed: Annotated[int, Meta(description="For tasks that sample. With a document's id, it seeds each sample")] = 0
    samples: Annotated[bool, Meta(description="Put the generated text into the result's rows.parquet")] = False


class _Generation(msgspec.Struct, frozen=True):
    until: tuple[str, ...]
    max_gen_toks: int
    temperature: float
    top_p: float
    repeats: int


def respond(chunk: Chunk, params: Params) -> pa.Table:
    """For each line, a list of log-probabilities with one of whether each is greedy, or else a list of texts."""
    from evaluators.engine.checkpoint import context_of
    from evaluators.engine.loading import load_models

    (model,), (files,) = load_models(chunk.models, params.dtype, chunk.device), chunk.models
    context = params.context or context_of(model.module, files.checkpoint) or DEFAULT_CONTEXT
    alike = defaultdict(list)
    for line in chunk.rows:
        alike[msgspec.convert(line.columns.get(GENERATION), _Generation | None)].append(line)
    found: dict[str, dict[int, Any]] = {name: {} for name in _TYPES}
    paths = set()
    for generation, lines in alike.items():
        numbers = [line.row for line in lines]
        if generation:
            texts, path = _generate(model, files, lines, generation, context, params.seed, chunk.advance)
            found["texts"].update(zip(numbers, texts, strict=True))
        else:
            logprobs, is_greedy, path = score_requests(model, lines, context, chunk.advance)
            found["logprobs"].update(zip(numbers, logprobs, strict=True))
            found["is_greedy"].update(zip(numbers, is_greedy, strict=True))
        paths.add(path)
    columns = {name: chunk.table[name] for name in LABELS}
    for name, kind in _TYPES.items():
        columns[name] = pa.array([found[name].get(line.row) for line in chunk.rows], pa.list_(kind))
    return Facts("; ".join(sorted(paths))).attached_to(pa.table(columns))


def _generate(
    model: "Model",
    files: ModelFiles,
    lines: Sequence[TokenRow],
    generation: _Generation,
    context: int,
    seed: int,
    advance: Advance,
) -> tuple[list[list[str]], str]:
    from evaluators.engine.sampling import Completion, Sampler

    found = Tokenizers().of(files)
    assert found
    tokenizer, cap = found.library, generation.max_gen_toks
    until = [*generation.until, *filter(None, [tokenizer.eos_token])]
    stops = StopStrings(until, tokenizer) if until else None
    prompts = [replace(line, tokens=line.tokens[cap - context :]) for line in lines]
    drawn = [
        [Completion(prompt, cap, _seed(seed, prompt.id, repeat), stops) for repeat in range(generation.repeats)]
        for prompt in prompts
    ]
    completions = [each for of_line in drawn for each in of_line]
    sampler = Sampler(generation.temperature, generation.top_p, end_tokens(files, tokenizer))
    progress = rescaled(advance, len(completions), sum(len(line.tokens) for line in lines))
    path = sampler.complete(model, completions, progress)
    return [[_text(tokenizer, each.ids, until) for each in of_line] for of_line in drawn], path


def _seed(seed: int, document: str, repeat: int) -> int:
    return int(fingerprint([seed, document, repeat])[-12:], 16)


def _text(tokenizer: Any, ids: list[int], until: Sequence[str]) -> str:
    """As lm-eval reads it: decoded alone and without special tokens, and cut at each stop string in turn."""
    text: str = tokenizer.decode(ids, skip_special_tokens=True)
    for stop in until:
        text = text.partition(stop)[0]
    return text
