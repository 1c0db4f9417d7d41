"""A GGUF model in transformers' terms: the configuration that llama.cpp would run it with, and its tensors' names.

transformers' own reader passes over the settings and tensors that it does not know, such as Llama 3's RoPE scaling,
and so would score another model. Here each one is understood, or the file is refused.
"""

import math
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from artifactstore.checkpoints.gguf import ROPE_FACTORS, TYPES, Header
from artifactstore.checkpoints.safetensors import Tensor
from manifests.errors import BadInputError

Config = dict[str, Any]

_OTHER_WAY = "Compare a checkpoint that transformers saved, or one in another scheme of docs/reference/quantised.md."
_HARMLESS = {"expert_count": 0, "expert_used_count": 0, "attention.causal": True}  # at these values
_SHOWN_BY_SHAPES = ("vocab_size", "attention.value_length")
_LLAMA_3 = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}

_IN_LAYER = re.compile(r"blk\.(\d+)\.(.+)")
_LLAMA_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "blk": "model.layers",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.*.gate_proj",
    "ffn_up_exps": "mlp.experts.*.up_proj",
    "ffn_down_exps": "mlp.experts.*.down_proj",
}
_GEMMA_NAMES = _LLAMA_NAMES | {"ffn_norm": "pre_feedforward_layernorm", "post_ffw_norm": "post_feedforward_layernorm"}
_GEMMA_NAMES |= {"post_attention_norm": "post_attention_layernorm"}
_GPT2_NAMES = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "blk": "transformer.h",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
_NAMES = {"gpt2": _GPT2_NAMES, "gemma2": _GEMMA_NAMES, "gemma3": _GEMMA_NAMES}


def renamed_tensors(header: Header) -> dict[str, Tensor]:
    """As `save_pretrained` would name them, with each expert apart. One that has no such name keeps its own."""
    names, found = _NAMES.get(header.architecture, _LLAMA_NAMES), {}
    for own, tensor in header.weights.items():
        module, _, kind = own.rpartition(".")
        if layer := _IN_LAYER.fullmatch(module):
            name = f"{names['blk']}.{layer[1]}.{names.get(layer[2], layer[2])}.{kind}"
        else:
            name = f"{names.get(module, module)}.{kind}"
        if "*" not in name:
            found[name] = tensor
            continue
        size = tensor.size // tensor.shape[0]
        for expert, start in enumerate(range(tensor.start, tensor.stop, size)):
            found[name.replace("*", str(expert))] = replace(
                tensor, shape=tensor.shape[1:], start=start, stop=start + size
            )
    return found


def config_of(header: Header) -> Config:
    """Refuses a file that could not be run as llama.cpp runs it."""
    _require_readable(header)
    settings = _Settings(header)
    config = _ARCHITECTURES[header.architecture](settings)
    if unread := settings.unread():
        raise _unsupported(f"sets {header.architecture}.{unread[0]}")
    start, *ends = (header.metadata.get(f"tokenizer.ggml.{each}_token_id") for each in ("bos", "eos", "eot", "eom"))
    return config | {
        "vocab_size": header.tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in header.tensors,
        "bos_token_id": start,
        "eos_token_id": [end for end in ends if end is not None] or None,
        "pad_token_id": None,
    }


def _require_readable(header: Header) -> None:
    if content := header.other_content:
        join = "Join the parts with `llama-gguf-split --merge`, and name that file."
        raise BadInputError(f"The GGUF file holds {content}", join if "split" in content else "Name a whole model.")
    if header.architecture not in _ARCHITECTURES:
        raise BadInputError(
            f"The GGUF file's architecture is `{header.architecture}`, and only these can be run: "
            + ", ".join(_ARCHITECTURES),
            _OTHER_WAY,
        )
    if unknown := {tensor.dtype for tensor in header.tensors.values()} - {name for name, *_ in TYPES.values()}:
        raise _unsupported(f"has tensors of ggml's {min(unknown)}")
    if "token_embd.weight" not in header.tensors:
        raise BadInputError("The GGUF file has no token_embd.weight", "Convert the model again.")


def _unsupported(what: str) -> BadInputError:
    return BadInputError(f"The GGUF file {what}, and cannot be run here as llama.cpp would run it", _OTHER_WAY)


class _Settings:
    """The metadata under an architecture's name. It remembers what was read."""

    def __init__(self, header: Header) -> None:
        self.tensors = dict(header.tensors)
        self._prefix = f"{header.architecture}."
        own = (key for key in header.metadata if key.startswith(self._prefix))
        self._left = {key.removeprefix(self._prefix): header.metadata[key] for key in own}

    def number(self, key: str, default: float | None = None) -> Any:
        """A positive one. llama.cpp takes 0 to mean the default."""
        value = self._left.pop(key, None) or default
        if value is None:
            raise BadInputError(f"The GGUF file does not say its {self._prefix}{key}", "Convert the model again.")
        if not (isinstance(value, int | float) and 0 <= value < math.inf):
            raise _unsupported(f"sets {self._prefix}{key} to {value!r:.40}")
        return value

    def word(self, key: str, default: str) -> str:
        return str(self._left.pop(key, default))

    def unread(self) -> list[str]:
        if ROPE_FACTORS in self.tensors:
            raise _unsupported(f"has {ROPE_FACTORS}")
        return [key for key, value in self._left.items() if key not in _SHOWN_BY_SHAPES and _HARMLESS.get(key) != value]


