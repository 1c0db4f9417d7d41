"""Whether rounding explains why two computations of the same rows differ.

The noise is measured, since it differs a hundredfold between models: the rows are computed again with the embeddings
moved by about one rounding step, after which every step rounds another way. So no tolerance rests on what a result's
author says. Each row must agree, and so must their mean, in which noise cancels and a shift does not.
"""

import math
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from scipy.special import ndtri, stdtrit

from evaluators.statistics import Floats, Numbers

ROW_FACTOR = 10  # times the noise, whose tails are heavy
MEAN_FACTOR = 5  # standard errors
BIAS = 0.03  # of the noise, by which other kernels may lean one way
BIAS_OF_VECTORS = 0.5  # since noise in a fresh vector makes every other look shorter along it
SHIFT_TO_SEE = 0.0065  # the tolerance for a mean at which a shift of 1% is all but sure to show
MISS_FACTOR = 4  # times the noise, for one choice
MEAN_MISS = 0.1  # of the noise; most choices are not close, and miss by nothing

# For figures that are worked out again from the same rows: sums in another order, and p-values found by bisection.
RELATIVE_ROUNDING, ABSOLUTE_ROUNDING = 1e-6, 1e-12

_SPREAD_ROWS = 30
_TAIL = 1e-4  # at which a tolerance is widened for a noise that was measured on few rows


class Precision(NamedTuple):
    step: float  # by which the embeddings are moved
    least_noise: float  # relative, for when none is measured
    unseen_flips: float  # in a count such as that of right tokens, which ties may cause though none was measured


FINE = Precision(2**-16, 1e-5, 0.1)
COARSE = Precision(2**-7, 2**-11, 1.0)
# TF32 rounds in every product. A CPU has none, so there the embeddings must move enough to stand for them all.
PRECISIONS = {"float32": FINE, "float16": Precision(2**-10, 2**-13, 1.0)}
PRECISIONS |= dict.fromkeys(("bfloat16", "bf16-mixed", "tf32"), COARSE)


