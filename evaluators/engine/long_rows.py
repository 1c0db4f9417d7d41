"""A model's own attention, for a block of queries at a time, so that a long row's memory grows with its length.

transformers' eager attention holds every score at once. So does torch's fused attention on CUDA for grouped queries in
float32, and a window's mask is a square on any device. Here the same functions get only some rows of that square.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

from evaluators.engine.attention import Mask, attending_by
from evaluators.engine.devices import sizes_for

LONGEST_WHOLE = 1024  # tokens that attend all at once
QUERIES = 256

_NAME = "artstore_blocks"
_active: ContextVar[tuple[str, int]] = ContextVar("blocks")


def grows_by_the_square(module: Any, device: torch.device, dtype: torch.dtype) -> bool:
    if not isinstance(module, PreTrainedModel):
        return False
    config = module.config.get_text_config()
    masked = any(getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size"))
    return config._attn_implementation != "sdpa" or masked or (sizes_for(device).gpu and dtype == torch.float32)


@contextmanager
def in_blocks(module: Any, queries: int) -> Iterator[None]:
    config = module.config.get_text_config()
    token = _active.set((config._attn_implementation, queries))
    try:
        with attending_by(config, _NAME):
            yield
    finally:
        _active.reset(token)


def _rows(mask: Mask, make: Callable[..., Tensor], start: int, end: int) -> Tensor:
    block = {"q_offset": start, "q_length": end - start, "kv_length": end, "allow_is_causal_skip": False}
    return make(**mask.options | block)


def _attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Mask, **options: Any
) -> tuple[Tensor, None]:
    own, height = _active.get()
    attend = (
        sys.modules[type(module).__module__].eager_attention_forward if own == "eager" else AttentionInterface()[own]
    )
    parts = []
    for start in range(0, query.shape[2], height):
        end = min(start + height, query.shape[2])
        mask = _rows(attention_mask, AttentionMaskInterface()[own], start, end).to(query.device)
        parts.append(attend(module, query[:, :, start:end], key[:, :, :end], value[:, :, :end], mask, **options)[0])
    return torch.cat(parts, dim=1), None


AttentionInterface.register(_NAME, _attention)
AttentionMaskInterface.register(_NAME, lambda **options: Mask(options))