def _decoder(settings: _Settings, model_type: str, name: str) -> Config:
    """What Llama and its descendants share."""
    width, heads = settings.number("embedding_length"), settings.number("attention.head_count")
    head_width = settings.number("attention.key_length", width // heads)
    if settings.number("rope.dimension_count", head_width) != head_width:
        raise _unsupported("applies RoPE to only a part of each head")
    return {
        "model_type": model_type,
        "architectures": [f"{name}ForCausalLM"],
        "max_position_embeddings": settings.number("context_length"),
        "num_hidden_layers": settings.number("block_count"),
        "hidden_size": width,
        "intermediate_size": settings.number("feed_forward_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": settings.number("attention.head_count_kv", heads),
        "head_dim": head_width,
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _rope(settings),
    }


def _rope(settings: _Settings) -> Config:
    rope = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base", 10_000.0)}
    kind, factor = settings.word("rope.scaling.type", "linear"), settings.number("rope.scaling.factor", 1.0)
    if kind == "none" or factor == 1:
        settings.number("rope.scaling.original_context_length", 0)
        return rope
    if kind == "yarn":
        rope["original_max_position_embeddings"] = settings.number("rope.scaling.original_context_length")
    elif kind != "linear":
        raise _unsupported(f"scales RoPE by `{kind}`")
    return rope | {"rope_type": kind, "factor": factor}


def _llama(settings: _Settings) -> Config:
    config = _decoder(settings, "llama", "Llama")
    if factors := settings.tensors.pop(ROPE_FACTORS, None):
        config["rope_parameters"] = _llama_3_rope(config["rope_parameters"], config["head_dim"], factors)
    biases = {"attention_bias": "blk.0.attn_q.bias", "mlp_bias": "blk.0.ffn_up.bias"}
    return config | {key: name in settings.tensors for key, name in biases.items()}


def _llama_3_rope(rope: Config, head_width: int, factors: Tensor) -> Config:
    """The file has only a divisor for each frequency, so they must be those that Llama 3's own settings give."""
    if (factors.dtype, factors.shape, rope["rope_type"]) == ("F32", (head_width // 2,), "default"):
        found = struct.unpack(f"<{factors.elements}f", factors.read(0, factors.size))
        low, high, context = _LLAMA_3.values()
        turns = (context / (2 * math.pi * rope["rope_theta"] ** (2 * pair / head_width)) for pair in range(len(found)))
        kept = [min(max((each - low) / (high - low), 0), 1) for each in turns]
        pairs = zip(found, kept, strict=True)
        if found[-1] >= 1 and all(abs(each * (share + (1 - share) / found[-1]) - 1) < 1e-4 for each, share in pairs):
            return rope | _LLAMA_3 | {"rope_type": "llama3", "factor": found[-1]}
    raise _unsupported(f"scales RoPE by a {ROPE_FACTORS} that is not Llama 3's")


def _qwen3_moe(settings: _Settings) -> Config:
    return _decoder(settings, "qwen3_moe", "Qwen3Moe") | {
        "num_experts": settings.number("expert_count"),
        "num_experts_per_tok": settings.number("expert_used_count"),
        "moe_intermediate_size": settings.number("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def _gemma(settings: _Settings, model_type: str, name: str, layers_of_27b: int) -> Config:
    """The file does not say how queries are scaled. llama.cpp knows by their depth the models that do it otherwise."""
    config = _decoder(settings, model_type, name)
    is_27b = config["num_hidden_layers"] == layers_of_27b
    scalar = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    return config | {"query_pre_attn_scalar": scalar}


def _gemma2(settings: _Settings) -> Config:
    return _gemma(settings, "gemma2", "Gemma2", layers_of_27b=46) | {
        "sliding_window": settings.number("attention.sliding_window", 4096),
        "attn_logit_softcapping": settings.number("attn_logit_softcapping", 50.0),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 30.0),
    }


def _gemma3(settings: _Settings) -> Config:
    config = _gemma(settings, "gemma3_text", "Gemma3", layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10_000.0)}
    return config | {
        "sliding_window": settings.number("attention.sliding_window"),
        "final_logit_softcapping": settings.number("final_logit_softcapping", 0) or None,
        "rope_parameters": {"full_attention": config["rope_parameters"], "sliding_attention": local},
    }


def _gpt2(settings: _Settings) -> Config:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "n_positions": settings.number("context_length"),
        "n_layer": settings.number("block_count"),
        "n_embd": settings.number("embedding_length"),
        "n_inner": settings.number("feed_forward_length"),
        "n_head": settings.number("attention.head_count"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
    }


_ARCHITECTURES: dict[str, Callable[[_Settings], Config]] = {
    "llama": _llama,
    "qwen2": lambda settings: _decoder(settings, "qwen2", "Qwen2"),
    "qwen3": lambda settings: _decoder(settings, "qwen3", "Qwen3"),
    "qwen3moe": _qwen3_moe,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gpt2": _gpt2,
}