@contextmanager
def rounded_otherwise(precision: Precision, draw: int) -> Iterator[None]:
    """Each column of every embedding gets a fixed factor, so that a model's fast paths still pass their checks."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return

    def move(module: Any, arguments: object, output: Any) -> Any:
        if not isinstance(module, torch.nn.Embedding):
            return None
        steps = torch.rand(output.shape[-1], generator=torch.Generator().manual_seed(draw)) - 0.5
        return (output * (1 + precision.step * steps.to(output.device))).to(output.dtype)

    with torch.nn.modules.module.register_module_forward_hook(move):
        yield


@dataclass(frozen=True)
class Agreement:
    """Of one column. Both measures are shares of their tolerance, so above 1 is a mismatch."""

    column: str
    by_line: Floats
    in_mean: float = 0.0
    shift: float | None = None  # of the mean, and its tolerance, both relative
    tolerated_shift: float | None = None
    growth: float = 0.0  # how many times the rows would bring that tolerance down to `SHIFT_TO_SEE`, if any would
    complaint: str = ""  # for a mismatch, in place of the column's name

    @property
    def worst(self) -> float:
        return float(self.by_line.max(initial=self.in_mean))


def exactly(column: str, claimed: pa.ChunkedArray, fresh: pa.ChunkedArray) -> Agreement:
    unequal = [one != other for one, other in zip(claimed.to_pylist(), fresh.to_pylist(), strict=True)]
    return Agreement(column, np.where(unequal, np.inf, 0.0))


def nearly_equal(one: Any, other: Any) -> bool:
    """For values from JSON that were worked out from the same rows."""
    if isinstance(one, dict) and isinstance(other, dict):
        return one.keys() == other.keys() and all(nearly_equal(value, other[key]) for key, value in one.items())
    if isinstance(one, list) and isinstance(other, list):
        return len(one) == len(other) and all(map(nearly_equal, one, other))
    if type(one) in (int, float) and type(other) in (int, float) and float in (type(one), type(other)):
        return abs(one) < 1e308 and math.isclose(one, other, rel_tol=RELATIVE_ROUNDING, abs_tol=ABSOLUTE_ROUNDING)
    return bool(one == other)


def holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "value_type", kind)
    return bool(pa.types.is_floating(kind) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def within_noise(
    column: str,
    claimed: pa.Table,
    fresh: pa.Table,
    moved: Sequence[pa.Table],
    precision: Precision,
    *,
    flips: bool = False,
) -> Agreement:
    """For a column of numbers, or of lists of them, which count as vectors. `moved` were `rounded_otherwise`.

    Whole numbers move in steps, as a count of right tokens does at a tie. With `flips`, so may real ones.
    """
    ours, theirs = _Column(fresh[column]), _Column(claimed[column])
    ours.is_real &= not flips
    known = ours.sizes > 0
    by_line = np.where(theirs.sizes == ours.sizes, 0.0, np.inf)
    if by_line.any() or not known.any():
        return Agreement(column, by_line)
    distances, leanings = ours.offsets_to(theirs)
    alike = [other for each in moved if np.array_equal((other := _Column(each[column])).sizes, ours.sizes)]
    noises = np.array([ours.offsets_to(other)[0] for other in alike or [ours]])
    # A sum over more tokens gathers more noise.
    terms = ours.sizes if ours.is_list or "targets" not in fresh.column_names else fresh["targets"].to_numpy()[known]
    terms = np.maximum(terms[known] if len(terms) > len(distances) else terms, 1)
    noise = max(measured_noise(noises), ours.least_noise(precision, terms))
    allowed = ROW_FACTOR * np.maximum(noise * np.sqrt(np.maximum(terms / terms.mean(), 1)), noises.max(axis=0))
    by_line[known] = distances / (allowed if ours.is_real else np.maximum(allowed, 1))
    size = float(ours.lengths.mean())
    bias = noise * (BIAS_OF_VECTORS if ours.is_list else BIAS) + 2 * precision.least_noise * size
    with np.errstate(all="ignore"):
        shift = float(leanings.mean())
        # Two runs on like devices differ by less than the noise, and then a smaller shift shows.
        spread = measured_noise(leanings - shift) if ours.is_real and len(leanings) >= _SPREAD_ROWS else noise
    chance = MEAN_FACTOR * min(noise, spread) / math.sqrt(len(leanings))
    found = Agreement(column, _or_infinite(by_line), float(_or_infinite(abs(shift) / (chance + bias))))
    if not (ours.is_real and size and math.isfinite(shift)):
        return found
    room = SHIFT_TO_SEE * size - bias
    growth = (chance / room) ** 2 if room > 0 else 0.0
    return replace(found, shift=shift / size, tolerated_shift=(chance + bias) / size, growth=growth)


def misses_within_noise(
    misses: pa.ChunkedArray, logits: pa.ChunkedArray, moved: Sequence[pa.ChunkedArray], precision: Precision
) -> Agreement:
    """For lists of how far logits must move to explain a choice. `logits` and `moved` show how far they do."""
    found, ours = _Column(misses), _Column(logits)
    by_line = np.zeros(len(misses))
    if not len(found.flat):
        return Agreement("", by_line)
    noises = np.abs([_Column(each).flat - ours.flat for each in moved])
    noise = max(measured_noise(noises), 10 * precision.least_noise)
    shares = found.flat / (MISS_FACTOR * np.maximum(noise, noises.max(axis=0)))
    by_line[found.sizes > 0] = np.maximum.reduceat(shares, found.firsts)
    return Agreement("", by_line, found.flat.mean() / (noise * (MEAN_MISS + 1 / math.sqrt(len(found.flat)))))


def measured_noise(offsets: Floats) -> float:
    """Their root mean square, widened if they are few."""
    return float(np.sqrt(np.square(offsets).mean()) * stdtrit(offsets.size, _TAIL) / ndtri(_TAIL))


def _or_infinite(shares: Any) -> Floats:
    """A NaN in the result must not pass for agreement."""
    return np.where(np.isnan(shares), np.inf, shares)


class _Column:
    """A vector for each line that has a value. A lone number is a vector of one."""

    def __init__(self, values: pa.ChunkedArray) -> None:
        self.is_list = hasattr(values.type, "value_type")
        sizes = pc.list_value_length(values).fill_null(0) if self.is_list else pc.is_valid(values)
        flat = pc.list_flatten(values) if self.is_list else values.drop_null()
        self.sizes = np.asarray(sizes, np.int64)
        self.is_real = pa.types.is_floating(flat.type)
        self._stored_step = float(np.finfo(flat.type.to_pandas_dtype()).eps) if self.is_real else 0.0
        self.flat = np.asarray(flat.to_numpy(), np.float64)
        self.firsts = (np.cumsum(self.sizes) - self.sizes)[self.sizes > 0]

    @property
    def lengths(self) -> Floats:
        return np.sqrt(self._sums(np.square(np.nan_to_num(self.flat, posinf=0, neginf=0))))

    def _sums(self, values: Floats) -> Floats:
        return np.add.reduceat(values, self.firsts)

    def offsets_to(self, other: "_Column") -> tuple[Floats, Floats]:
        """How far the other's vectors lie from these, and how much of that is along them."""
        with np.errstate(all="ignore"):
            offsets = np.where(other.flat == self.flat, 0, other.flat - self.flat)  # a KL may be infinite
            along = self._sums(offsets * self.flat) / np.maximum(self.lengths, 1e-30) if self.is_list else offsets
            return np.sqrt(self._sums(np.square(offsets))), along

    def least_noise(self, precision: Precision, terms: Numbers) -> float:
        size = float(np.sqrt(np.square(self.lengths).mean()))
        if not self.is_real:
            return max(math.sqrt(precision.unseen_flips / len(terms)), precision.least_noise * size)
        # A number near zero, such as a log-ratio, is a difference of larger ones and rounds as they do.
        unit = 1e-3 if self.is_list else math.sqrt(terms.mean())
        return max(precision.least_noise * (size + unit), self._stored_step * size / 4)
