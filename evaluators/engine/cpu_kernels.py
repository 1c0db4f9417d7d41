"""The fastest kernels that torch offers for a model's linear layers and activations, put in place and taken out again.

Only a module's `forward` is replaced, so its name, its hooks and any adapter around it go on working. On a CPU the
products go to oneDNN, which can be twice as fast as torch's default, and a packed weight takes the plain one's place.
The choice follows from the processor and never from a timing, so that one machine always gives the same numbers.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.pytorch_utils import Conv1D

from artifactstore.checkpoints.architecture import is_tower
from evaluators.engine.adapters import is_factor
from evaluators.engine.devices import sizes_for
from evaluators.engine.experts import experts_forward, is_gated_experts

Kernels = Literal[
    "packed oneDNN weights", "oneDNN products", "float32 products", "fused activations", "torch's own kernels"
]
OWN_KERNELS: Kernels = "torch's own kernels"

# With AVX2 and no more, torch's default multiplies many rows faster than oneDNN, whose activations are slow there too.
# Only on decoding's few rows does a packed weight still win.
AVX2_ONLY = torch.backends.mkl.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX2"

_FEW_ROWS, _VERY_FEW_ROWS = 128, 32
_FEWEST_WIDENED_ROWS = 8  # for fewer, widening the weight costs more than it saves
_MOST_WIDENED = 1 << 22  # numbers of a weight at once, so that the allocator reuses their memory


def _gelu_tanh(inputs: Tensor) -> Tensor:
    """On a CPU, by way of (1 + tanh(x)) / 2 = sigmoid(2x), which takes half the time of torch's tanh."""
    if sizes_for(inputs.device).gpu:
        return F.gelu(inputs, approximate="tanh")
    wide, slope = inputs.float(), math.sqrt(8 / math.pi)
    gate = torch.addcmul(wide.new_tensor(slope), wide, wide, value=0.044715 * slope).mul_(wide).sigmoid_()
    return gate.mul_(wide).to(inputs.dtype)


# By class name: the function in one step, and oneDNN's name and variant for it.
_GELU_TANH = (_gelu_tanh, ("gelu", "tanh"))
_ACTIVATIONS: dict[str, tuple[Callable[[Tensor], Tensor], tuple[str, str]]] = {
    "NewGELUActivation": _GELU_TANH,
    "FastGELUActivation": _GELU_TANH,
    "GELUTanh": _GELU_TANH,
    "GELUActivation": (F.gelu, ("gelu", "none")),
    "SiLUActivation": (F.silu, ("swish", "")),
}
_NO_ACTIVATION = ("none", "")


def choices(device: torch.device, dtype: torch.dtype, decoding: bool) -> list[Kernels]:
    """The fastest first."""
    if on_onednn(device, dtype, decoding):
        return ["packed oneDNN weights", "oneDNN products", "fused activations", OWN_KERNELS]
    if _is_emulated(device, dtype):
        return ["float32 products", "fused activations", OWN_KERNELS]
    return ["fused activations", OWN_KERNELS]


def on_onednn(device: torch.device, dtype: torch.dtype, decoding: bool = False) -> bool:
    slower = AVX2_ONLY and dtype == torch.float32 and not decoding
    return not sizes_for(device).gpu and not slower and _onednn_has(dtype)


def _is_emulated(device: torch.device, dtype: torch.dtype) -> bool:
    """On a processor without half precision, torch multiplies it at a tenth of float32's rate."""
    return not sizes_for(device).gpu and dtype != torch.float32 and not _onednn_has(dtype)


@cache
def _onednn_has(dtype: torch.dtype) -> bool:
    """Builds without oneDNN lack the operator, and processors without half precision refuse it."""
    try:
        product(torch.ones(2, 2, dtype=dtype), torch.ones(2, 2, dtype=dtype))
    except (AttributeError, RuntimeError):
        return False
    return True


