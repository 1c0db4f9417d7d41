"""A loaded model: its one forward pass, and the head that turns final states into logits.

The pass stops as soon as it has given what was asked for. The head works in float32 and a tile at a time, so that whole
logits need never exist.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from types import ModuleType
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from evaluators.engine import long_rows
from evaluators.engine.cpu_kernels import OWN_KERNELS, Installer, Kernels, choices, linear
from evaluators.engine.devices import is_device_error, send, set_float32_products, sizes_for
from evaluators.engine.params import Dtype
from evaluators.engine.pieces import Ints
from evaluators.engine.recurrence import recurrent_code
from manifests.errors import BadInputError

Batching = Literal["prefix tree", "padded batches", "one row at a time"]


class Scores(NamedTuple):
    """For each state and the token asked about."""

    logit: Tensor
    log_partition: Tensor  # float64
    is_argmax: Tensor  # among equal logits, only the lowest id is

    @property
    def loss(self) -> Tensor:
        return self.log_partition - self.logit


@dataclass(frozen=True)
class Head:
    """With no `layer`, the states are already the model's own logits."""

    layer: nn.Module | None = None
    scale: float = 1.0
    cap: float | None = None

    @classmethod
    def described_by(cls, layer: nn.Module, config: Any) -> "Head":
        """The steps after the layer, as the families that have any name them. The checks confirm the guess."""

        def setting(*names: str) -> float | None:
            return next(filter(None, (getattr(config, name, None) for name in names)), None)

        scale = (setting("logit_scale", "lm_head_multiplier") or 1.0) / (setting("logits_scaling") or 1.0)
        trained_copies = getattr(layer, "modules_to_save", {}).values()
        return cls(next(iter(trained_copies), layer), scale, setting("final_logit_softcapping", "logits_soft_cap"))

    @property
    def description(self) -> str:
        if self.layer is None:
            return "the model's own logits"
        return "tiled head" if type(self.layer) is nn.Linear else "head in blocks of rows"

    def logits(self, states: Tensor) -> Tensor:
        """[states, vocabulary], for when there are few of either."""
        if type(self.layer) is nn.Linear:
            return self._finish(linear(states, self.layer.weight, self.layer.bias))
        return self._finish(self.layer(states)) if self.layer else states.to(torch.float32, copy=True)

    def tiles(self, states: Tensor) -> Iterator[Tensor]:
        """The logits of one of `blocks`, left to right. All heads on a device cut alike. A tile may be overwritten."""
        width = sizes_for(states.device).head_columns
        if type(self.layer) is not nn.Linear:
            yield from self.logits(states).split(width, dim=1)
            return
        weight, bias = self.layer.weight, self.layer.bias
        for start in range(0, len(weight), width):
            columns = slice(start, start + width)
            yield self._finish(linear(states, weight[columns], None if bias is None else bias[columns]))

    def score(self, states: Tensor, tokens: Ints, lines: Ints | None = None) -> Scores:
        """How each state rates one token. States of one line are equal, so its logits are computed once."""
        lines = np.arange(len(tokens)) if lines is None else lines
        _, distinct, askers = np.unique(lines, return_index=True, return_inverse=True)
        height = math.ceil(len(distinct) / math.ceil(len(distinct) / sizes_for(states.device).head_rows))
        numbers, rows = np.divmod(askers, height)
        # In order of token, a block's questions about one tile stand side by side.
        order = np.lexsort((tokens, numbers))
        parts = []
        for number, asked in enumerate(np.split(order, np.cumsum(np.bincount(numbers))[:-1])):
            block = states[send(distinct[number * height : (number + 1) * height], states.device)]
            parts.append(self._score_block(block, send(rows[asked], states.device), tokens[asked]))
        back = send(np.argsort(order), states.device)
        return Scores(*(torch.cat(column)[back] for column in zip(*parts, strict=True)))

    def _score_block(self, states: Tensor, rows: Tensor, tokens: Ints) -> Scores:
        """`rows` says which state asks about each token."""
        if self.layer is None:
            return _score_whole(self.logits(states), rows, send(tokens, states.device))
        width = sizes_for(states.device).head_columns
        homes, columns = send(np.divmod(tokens, width), states.device)
        logits, leads, maxima, sums = [], [], [], []
        for number, tile in enumerate(self.tiles(states)):
            # An argmax costs ten times a maximum, so each state gets one only in its own token's tile.
            asked = slice(*np.searchsorted(tokens, [number * width, (number + 1) * width]))
            if len(asking := rows[asked]):
                logits.append(tile[asking, columns[asked]])
                best = tile[asking].argmax(1) if len(asking) < len(tile) else tile.argmax(1)[asking]
                leads.append(best == columns[asked])
            maxima.append(tile.amax(1).clamp_(min=torch.finfo(tile.dtype).min))
            # torch's exp2 is several times as fast as its exp on some CPUs.
            sums.append(tile.sub_(maxima[-1][:, None]).mul_(math.log2(math.e)).exp2_().sum(1))
        peaks = torch.stack(maxima).double()
        peak, best_tile = peaks.max(0)
        log_partition = peak + (torch.stack(sums) * (peaks - peak).exp()).sum(0).log()
        return Scores(torch.cat(logits), log_partition[rows], torch.cat(leads) & (best_tile[rows] == homes))

    def _finish(self, logits: Tensor) -> Tensor:
        logits = logits.float()
        if self.scale != 1:
            logits.mul_(self.scale)
        return logits.div_(self.cap).tanh_().mul_(self.cap) if self.cap else logits


