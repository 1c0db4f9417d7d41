"""A mixture of experts on the engine's own products, which on a CPU are up to twice as fast as torch's grouped one.

transformers stacks every family's experts alike, and says on the module how they are laid out.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

Linear = Callable[[Tensor, Tensor, Tensor | None], Tensor]
_STACKS = ("gate_up_proj", "down_proj")


def is_gated_experts(module: nn.Module) -> bool:
    return getattr(module, "has_gate", False) and not getattr(module, "has_post_expert_norm", True)


def experts_forward(module: Any, linear: Linear) -> Callable[..., Tensor]:
    """Each expert's weight comes to lie in memory as a linear layer's does. Its shape and numbers stay as they are."""
    for stack in (getattr(module, name) for name in _STACKS if module.is_transposed):
        stack.data = stack.data.mT.contiguous().mT
    return partial(_forward, module, linear)


def _forward(module: Any, linear: Linear, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
    """`states` and the output are [tokens, width], and the others [tokens, experts for each]."""
    experts, order = chosen.flatten().sort(stable=True)
    used, counts = (each.tolist() for each in experts.unique_consecutive(return_counts=True))

    def through(name: str, inputs: Tensor) -> Tensor:
        stack = getattr(module, name).mT if module.is_transposed else getattr(module, name)
        parts = zip(used, inputs.split_with_sizes(counts), strict=True)
        with torch.autocast("cpu", enabled=False):  # as torch's grouped product is, which keeps the weights' dtype
            outputs = torch.cat([linear(part, stack[expert], None) for expert, part in parts])
        return outputs.add_(getattr(module, f"{name}_bias")[experts]) if module.has_bias else outputs

    outputs = through(_STACKS[1], module._apply_gate(through(_STACKS[0], states[order // chosen.shape[1]])))
    return (outputs[order.argsort()].view(*chosen.shape, -1) * shares[:, :, None]).sum(1).to(states.dtype)
