"""Finds the fast paths that a newly loaded model can take at all, from a few tokens. `checks` judges their numbers."""

from typing import get_args

import numpy as np
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel

from evaluators.engine.checks import HEAD_STEPS, STEPS, error_in, error_of, head_error
from evaluators.engine.cpu_kernels import OWN_KERNELS, Kernels
from evaluators.engine.devices import is_device_error, send
from evaluators.engine.kv_cache import recurrent_states
from evaluators.engine.long_rows import grows_by_the_square, in_blocks
from evaluators.engine.model import Head, Model
from evaluators.engine.quantised import quantises_activations
from manifests.errors import BadInputError

LENGTH = 6
# A soft cap hardly bends small logits, so the head is probed with larger states than the model gives it.
AMPLIFICATION = 16

_ATTENTION, _RECURRENT = {"full_attention", "sliding_attention"}, {"conv", "linear_attention"}


def choose_paths(model: Model, vocabulary: int) -> None:
    """Set the model's head, kernels and batching."""
    ids = np.random.default_rng(0).integers(vocabulary, size=(2, min(LENGTH, model.context or LENGTH)))
    shared = ids.shape[1] // 2
    ids[0, 0] = 0
    ids[1, :shared] = ids[0, :shared]
    on_device = send(ids, model.device)
    with model.untouched(), model.installer.watching():
        expected = _choose_head(model, on_device)
    rounds = quantises_activations(model.module)
    most = 0.1 if rounds else min(64 * STEPS[model.precision], 0.1)
    if shared and error_of(expected[1, :shared], expected[0, :shared]) > most:
        raise BadInputError(
            "The model is not causal: its output at a token depends on later tokens, or on chance",
            hint="Use a decoder with a causal mask, and no dropout in eval mode.",
        )
    if grows_by_the_square(model.module, model.device, model.compute_dtype):
        with model.untouched(), in_blocks(model.module, queries=2):
            error = error_in(lambda: model.states(on_device), expected)
        model.attends_in_blocks = error <= 8 * STEPS[model.precision]
    if rounds:
        model.unusable |= set(get_args(Kernels)) - {OWN_KERNELS}
        model.batching = "one row at a time"
        return
    model.choose_kernels(decoding=False)
    if _depends_on_longest_row(model):
        model.batching = "one row at a time"
    elif _may_use_a_tree(model, on_device):
        model.batching = "prefix tree"


def _choose_head(model: Model, ids: Tensor) -> Tensor:
    """Returns the model's own states for the head that was chosen."""
    layer = model.head_module
    if layer is None or quantises_activations(layer):
        return model.own_logits(ids)
    seen = []

    def amplify(module: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        seen.append(arguments[0])
        return (arguments[0] * AMPLIFICATION, *arguments[1:])

    with layer.register_forward_pre_hook(amplify):
        logits = model.own_logits(ids).flatten(0, 1)
    if len(seen) == 1 and seen[0].shape[:-1] == ids.shape:
        head = Head.described_by(layer, model.module.config.get_text_config())
        states = seen[0].flatten(0, 1).to(next(layer.parameters()).device) * AMPLIFICATION
        if head_error(head, states, logits) <= HEAD_STEPS * STEPS[model.precision]:
            model.head = head
            return seen[0]
    return model.own_logits(ids)


def _depends_on_longest_row(model: Model) -> bool:
    """LongRoPE turns every position differently once a row of the batch is long, and Doge breaks its ties otherwise."""
    return any(
        "longrope" in str(getattr(module, "rope_type", "")) or hasattr(module, "keep_window_size")
        for module in model.module.modules()
    )


def _may_use_a_tree(model: Model, ids: Tensor) -> bool:
    """Rules out what only rows longer than the checked ones may feel, and state that a tree does not carry."""
    if not isinstance(model.module, PreTrainedModel):
        return False
    config = model.module.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ())
    # Llama 4 scales a query by its place in the batch, which in a tree is not its position.
    if getattr(config, "attn_temperature_tuning", False) or not kinds <= _ATTENTION | _RECURRENT:
        return False
    if kinds & _RECURRENT:
        return bool(kinds & _ATTENTION) and _carries_every_state(model, ids[:1])
    return model.module.is_backend_compatible() and not getattr(model.module, "_is_stateful", False)


def _carries_every_state(model: Model, ids: Tensor) -> bool:
    """Whether the engine keeps as many states as the model's own cache does. It knows no Mamba scan, for one."""
    cache = DynamicCache(config=model.module.config)
    try:
        with model.running():
            model.states(ids, cache=cache, use_cache=True)
            ours = recurrent_states(model)
    except Exception as error:
        if is_device_error(error):
            raise
        return False
    held = (getattr(layer, name, {}) for layer in cache.layers for name in ("conv_states", "recurrent_states"))
    return len(ours) == sum(state is not None for states in held for state in states.values())
