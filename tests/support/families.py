"""A tiny model of each popular family, saved by the class that its publisher uses."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny_models import CONTEXT, VOCABULARY

_IDS = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
_PLAIN = _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_PLAIN |= {"max_position_embeddings": CONTEXT}
_DENSE = _PLAIN | {"intermediate_size": 48, "num_key_value_heads": 2}
_HEADS = _DENSE | {"head_dim": 8}
_SLIDING = _HEADS | {"sliding_window": 20, "layer_types": ["sliding_attention", "full_attention"]}
_ROUTED = {"num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LINEAR = _HEADS | {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2}
_LINEAR |= {"linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_LATENT = _DENSE | _ROUTED | {"num_key_value_heads": 4, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
_LATENT |= {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 8}
_PER_LAYER = {"vocab_size_per_layer_input": VOCABULARY, "hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
_LLAMA4 = _HEADS | {"intermediate_size_mlp": 48, "num_local_experts": 2, "floor_scale": 16, "no_rope_layers": [1, 0]}
_MROPE = _HEADS | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1]}}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}

FAMILIES = {
    **dict.fromkeys(["llama", "qwen2", "phi", "phi3", "olmo2", "granite", "cohere", "starcoder2", "smollm3"], _DENSE),
    **dict.fromkeys(["qwen3", "gemma", "glm4"], _HEADS),
    **dict.fromkeys(["gemma2", "gemma3_text", "cohere2", "olmo3"], _SLIDING),
    **dict.fromkeys(["gpt2", "falcon", "bloom", "openai-gpt"], _PLAIN),
    "mistral": _HEADS | {"sliding_window": 20},
    "mixtral": _HEADS | {"num_local_experts": 4},
    "qwen3_moe": _HEADS | _ROUTED | {"num_experts": 4},
    "gpt_oss": _SLIDING | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": _LATENT | {"first_k_dense_replace": 1},
    "gemma3n_text": _SLIDING | _PER_LAYER | {"laurel_rank": 4, "activation_sparsity_pattern": [0.5, 0.0]},
    "gemma4_text": _SLIDING | _PER_LAYER | {"global_head_dim": 16},
    "llama4_text": _LLAMA4 | {"attention_chunk_size": None},
    "lfm2": _DENSE | {"layer_types": ["conv", "full_attention"]},
    "gpt_neox": _PLAIN | {"intermediate_size": 48},
    "opt": _PLAIN | {"ffn_dim": 48, "word_embed_proj_dim": 32},
    "mamba": _IDS | {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "falcon_h1": _HEADS
    | {
        "mamba_d_ssm": 32,
        "mamba_n_heads": 4,
        "mamba_d_state": 4,
        "mamba_chunk_size": 16,
        "mlp_multipliers": [0.4, 2.0],
    },
    "bamba": _DENSE | {"attn_layer_indices": [1], "mamba_n_heads": 4, "mamba_d_state": 4, "mamba_chunk_size": 16},
    "doge": _DENSE | {"keep_window_size": 24},
    "xlm": _IDS
    | {
        "pad_token_id": 2,
        "emb_dim": 32,
        "n_layers": 2,
        "n_heads": 4,
        "causal": True,
        "max_position_embeddings": CONTEXT,
    },
    "roberta": _PLAIN | {"intermediate_size": 48, "is_decoder": True, "pad_token_id": 1},
    "gemma3": {"text_config": _SLIDING, "vision_config": _TOWER},
    "mistral3": {"text_config": _HEADS | {"model_type": "mistral"}, "vision_config": _TOWER},
    "qwen2_5_vl": {"text_config": _MROPE, "vision_config": _QWEN_TOWER},
    "qwen3_vl": {"text_config": _MROPE, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
    "qwen3_5": {"text_config": _LINEAR, "vision_config": _QWEN_TOWER},
    "llama4": {
        "text_config": _LLAMA4 | {"attention_chunk_size": 32},
        "vision_config": _TOWER
        | dict.fromkeys(["vision_output_dim", "projector_input_dim", "projector_output_dim"], 16),
    },
}


def published_class(family):
    return AutoModelForImageTextToText if "text_config" in FAMILIES[family] else AutoModelForCausalLM


def save_family(folder, family, seed=0, **overrides):
    """Saves it, and gives it back as transformers loads it, in float32 and with plain attention."""
    torch.manual_seed(seed)
    settings = {key: dict(value) if isinstance(value, dict) else value for key, value in FAMILIES[family].items()}
    model = published_class(family).from_config(AutoConfig.for_model(family, **settings | overrides))
    for name, tensor in model.named_parameters():
        if tensor.ndim > 1 and "A_log" not in name:
            torch.nn.init.normal_(tensor, std=0.2)
    model.save_pretrained(folder)
    return published_class(family).from_pretrained(folder, attn_implementation="eager").eval().requires_grad_(False)
