"""Models whose layers are not Llama's, with random weights in float32.

Each has its family's kinds of layer in about their proportions, 75 to 160 million parameters, and SmolLM2's tokenizer.
Heads are untied and embeddings enlarged, since a random model otherwise repeats a few tokens for ever.
"""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.scoring_inputs import SMOL, downloaded

VOCABULARY = 49_152

_FULL, _SLIDING = ["full_attention"], ["sliding_attention"]
_COMMON = {"vocab_size": VOCABULARY, "hidden_size": 512, "tie_word_embeddings": False}
_COMMON |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SHAPES: dict[str, dict[str, Any]] = {
    "Qwen3.5": {
        "model_type": "qwen3_5_text",
        "layer_types": (["linear_attention"] * 3 + _FULL) * 2,
        "intermediate_size": 1792,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "linear_num_key_heads": 8,
        "linear_num_value_heads": 8,
    },
    "gpt-oss": {
        "model_type": "gpt_oss",
        "layer_types": (_SLIDING + _FULL) * 3,
        "intermediate_size": 512,
        "num_attention_heads": 8,
        "num_key_value_heads": 1,
        "num_local_experts": 16,
        "num_experts_per_tok": 4,
    },
    "Gemma 4": {
        "model_type": "gemma4_text",
        "layer_types": (_SLIDING * 4 + _FULL) * 2,
        "intermediate_size": 2048,
        "num_attention_heads": 4,
        "num_key_value_heads": 1,
        "num_kv_shared_layers": 5,
        "hidden_size_per_layer_input": 64,
        "vocab_size_per_layer_input": VOCABULARY,
        "final_logit_softcapping": 30.0,
    },
    "LFM2": {
        "model_type": "lfm2",
        "layer_types": (["conv"] * 2 + _FULL) * 4,
        "intermediate_size": 3456,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
    },
}


def save_shape(name: str, folder: Path) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.for_model(**_COMMON, **SHAPES[name], num_hidden_layers=len(SHAPES[name]["layer_types"]))
    model = AutoModelForCausalLM.from_config(config)
    model.get_input_embeddings().weight.data *= 16
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(downloaded(SMOL)).save_pretrained(folder)
    return folder
