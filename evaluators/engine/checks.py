"""Compares what the fast paths gave on real rows with the model's own forward pass, and has a wrong path give way.

That pass reads one sequence, with the kernels taken out, and with the model's own attention and its own steps after the
head. An error is the root mean square, over the positions compared, of each vector's distance from the reference
relative to its length. To learn how much of it rounding explains, the pass is run again with its embeddings and logits
moved by about one rounding step.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from artifactstore.checking import current_checks
from evaluators.engine.check_rows import Candidates, Choice, Coverage, Stretch
from evaluators.engine.cpu_kernels import OWN_KERNELS
from evaluators.engine.devices import is_device_error, send
from evaluators.engine.model import Head, Model
from evaluators.engine.pieces import Ints, Piece
from manifests.result import Check

NOISE_FACTOR = 3  # how many times the measured noise an error may be
LARGEST_ERROR = 0.2  # of states, however noisy the model is
HEAD_STEPS = 3  # roundings between the states and the logits: the product, a scale and a cap
NOISE_DRAWS = 4  # at most for a sequence; more are made only while it seems to differ
# The relative size of a rounding step. In float32 it is taken wider than it is, since long sums round many times.
STEPS = {"float32": 2**-16, "tf32": 2**-10, "float16": 2**-10, "bfloat16": 2**-7, "bf16-mixed": 2**-7}

_HEAD_POSITIONS = 16
_EMULATED_PASSES = 4  # that one costs where torch emulates half precision, and the fast paths do not
# Attention over fewer tokens rounds a third as much as it does in any batch, so noise is measured on no fewer.
_SHORTEST_NOISY = 32

# What is compared: a module's output, the states that the head takes, or the log-probabilities of the next tokens.
Quantity = nn.Module | Literal["states", "logprobs"]
Readings = dict[Quantity, Tensor]  # each [positions, width]


def error_of(found: Tensor, expected: Tensor) -> float:
    """Where the reference itself is NaN there is nothing to compare, and the evaluator reports it."""
    if found.shape != expected.shape:
        return np.inf
    found, expected = found.to(expected.device).float(), expected.float()
    # A model may rule tokens out with a logit of minus infinity.
    distances = torch.where((found == expected) | ~(expected < torch.inf), 0, found - expected).norm(dim=-1)
    lengths = expected.nan_to_num(0, 0, 0).norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    return float((distances / lengths).square().mean().sqrt().nan_to_num(np.inf, np.inf))


def error_in(compute: Callable[[], Tensor], expected: Tensor) -> float:
    """A path that the model cannot take fails in whatever way its code happens to, and that is a mismatch too."""
    try:
        return error_of(compute(), expected)
    except Exception as error:
        if is_device_error(error):
            raise
        return np.inf


def as_logprobs(values: Tensor) -> Tensor:
    """Less 1, so that the error of a token that is all but certain is not relative to 0."""
    return values[:, None] - 1


def head_error(head: Head, states: Tensor, logits: Tensor) -> float:
    """Of the tiles and of what is summed over them, against the model's own logits for the same states."""
    logits = logits.float()
    tokens = logits.topk(min(len(logits), logits.shape[1])).indices.diagonal()  # the likeliest, the second, and so on
    asked = len(tokens)
    exact = logits[:asked].double().log_softmax(1).gather(1, tokens[:, None]).float()
    # A loss is a difference of logits, so it rounds as they do.
    sizes = logits[:asked].nan_to_num(0, 0, 0).abs().amax(1, keepdim=True) + 1

    def scored() -> Tensor:
        return -head.score(states, np.resize(tokens.cpu().numpy(), len(states))).loss[:asked, None].to(sizes) - sizes

    tiled = error_in(lambda: torch.cat([*head.tiles(states)], dim=1), logits)
    return max(tiled, error_in(scored, exact - sizes))


