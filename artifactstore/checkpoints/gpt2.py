"""GPT-2-shaped weights, nanoGPT's among them, as transformers' GPT-2 holds them. Sizes are read from the tensors."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from artifactstore.checkpoints.pickled import State
from manifests.errors import BadInputError

_PREFIX = "transformer."
_HEAD = "lm_head.weight"
_MATRICES = ("attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_SPELLINGS = {
    "n_head": ("n_head", "n_heads", "num_heads", "num_attention_heads"),
    "activation_function": ("activation_function", "activation", "hidden_act"),
    "layer_norm_epsilon": ("layer_norm_epsilon", "layer_norm_eps"),
    "scale_attn_weights": ("scale_attn_weights",),
    "scale_attn_by_inverse_layer_idx": ("scale_attn_by_inverse_layer_idx",),
    "bos_token_id": ("bos_token_id",),
    "eos_token_id": ("eos_token_id",),
}


def has_shape(state: State) -> bool:
    names = {name.removeprefix(_PREFIX) for name in state}
    return {"wte.weight", "wpe.weight", "h.0.attn.c_attn.weight", "h.0.mlp.c_fc.weight"} <= names


def standardise(state: State, given: Mapping[str, Any]) -> tuple[State, dict[str, Any]]:
    """The tensors under transformers' names and orientation, a tied head left out, and the configuration for them."""
    body = {name.removeprefix(_PREFIX): tensor for name, tensor in state.items()}
    head = body.pop(_HEAD, None)
    if head is None and given.get("tie_word_embeddings") is False:
        raise BadInputError(f"The weights lack {_HEAD}, and it is not tied", hint="Save the model with its head.")
    layers = len({found[1] for name in body if (found := re.match(r"h\.(\d+)\.", name))})
    _require_only_gpt2_tensors(body, layers)
    outputs, inputs = body["h.0.attn.c_attn.weight"].shape
    # nanoGPT keeps its matrices in nn.Linear, and transformers in Conv1D, which holds the transpose.
    is_nanogpt = outputs == 3 * inputs
    if is_nanogpt:
        matrices = tuple(f"{matrix}.weight" for matrix in _MATRICES)
        body = {name: tensor.T if name.endswith(matrices) else tensor for name, tensor in body.items()}
    tied = head is None or torch.equal(head, body["wte.weight"])
    config = _config(body, layers, given, "gelu" if is_nanogpt else "gelu_new") | {"tie_word_embeddings": tied}
    standard = {_PREFIX + name: tensor for name, tensor in body.items()}
    return standard if head is None or tied else standard | {_HEAD: head}, config


def zero_biases(state: State) -> State:
    """The biases that `state` lacks. transformers' GPT-2 always has them, and a zero changes no output."""
    return {
        name.removesuffix("weight") + "bias": tensor.new_zeros(tensor.shape[-1])
        for name, tensor in state.items()
        if re.search(r"\.(ln|c)_\w+\.weight$", name) and name.removesuffix("weight") + "bias" not in state
    }


def _require_only_gpt2_tensors(body: State, layers: int) -> None:
    modules = ["ln_f", *(f"h.{layer}.{part}" for layer in range(layers) for part in ("ln_1", "ln_2", *_MATRICES))]
    needed = {f"{module}.weight" for module in ("wte", "wpe", *modules)}
    unknown = body.keys() - needed - {f"{module}.bias" for module in modules}
    for problem, names in (("lack", needed - body.keys()), ("also hold", unknown)):
        if names:
            raise BadInputError(
                f"The weights are shaped like GPT-2's, but {problem} {', '.join(sorted(names)[:4])}",
                hint='For an architecture of your own, add loader = "model.py:build".',
            )


def _config(body: State, layers: int, given: Mapping[str, Any], activation: str) -> dict[str, Any]:
    vocabulary, width = body["wte.weight"].shape
    measured = {"vocab_size": vocabulary, "n_embd": width, "n_layer": layers, "n_positions": len(body["wpe.weight"])}
    for key, value in measured.items():
        if given.get(key) not in (None, value):
            raise BadInputError(
                f"The configuration says {key} = {given[key]}, and the weights have {value}",
                hint="Check that `config` belongs to this checkpoint.",
            )
    settings: dict[str, Any] = {"activation_function": activation, "bos_token_id": None, "eos_token_id": None}
    for key, spellings in _SPELLINGS.items():
        if values := [given[spelling] for spelling in spellings if given.get(spelling) is not None]:
            settings[key] = values[0]
    heads = settings.get("n_head")
    if not isinstance(heads, int) or heads < 1 or width % heads:
        raise BadInputError(
            f"The weights are shaped like GPT-2's, {width} wide, and n_head is {heads or 'not given'}",
            hint="Tensors do not show the number of heads. Add it to the model, as in config = { n_head = 12 }.",
        )
    identity = {"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}
    return identity | measured | settings | {"n_inner": body["h.0.mlp.c_fc.weight"].shape[1]}