def _score_whole(logits: Tensor, rows: Tensor, tokens: Tensor) -> Scores:
    (peak, best), logit = logits.max(1), logits[rows, tokens]
    log_partition = peak.double() + logits.sub_(peak[:, None]).exp_().sum(1).double().log()
    return Scores(logit, log_partition[rows], best[rows] == tokens)


def blocks(states: Tensor) -> tuple[Tensor, ...]:
    """As many states at a time as `Head.tiles` should be given."""
    return torch.split(states, sizes_for(states.device).head_rows)


def weight_dtype(dtype: Dtype) -> torch.dtype:
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(dtype, torch.float32)


class _Done(BaseException):
    """Leaves a forward pass early. It is no `Exception`, so that no model's own handler takes it."""


@dataclass(eq=False)
class Model:
    """`probe` puts it on the fastest paths that it can take, and `checks` takes it off any that prove wrong."""

    module: Any  # a transformers model with any adapter in place, or whatever a loader built
    device: torch.device  # of its input; later layers may be on other GPUs
    precision: Dtype
    batch_tokens: int
    context: int | None = None  # the most tokens that it reads at once
    identity: Hashable = None  # of its weights
    head: Head = field(default_factory=Head)
    batching: Batching = "padded batches"
    kernels: Kernels = OWN_KERNELS
    attends_in_blocks: bool = False  # on long rows
    unusable: set[str] = field(default_factory=set)  # decoders and kernels
    gave_way: list[str] = field(default_factory=list)  # the paths that proved wrong
    _decoding: bool = False
    _tried: set[Kernels] = field(default_factory=lambda: {OWN_KERNELS})

    @property
    def autocast(self) -> torch.dtype | None:
        return torch.bfloat16 if self.precision == "bf16-mixed" else None

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.autocast or weight_dtype(self.precision)

    @cached_property
    def installer(self) -> Installer:
        return Installer(self.module, self.autocast, self.head_module)

    @cached_property
    def recurrent_code(self) -> list[ModuleType]:
        return recurrent_code(self.module)

    @property
    def head_module(self) -> nn.Module | None:
        """The module that the final states enter. A loader's model has none that is known."""
        return self.module.get_output_embeddings() if isinstance(self.module, PreTrainedModel) else None

    def choose_kernels(self, *, decoding: bool) -> None:
        """The fastest that run, for many rows at a time or for decoding's few. Each kind is tried when first due."""
        self._decoding = decoding
        order = choices(self.device, self.compute_dtype, decoding)
        self.kernels = next(kernels for kernels in order if kernels not in self.unusable)
        if self.kernels not in self._tried:
            self._tried.add(self.kernels)
            if not self._runs():
                self.slow_the_kernels()

    def slow_the_kernels(self) -> None:
        self.unusable.add(self.kernels)
        self.choose_kernels(decoding=self._decoding)

    def _runs(self) -> bool:
        """A model that reads a packed weight itself gets NaN, or fails in whatever way its code happens to."""
        with self.running():
            try:
                return not self.states(send([[0, 1]], self.device)).isnan().any()
            except Exception as error:
                if is_device_error(error):
                    raise
                return False

    def running(self) -> AbstractContextManager[None]:
        """Call the model and its head only inside this."""
        return self._with(self.kernels)

    def untouched(self) -> AbstractContextManager[None]:
        """The same with every layer as it was loaded."""
        return self._with(OWN_KERNELS)

    @contextmanager
    def _with(self, kernels: Kernels) -> Iterator[None]:
        self.installer.use(kernels)
        set_float32_products(tf32=self.precision == "tf32")
        with torch.inference_mode(), torch.autocast(self.device.type, self.autocast, enabled=bool(self.autocast)):
            yield

    def _forward(self, ids: Tensor, **inputs: Any) -> Any:
        if not isinstance(self.module, PreTrainedModel):
            return self.module(ids)
        # A mask of ones says that id 0 is no padding, and that positions which start again are no new sequence.
        defaults = {"use_cache": False, "attention_mask": torch.ones_like(ids)} if not inputs.get("use_cache") else {}
        # A tree, which comes with positions, has an attention of its own.
        in_blocks = self.attends_in_blocks and ids.shape[1] > long_rows.LONGEST_WHOLE and "position_ids" not in inputs
        with long_rows.in_blocks(self.module, long_rows.QUERIES) if in_blocks else nullcontext():
            return self.module(input_ids=ids, **defaults | inputs)

    def own_outputs(self, ids: Tensor, positions: Ints, last: int) -> tuple[Tensor, Tensor]:
        """For one sequence, what `head` takes at these positions, and the model's own logits at the last of them."""
        if self.head.layer is None or self.head_module is None:
            logits = self.own_logits(ids)[0]
            logits = logits[send(positions, logits.device)]
            return logits, logits[-last:]
        found = []

        def narrow(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
            found.append(arguments[0][0, send(positions, arguments[0].device)])
            # Cut first: with a batch stride left over from the longer tensor, torch copies the head's whole weight.
            return (found[0][-last:][None], *arguments[1:])

        with self.head_module.register_forward_pre_hook(narrow):
            logits = self._forward(ids).logits[0]
        return found[0].to(next(self.head.layer.parameters()).device), logits

    def own_logits(self, ids: Tensor, **inputs: Any) -> Tensor:
        """[batch, length, vocabulary], by the whole forward pass."""
        output = self._forward(ids, **inputs)
        logits: Tensor = getattr(output, "logits", output)
        if not isinstance(logits, Tensor) or logits.ndim != 3 or logits.shape[:2] != ids.shape:
            found = list(logits.shape) if isinstance(logits, Tensor) else f"a {type(logits).__name__}"
            raise BadInputError(
                f"For token ids of shape {list(ids.shape)} the model returned {found}",
                hint="It must return logits of shape [batch, length, vocabulary], or something with `.logits`.",
            )
        return logits

    def states(self, ids: Tensor, **inputs: Any) -> Tensor:
        """[batch, length, width]: what `head` takes. `inputs` go to a transformers model as they are."""
        if self.head.layer is None or self.head_module is None:
            return self.own_logits(ids, **inputs)
        found = []

        def stop(module: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            found.append(arguments[0])
            raise _Done

        with self.head_module.register_forward_pre_hook(stop), suppress(_Done):
            self.own_logits(ids, **inputs)
        # On several GPUs the head's weight may be elsewhere than the last block.
        return found.pop().to(next(self.head.layer.parameters()).device)

    def tap(
        self, ids: Tensor, modules: Sequence[nn.Module], read: Callable[[nn.Module, Tensor], Tensor], **inputs: Any
    ) -> list[Tensor]:
        """`read` of each module's output as [tokens, width], inside its hook. Nothing after the last of them runs."""
        found: dict[nn.Module, Tensor] = {}
        wanted = set(modules)

        def hook(module: nn.Module, arguments: object, output: Tensor | Sequence[Tensor]) -> None:
            found[module] = read(module, _by_token(output if isinstance(output, Tensor) else output[0], ids))
            if len(found) == len(wanted):
                raise _Done

        with ExitStack() as hooks, suppress(_Done):
            for module in wanted:
                hooks.enter_context(module.register_forward_hook(hook))
            self.own_logits(ids, **inputs)
            silent = [name for name, module in self.module.named_modules() if module in wanted - found.keys()]
            raise BadInputError(f"The model never calls {', '.join(silent)}", hint="Name a module that it runs.")
        return [found[module] for module in modules]


def _by_token(output: Tensor, ids: Tensor) -> Tensor:
    if output.ndim == 4 and output.shape[1:3] == ids.shape and output.shape[:2] != ids.shape:
        output = output.movedim(0, 2)  # Gemma 3n's several streams, side by side
    if output.shape[:2] != ids.shape and output.shape[:-1] != (ids.numel(),):
        raise BadInputError(
            f"A module's output has shape {list(output.shape)}, which is not a state for each token",
            hint="Name a module whose output is [batch, length, width].",
        )
    return output.reshape(ids.numel(), -1)