@dataclass
class Comparison:
    """One model's readings against its own forward pass."""

    model: Model
    pieces: Sequence[Piece]
    alive: Callable[[], None]
    found: dict[Stretch, Readings] = field(default_factory=lambda: defaultdict(dict))
    worst: tuple[float, float] = (0.0, 0.0)  # an error, and its tolerance
    _expected: dict[Stretch, Readings] = field(default_factory=dict)
    _noise: dict[Quantity, float] = field(default_factory=lambda: defaultdict(float))
    _head_error: float | None = None

    def fault(self, otherwise: Callable[[], str]) -> str | None:
        """Turns off the path that is wrong, if one is, and names it. `otherwise` turns off the caller's own."""
        wrong = next((stretch for stretch, found in self.found.items() if not self._agrees(stretch, found)), None)
        head_tolerance, of_head = HEAD_STEPS * STEPS[self.model.precision], self._head_error or 0.0
        if of_head > head_tolerance:
            name, self.model.head = self.model.head.description, Head()
            return name
        self.worst = max(self.worst, (of_head, head_tolerance))
        if wrong is None:
            return None
        kernels = self.model.kernels
        while self.model.kernels != OWN_KERNELS and not self._agrees_alone(wrong):
            self.model.slow_the_kernels()
        return kernels if kernels != self.model.kernels else otherwise()

    def _agrees_alone(self, stretch: Stretch) -> bool:
        with self.model.running():
            found = self._read(stretch)
        return self._agrees(stretch, found)

    def _agrees(self, stretch: Stretch, found: Readings) -> bool:
        if stretch not in self._expected:
            with self.model.untouched():
                self._expected[stretch] = self._read(stretch, with_head=True)
        expected = self._expected[stretch]
        errors = {quantity: error_of(found[quantity], expected[quantity]) for quantity in found}
        for draw in range(NOISE_DRAWS + 1):
            judged = [(error, self._tolerance(quantity)) for quantity, error in errors.items()]
            if all(error <= tolerance for error, tolerance in judged):
                self.worst = max(self.worst, *judged)
                return True
            if draw < NOISE_DRAWS and all(error < _largest(each) for each, error in errors.items()):
                self._measure_noise(stretch, draw)
        return False

    def _measure_noise(self, stretch: Stretch, draw: int) -> None:
        """A short sequence is repeated to make it longer, in both passes. The same positions are compared."""
        length = max(stretch.length, min(_SHORTEST_NOISY, self.model.context or _SHORTEST_NOISY))
        with self.model.untouched():
            unmoved = self._expected[stretch] if length == stretch.length else self._read(stretch, length)
            with _rounded_otherwise(self.model, draw):
                moved = self._read(stretch, length)
        for quantity in moved:
            noise = np.nan_to_num(error_of(moved[quantity], unmoved[quantity]), posinf=0)
            self._noise[quantity] = max(self._noise[quantity], float(noise))

    def _tolerance(self, quantity: Quantity) -> float:
        return max(STEPS[self.model.precision], min(NOISE_FACTOR * self._noise[quantity], _largest(quantity)))

    def _read(self, stretch: Stretch, length: int = 0, with_head: bool = False) -> Readings:
        """The same quantities as were found, from the sequence alone."""
        self.alive()
        model, piece, wanted = self.model, self.pieces[stretch.number], self.found[stretch]
        tokens = np.resize(piece.tokens[: stretch.length], length or stretch.length)
        ids, positions = send(tokens[None], model.device), stretch.positions
        readings: Readings = {}
        if modules := [each for each in wanted if isinstance(each, nn.Module)]:
            lines = model.tap(ids, modules, lambda _, output: output[send(positions, output.device)])
            readings |= zip(modules, lines, strict=True)
        if "states" not in wanted and "logprobs" not in wanted:
            return readings
        with_head = with_head and self._head_error is None and model.head.layer is not None
        last = len(positions) if "logprobs" in wanted else _HEAD_POSITIONS if with_head else 1
        states, logits = model.own_outputs(ids, positions, last)
        if with_head:
            self._head_error = head_error(model.head, states[-_HEAD_POSITIONS:], logits[-_HEAD_POSITIONS:])
        if "logprobs" in wanted:
            following = send(piece.row.tokens[positions + 1], logits.device)
            readings["logprobs"] = as_logprobs(logits.float().log_softmax(1).gather(1, following[:, None])[:, 0])
        else:
            readings["states"] = states
        return readings


def _largest(quantity: Quantity) -> float:
    """Pythia's logits are in the hundreds, so in bfloat16 its log-probabilities round by whole nats."""
    return np.inf if quantity == "logprobs" else LARGEST_ERROR


@contextmanager
def _rounded_otherwise(model: Model, seed: int) -> Iterator[None]:
    """After the embeddings every step rounds another way by itself. The logits are too few steps from the end."""
    generator = torch.Generator().manual_seed(seed)

    def move(module: nn.Module, arguments: object, output: object) -> object:
        if not isinstance(output, Tensor):
            return output
        steps = torch.rand(output.shape, generator=generator).sub_(0.5).mul_(STEPS[model.precision])
        return (output * (1 + steps.to(output.device))).to(output.dtype)

    with ExitStack() as hooks:
        embeddings = [module for module in model.module.modules() if isinstance(module, nn.Embedding)]
        for module in filter(None, [*embeddings, model.head_module]):
            hooks.enter_context(module.register_forward_hook(move))
        yield


class Checker:
    """The check of one attempt at some pieces. `work` says what is done with them, and on which path."""

    def __init__(self, models: Sequence[Model], pieces: Sequence[Piece], work: Hashable, alive: Callable[[], None]):
        self._cell, self._pieces = current_checks(), pieces
        passes = 1 if all(model.precision == "float32" for model in models) else 2
        passes *= _EMULATED_PASSES if any(model.kernels == "float32 products" for model in models) else 1
        key = (work, *((model.identity, model.kernels, model.head.description) for model in models))
        self._coverage: Coverage = self._cell.coverage.setdefault(key, Coverage(self._cell.tokens, passes))
        self._comparisons = {model: Comparison(model, pieces, alive) for model in models}
        self._choice = Choice()
        self.stretches: dict[int, Stretch] = {}

    def choose(self, among: Candidates, firsts: Ints | None = None, also: Mapping[int, int] = {}) -> None:
        """`firsts` are the first positions that can be compared, and `also` the lengths of further sequences."""
        self._choice = self._coverage.choose(among)
        lengths = self._choice.lengths | dict(also)
        self.stretches = {
            n: Stretch(n, length, 0 if firsts is None else int(firsts[n])) for n, length in lengths.items()
        }

    def take(self, model: Model, number: int, quantity: Quantity, found: Tensor) -> None:
        """What the fast paths gave at the positions of a sequence that was chosen."""
        self._comparisons[model].found[self.stretches[number]][quantity] = found

    def passes(self, otherwise: Callable[[Model], str]) -> bool:
        """If not, a path has given way, and the work must be done again."""
        for model, comparison in self._comparisons.items():
            if path := comparison.fault(partial(otherwise, model)):
                model.gave_way.append(path)
                return False
        self._coverage.add(self._choice)
        self._cell.found += [self._record(each) for each in self._comparisons.values() if each.found]
        return True

    def _record(self, comparison: Comparison) -> Check:
        return Check(
            rows=tuple(self._pieces[stretch.number].row.row for stretch in comparison.found),
            longest=max(stretch.length for stretch in comparison.found),
            shared_prefix=self._choice.shared,
            worst_error=comparison.worst[0],
            tolerance=comparison.worst[1],
            precision=comparison.model.precision,
            gave_way=tuple(comparison.model.gave_way),
        )
