"""Draws a chunk's samples: a record for each sample or skip, in the rows' order and with no model's or slice's name.

What a row asks for (which samples, from which seeds, how long, and ended by which tokens) is known without a model, so
`plan` reads it from here too.
"""

import hashlib
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self

import msgspec
import pyarrow as pa
from msgspec import Meta

from artifactstore.plugin import Chunk, ModelFiles
from artifactstore.progress import rescaled
from artifactstore.slices.text_tokens import PromptParams
from artifactstore.slices.tokenizer import Tokenizers
from artifactstore.token_table import TokenRow
from evaluators.engine.params import Context, Dtype
from evaluators.engine.sample_text import StopStrings, end_tokens, text_after
from evaluators.facts import Facts
from manifests.codec import encode
from manifests.samples import ORIGIN, Parent, Retry, Sample, Skip, origin_of
from manifests.spec import Positive

if TYPE_CHECKING:
    from evaluators.engine.sampling import Completion, Sampler

MOST_SAMPLES = 2**16
MOST_TOKENS = 2**20

CAP_SPENT = "the trajectory cap is spent"
CONTEXT_FULL = "the prompt fills the context"
_SEED_BYTES = 6  # so that every JSON reader holds a seed exactly

_SCHEMA = pa.schema([("skipped", pa.bool_()), ("record", pa.large_binary())])
_DECIMALS = 7  # of a log-probability, which was computed in float32


class Params(PromptParams, frozen=True, kw_only=True):
    summary_only: ClassVar = ("chunk_samples", "extract")  # neither changes a sample

    n: Annotated[int, Meta(ge=1, le=MOST_SAMPLES, description="Samples for each prompt")] = 1
    max_new_tokens: Annotated[
        int, Meta(ge=1, le=MOST_TOKENS, description="The most tokens in a sample, with its stop token")
    ] = 256
    temperature: Annotated[float, Meta(ge=0, le=1000, description="Divides the logits; 0 is greedy")] = 1.0
    top_p: Annotated[
        float, Meta(gt=0, le=1, description="Draw from the fewest likeliest tokens that hold this much probability")
    ] = 1.0
    seed: Annotated[int, Meta(description="With a row's id, the sample number and the round, it seeds a sample")] = 0
    stop: Annotated[
        tuple[Annotated[int, Meta(ge=0)] | Annotated[str, Meta(min_length=1)], ...],
        Meta(description="Strings and token ids that end a sample, besides the model's own end tokens"),
    ] = ()
    extract: Annotated[
        Annotated[str, Meta(min_length=1)] | None,
        Meta(description='Finds the answer in a sample and in `gold`: "last-number", "whole" or a regular expression'),
    ] = None
    trajectory_cap: Annotated[
        Positive | None, Meta(description="The most tokens drawn for a sample and the earlier ones that it corrects")
    ] = None
    dtype: Dtype = "float32"
    context: Context = None
    chunk_samples: Annotated[
        Positive, Meta(description="Samples saved at a time: more keep the device busier, and a kill loses more")
    ] = 512

    @property
    def column_keys(self) -> tuple[str, ...]:
        return ("gold",) if self.extract else ()


@dataclass(frozen=True)
class Request:
    row: TokenRow
    id: str
    round: int
    samples: range
    parent: Parent | None
    spent: int  # tokens, by the ancestors
    cap: int
    context_clipped: bool
    trajectory_clipped: bool
    skip: str | None

    @classmethod
    def of(cls, row: TokenRow, params: Params) -> Self:
        assert params.context
        origin = origin_of(row.columns)
        retry = origin if isinstance(origin, Retry) else None
        parent, spent = (retry.parent, retry.spent) if retry else (None, 0)
        room = params.context - len(row.tokens)
        allowance = params.trajectory_cap - spent if params.trajectory_cap else params.max_new_tokens
        cap = min(params.max_new_tokens, room, allowance)
        exhausted = CAP_SPENT if allowance <= 0 else CONTEXT_FULL if room <= 0 else None
        first = parent.sample * params.n if parent else 0
        return cls(
            row,
            id=parent.id if parent else row.id,
            round=parent.round + 1 if parent else 0,
            samples=range(first, first + params.n),
            parent=parent,
            spent=spent,
            cap=cap,
            context_clipped=cap == room < params.max_new_tokens,
            trajectory_clipped=cap == allowance < params.max_new_tokens,
            skip=(retry.skip if retry else None) or exhausted,
        )

    def seed(self, spec_seed: int, sample: int) -> int:
        return int.from_bytes(hashlib.sha256(encode([spec_seed, self.id, sample, self.round])).digest()[:_SEED_BYTES])

    def slot(self, sample: int) -> dict[str, Any]:
        """The fields that a sample and a skip have in common."""
        place = {"row": self.row.row, "id": self.id, "sample": sample, "round": self.round}
        return place | {"group": self.row.group, "parent": self.parent}


