"""What `compute` reads and writes: the parameters, the slice's columns that they name, and a chunk's facts."""

import sys
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np
from msgspec import Meta

from artifactstore.plugin import Column
from artifactstore.slices.text_tokens import TextParams
from artifactstore.text import count
from artifactstore.token_table import TokenRow
from evaluators.engine.params import Context, Dtype, Stride
from evaluators.facts import Facts
from manifests.errors import BadInputError

# The bounds rule out NaN and infinity. Rounding can leave a log-probability just above 0.
_Reward = Annotated[float, Meta(ge=-sys.float_info.max, le=sys.float_info.max)]
_LogProbability = Annotated[float, Meta(ge=-sys.float_info.max, le=1e-3)]
_TRUNCATED = dict.fromkeys(("true", "1", "length", "max_tokens"), True)
_TRUNCATED |= dict.fromkeys(("false", "0", "stop", "eos", "end_turn", "stop_sequence", "tool_calls"), False)

# Log-ratios of single tokens range from rounding error to tens of nats, so the bins widen from 1e-6 to 100.
_MAGNITUDES = 10 ** (np.arange(-120, 41) / 20)
RATIO_EDGES = np.concatenate([-_MAGNITUDES[::-1], _MAGNITUDES])
# Percentiles are read from these, which widen by 2.3%: for KL from 1e-7 to 1,000, and for a change in probability to 1.
KL_EDGES = np.concatenate([[0], 10 ** (np.arange(-700, 301) / 100)])
_CHANGES = 10 ** (np.arange(-600, 1) / 100)
CHANGE_EDGES = np.concatenate([-_CHANGES[::-1], _CHANGES])


class Params(TextParams, frozen=True, kw_only=True):
    summary_only: ClassVar = ("max_log_ratio",)

    logprobs: Annotated[
        Column | None,
        Meta(description="A column with a recorded log-probability for each target, as the reference for every model"),
    ] = None
    truncated: Annotated[
        Column | None, Meta(description='A column that is true or "length" for the rows to mask, as cut short')
    ] = None
    reward: Annotated[
        Column | None, Meta(description="A column of rewards, to count the groups whose rewards are all equal")
    ] = None
    max_log_ratio: Annotated[
        float, Meta(gt=0, description="A row is past the limit if its summed log-ratio is further than this from 0")
    ] = 2.0
    kl_limit: Annotated[float, Meta(gt=0, description="A target is past the limit if its forward KL is above this")] = (
        1.0
    )
    temperature: Annotated[float, Meta(gt=0, description="Divides the models' logits, as the sampler's did")] = 1.0
    dtype: Dtype = "float32"
    context: Context = None
    stride: Stride = None


def recorded(row: TokenRow, column: str) -> list[float]:
    values = row.columns.get(column)
    try:
        # A CSV file holds the list as text.
        numbers = msgspec.convert(
            msgspec.json.decode(values) if isinstance(values, str) else values, list[_LogProbability]
        )
    except (msgspec.DecodeError, RecursionError) as error:
        raise _bad(row, column, f"is not a list of log-probabilities ({error})", "Each is a number up to 0.") from None
    if len(numbers) != row.targets:
        raise _bad(
            row,
            column,
            f"has {count(len(numbers), 'value')} for {count(row.targets, 'target')}",
            "Give the sampler's own ids as `tokens` with `answer_start`, since text may tokenise differently.",
        )
    return numbers


def is_truncated(row: TokenRow, column: str | None) -> bool:
    if column is None:
        return False
    value = row.columns.get(column)
    if (word := str(value).strip().lower()) not in _TRUNCATED:
        raise _bad(row, column, f"is {value!r:.40}", f"Use one of: {', '.join(_TRUNCATED)}.")
    return _TRUNCATED[word]


def reward_of(row: TokenRow, column: str) -> float:
    value: Any = row.columns.get(column)
    if row.group is None:
        raise _bad(row, column, "belongs to no group", "Set the slice's `group` to the column that names the prompt.")
    try:
        number = value.strip() if isinstance(value, str) else value
        if str(number).lower() in ("true", "false"):
            return float(str(number).lower() == "true")
        return msgspec.convert(number, _Reward, strict=False)
    except msgspec.ValidationError:
        raise _bad(row, column, f"is {value!r:.40}", "A reward is a finite number, or true or false.") from None


def _bad(row: TokenRow, column: str, problem: str, hint: str) -> BadInputError:
    return BadInputError(f"`{column}` of row {row.id} {problem}", hint)


class ChunkFacts(Facts, frozen=True):
    ratio_counts: list[int]  # targets in each bin of `RATIO_EDGES`
    kl_counts: list[int] = []  # the same for their forward KL and `KL_EDGES`, where there are two models
    change_counts: list[int] = []  # and for the change in their probability, and `CHANGE_EDGES`