def product(
    inputs: Tensor, weight: Tensor, bias: Tensor | None = None, then: tuple[str, str] = _NO_ACTIVATION
) -> Tensor:
    """`F.linear` on oneDNN, in the weight's dtype, with an activation after it."""
    output: Tensor = torch.ops.mkldnn._linear_pointwise(inputs.to(weight.dtype), weight, bias, then[0], [], then[1])
    return output


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear`, by the faster way."""
    dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
    few = inputs.ndim == 2 and len(inputs) <= _FEW_ROWS and bias is None and dtype == torch.float32
    if few and on_onednn(weight.device, dtype, decoding=True):
        return _product_of_few(inputs.float(), weight)
    if on_onednn(weight.device, dtype):
        return product(inputs, weight.to(dtype), None if bias is None else bias.to(dtype))
    if _is_emulated(weight.device, dtype) and inputs.shape[:-1].numel() >= _FEWEST_WIDENED_ROWS:
        return _widened_product(inputs, weight, bias, dtype)
    return F.linear(inputs.to(weight.dtype), weight, bias)


def _product_of_few(inputs: Tensor, weight: Tensor) -> Tensor:
    """oneDNN repacks its second operand at every call, so that is better the small one."""
    return product(weight, inputs).t().contiguous() if len(inputs) <= _VERY_FEW_ROWS else product(inputs, weight)


def _widened_product(inputs: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The numbers of a product in half precision, which also sums in float32 and rounds once."""
    inputs, output = inputs.to(dtype).float(), inputs.new_empty(*inputs.shape[:-1], len(weight), dtype=dtype)
    step = max(1, _MOST_WIDENED // weight.shape[1])
    with torch.autocast("cpu", enabled=False):
        for start in range(0, len(weight), step):
            columns = slice(start, start + step)
            offset = None if bias is None else bias[columns].to(dtype).float()
            output[..., columns] = F.linear(inputs, weight[columns].to(dtype).float(), offset)
    return output


def store_by_output(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Lay GPT-2's transposed weights out in memory as other models' are. Their shapes and values stay.

    Emulated half precision is otherwise nine times as slow again, and the check would wait for it.
    """
    if _is_emulated(device, dtype):
        for module in model.modules():
            if type(module) is Conv1D:
                weight = module.get_parameter("weight")
                weight.data = weight.data.t().contiguous().t()


class Installer:
    """Puts one kind of kernels in a model at a time. With torch's own, the model is exactly as it was loaded."""

    def __init__(self, model: nn.Module, autocast: torch.dtype | None, head: nn.Module | None) -> None:
        self._model, self._autocast = model, autocast
        # The head is cut into tiles, and its weight is often the embedding's too.
        self._skipped = set(head.modules()) if head else set()
        self._feeders: dict[nn.Module, nn.Module | None] = {}  # by activation
        self._installed, self._undo = OWN_KERNELS, ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Learn from a forward pass which activations take a linear layer's output just as it left that layer."""
        latest: list[Any] = [None, None, None]

        def left(layer: nn.Module, arguments: object, output: Tensor) -> None:
            latest[:] = layer, output, output.clone()

        def entered(activation: nn.Module, arguments: tuple[Tensor, ...]) -> None:
            layer, output, copy = latest
            direct = arguments[0] is output and torch.equal(output, copy)
            self._feeders[activation] = layer if direct and self._feeders.get(activation, layer) is layer else None

        with ExitStack() as hooks:
            for module in self._model.modules():
                if self._is_linear(module):
                    hooks.enter_context(module.register_forward_hook(left))
                elif type(module).__name__ in _ACTIVATIONS:
                    hooks.enter_context(module.register_forward_pre_hook(entered))
            yield

    def use(self, kernels: Kernels) -> None:
        if kernels != self._installed:
            self._undo.close()
            self._installed = OWN_KERNELS
            if kernels != OWN_KERNELS:
                self._install(kernels)
            self._installed = kernels

    def _is_linear(self, module: nn.Module) -> bool:
        return type(module) in (nn.Linear, Conv1D) and module not in self._skipped

    def _install(self, kernels: Kernels) -> None:
        layers: dict[nn.Module | None, _Linear] = {}
        for name, module in self._model.named_modules():
            if kernels != "fused activations" and is_gated_experts(module):
                _replace_forward(module, experts_forward(module, linear), self._undo)
            if kernels == "fused activations" or not self._is_linear(module) or is_tower(name):
                continue
            # The next adapter's numbers are copied over LoRA's factors, so those are read where they lie.
            if kernels == "float32 products" or is_factor(name):
                weight = _oriented(module, module.get_parameter("weight"))
                _replace_forward(module, partial(linear, weight=weight, bias=module.bias), self._undo)
            else:
                layers[module] = _Linear(module, self._autocast, self._undo, pack=kernels == "packed oneDNN weights")
        for activation in self._model.modules():
            feeder = None if AVX2_ONLY else layers.get(self._feeders.get(activation))
            if feeder and feeder.activation is None:
                feeder.activation = activation
                _replace_forward(activation, feeder.activate, self._undo)
            elif type(activation).__name__ in _ACTIVATIONS:
                _replace_forward(activation, _ACTIVATIONS[type(activation).__name__][0], self._undo)


def _replace_forward(module: nn.Module, forward: Callable[[Tensor], Tensor], undo: ExitStack) -> None:
    if "forward" not in vars(module):  # accelerate's own, which moves inputs between GPUs, must stay
        module.forward = forward
        undo.callback(delattr, module, "forward")


def _oriented(module: nn.Module, weight: Tensor) -> Tensor:
    return weight.t() if type(module) is Conv1D else weight


class _Linear:
    """Runs one linear layer on oneDNN, and the activation that follows it while nobody is watching between the two."""

    def __init__(self, module: nn.Module, autocast: torch.dtype | None, undo: ExitStack, *, pack: bool) -> None:
        self.activation: nn.Module | None = None
        self._module = module
        self._plain: Tensor = module.get_parameter("weight")
        weight = _oriented(module, self._plain.data).to(autocast or self._plain.dtype)
        if pack:
            weight = torch.ops.mkldnn._reorder_linear_weight(weight, sizes_for(weight.device).batch_tokens)
        if pack and weight.dtype == self._plain.dtype:
            # One NaN in the weight's shape takes no memory, and fails the probe if any code still reads it.
            self._plain.data = self._plain.new_full((), torch.nan).expand(self._plain.shape)
            undo.callback(self._unpack)
        self._weight = weight
        self._bias = None if module.bias is None else module.get_parameter("bias").to(weight.dtype)
        _replace_forward(module, self.forward, undo)

    def _unpack(self) -> None:
        self._plain.data = _oriented(self._module, self._weight.to_dense()).contiguous()
        del self._weight

    @property
    def _fused(self) -> bool:
        return bool(self.activation and not self._module._forward_hooks and not self.activation._forward_pre_hooks)

    def forward(self, inputs: Tensor) -> Tensor:
        then = _ACTIVATIONS[type(self.activation).__name__][1] if self._fused else _NO_ACTIVATION
        return product(inputs, self._weight, self._bias, then)

    def activate(self, inputs: Tensor) -> Tensor:
        return inputs if self._fused else _ACTIVATIONS[type(self.activation).__name__][0](inputs)