def draw_chunk(chunk: Chunk, params: Params, in_place_of_sampler: "Callable[..., Sampler] | None" = None) -> pa.Table:
    from evaluators.engine.loading import load_models
    from evaluators.engine.sampling import Completion, Sampler

    requests = [Request.of(row, params) for row in chunk.rows]
    slots = [(request, sample) for request in requests for sample in request.samples]
    stops = _Stops.of(chunk.models[0], params)
    drawn = {
        number: Completion(request.row, request.cap, request.seed(params.seed, sample), stops.strings)
        for number, (request, sample) in enumerate(slots)
        if not request.skip
    }
    path = ""
    if drawn:
        (model,) = load_models(chunk.models, params.dtype, chunk.device)
        sampler = (in_place_of_sampler or Sampler)(params.temperature, params.top_p, stops.tokens)
        # A run's progress is counted in its tables' tokens, so each sample stands for a share of the chunk's.
        progress = rescaled(chunk.advance, len(drawn), sum(len(row.tokens) for row in chunk.rows))
        path = sampler.complete(model, list(drawn.values()), progress)
    records = [
        Skip(**request.slot(sample), reason=request.skip)
        if request.skip
        else _sample(request, sample, drawn[number], stops, params)
        for number, (request, sample) in enumerate(slots)
    ]
    return Facts(path).attached_to(as_table(records))


def as_table(records: Sequence[Sample | Skip]) -> pa.Table:
    columns = [[isinstance(each, Skip) for each in records], [msgspec.json.encode(each) for each in records]]
    return pa.table(columns, _SCHEMA)


def records_in(table: pa.Table) -> Iterator[Sample | Skip]:
    lines = zip(table["skipped"].to_pylist(), table["record"].to_pylist(), strict=True)
    return (msgspec.json.decode(record, type=Skip if skipped else Sample) for skipped, record in lines)


@dataclass(frozen=True)
class _Stops:
    tokenizer: Any
    tokens: Collection[int]
    strings: StopStrings | None

    @classmethod
    def of(cls, model: ModelFiles, params: Params) -> Self:
        tokenizer = (found := Tokenizers().of(model)) and found.library
        strings = [each for each in params.stop if isinstance(each, str)]
        until = StopStrings(strings, tokenizer) if strings else None
        return cls(tokenizer, end_tokens(model, tokenizer, params.stop), until)

    def text(self, completion: "Completion") -> str | None:
        """Up to the token or the string that ended it."""
        if self.tokenizer is None:
            return None
        tokens = completion.tokens[:-1] if completion.tokens[-1] in self.tokens else completion.tokens
        text = text_after(self.tokenizer, tokens, len(completion.row.tokens))
        return self.strings.cut(text) if self.strings else text


def _sample(request: Request, sample: int, completion: "Completion", stops: _Stops, params: Params) -> Sample:
    prompt, ids = request.row.tokens.tolist(), completion.ids
    return Sample(
        **request.slot(sample),
        text=stops.text(completion),
        finish_reason="stop" if completion.stopped else "length",
        seed=request.seed(params.seed, sample),
        max_new_tokens=params.max_new_tokens,
        cap=request.cap,
        context_clipped=request.context_clipped,
        trajectory_clipped=request.trajectory_clipped,
        trajectory_tokens=request.spent + len(ids),
        columns={name: value for name, value in request.row.columns.items() if name != ORIGIN},
        prompt_ids=tuple(prompt),
        completion_ids=tuple(ids),
        logprobs=tuple(round(value, _DECIMALS) for value in completion.logprobs),
        model_logprobs=tuple(round(value, _DECIMALS) for value in completion.model_logprobs),
    )
