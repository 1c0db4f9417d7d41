"""Models quantised and saved as each package does it, and loaded as it loads them."""

import json
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from evaluators.engine.checkpoint import no_hub_kernels

_GGUF_NAMES = {"qwen3_moe": "qwen3moe", "gemma3_text": "gemma3"}
_GGUF_KEYS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "block_count": "num_hidden_layers",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}


def save_gguf(file, folder, kind="F32", *, split_by="gpt-2", metadata=None, tensors=None):
    """The checkpoint in `folder` as llama.cpp's converter lays it out. `metadata` and `tensors` are added to it."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    architecture = _GGUF_NAMES.get(model.config.model_type, model.config.model_type)
    writer, weights = gguf.GGUFWriter(file, architecture), _gguf_weights(model, architecture)
    settings = {key: getattr(model.config, name, None) for key, name in _GGUF_KEYS.items()}
    settings["feed_forward_length"] = settings["feed_forward_length"] or 4 * model.config.hidden_size
    settings |= _rope(model, weights)
    own = {f"{architecture}.{key}": value for key, value in settings.items() if value}
    for key, value in (own | (metadata or {})).items():
        kinds = {int: gguf.GGUFValueType.UINT32}
        writer.add_key_value(key, value, kinds.get(type(value), gguf.GGUFValueType.get_type(value)))
    _add_tokenizer(writer, Path(folder), model.config, split_by)
    for name, values in (weights | (tensors or {})).items():
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 and "ffn_gate_inp" not in name else "F32"]
        writer.add_tensor(name, gguf.quantize(np.ascontiguousarray(values), stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return Path(file)


def _gguf_weights(model, architecture):
    number = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, weights = gguf.get_tensor_name_map(number, model.config.num_hidden_layers), {}
    for name, values in model.named_parameters():
        values = values.detach()
        if architecture == "llama" and ("q_proj" in name or "k_proj" in name):
            halves = values.reshape(-1, 2, model.config.head_dim // 2, *values.shape[1:])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        if architecture.startswith("gemma") and name.endswith("norm.weight"):
            values = values + 1
        if architecture == "gpt2" and ".c_" in name:
            values = values.t()
        parts = {name: values}
        if name.endswith("gate_up_proj"):
            parts = dict(zip((name.replace("_up", ""), name.replace("gate_", "")), values.chunk(2, 1), strict=True))
        for each, part in parts.items():
            found = names.get_name(each + ".weight" * each.endswith("_proj"), try_suffixes=(".weight", ".bias"))
            weights[found] = part.numpy()
    return weights


def _rope(model, weights):
    if not (rope := getattr(model.config, "rope_parameters", None)):
        return {}
    rope = rope.get("full_attention", rope)
    settings = {"rope.freq_base": float(rope["rope_theta"])}
    if rope["rope_type"] == "llama3":
        scaled = model.model.rotary_emb.inv_freq.numpy()
        weights["rope_freqs.weight"] = (rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled)) / scaled).astype(
            "f4"
        )
    elif rope["rope_type"] != "default":
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
        settings["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    return settings


def _add_tokenizer(writer, folder, config, split_by):
    saved = json.loads((folder / "tokenizer.json").read_text())
    special = {each["id"]: each["content"] for each in saved["added_tokens"]}
    tokens = {number: token for token, number in saved["model"]["vocab"].items()} | special
    ids = range(config.vocab_size)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(split_by)
    writer.add_token_list([tokens.get(number, f"[PAD{number}]") for number in ids])
    writer.add_token_types([3 if number in special else 1 if number in tokens else 5 for number in ids])
    writer.add_token_merges([each if isinstance(each, str) else " ".join(each) for each in saved["model"]["merges"]])
    writer.add_bos_token_id(config.bos_token_id)
    writer.add_eos_token_id(config.eos_token_id)
    writer.add_add_bos_token(False)


def save_bitsandbytes(folder, source, **settings):
    with no_hub_kernels():
        model = AutoModelForCausalLM.from_pretrained(
            source, dtype=torch.float32, device_map="cpu", quantization_config=BitsAndBytesConfig(**settings)
        )
    return _saved(model, folder, source)


def save_compressed(folder, source, presets, ignore=("lm_head",), **settings):
    """`presets` gives the layers for each of compressed-tensors' named schemes, or for a scheme's own fields."""
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    config = QuantizationConfig(config_groups=presets, ignore=list(ignore), **settings)
    apply_quantization_config(model, config, show_progress=False)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Linear) and hasattr(layer, "quantization_scheme"):
            _calibrate(layer, layer.quantization_scheme.weights)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    _saved(model, folder, source)
    compressor.update_config(folder)
    return Path(folder)


def _calibrate(layer, rounding):
    """The weights' scales from their extremes, as llm-compressor's simplest observer finds them."""
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    weight = layer.weight.data
    rows, columns = (*layer.weight_scale.shape, 1)[:2]
    blocks = weight.reshape(rows, len(weight) // rows, columns, -1)
    overall = generate_gparam(weight.min(), weight.max()) if hasattr(layer, "weight_global_scale") else None
    scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), rounding, overall)
    found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": overall}
    found |= {"input_scale": torch.tensor(0.05), "input_global_scale": torch.tensor(100.0)}
    for name, value in found.items():
        if hasattr(layer, name):
            getattr(layer, name).data.copy_(value.reshape(-1).view(getattr(layer, name).shape))


def as_block_fp8(folder):
    """Rewrites a checkpoint in compressed-tensors' FP8_BLOCK as DeepSeek and Qwen save the same numbers."""
    tensors = load_file(folder / "model.safetensors")
    renamed = {name.replace("weight_scale", "weight_scale_inv"): tensor for name, tensor in tensors.items()}
    save_file(renamed, folder / "model.safetensors")
    return requantised(
        folder, replace=True, quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128]
    )


def requantised(folder, replace=False, **settings):
    """Changes what config.json says of the quantisation, and no tensor."""
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = ({} if replace else config.get("quantization_config", {})) | settings
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _saved(model, folder, source):
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return Path(folder)


def own_model(source, adapter=None):
    """As its package runs it, with its quantised layers in place."""
    source = Path(source)
    where = {"pretrained_model_name_or_path": source}
    if source.suffix == ".gguf":
        where = {"pretrained_model_name_or_path": source.parent, "gguf_file": source.name}
    with no_hub_kernels():
        model = AutoModelForCausalLM.from_pretrained(**where, dtype=torch.float32, device_map="cpu")
        for layer in model.modules():
            # On some processors NF4 has a kernel in bfloat16, whatever its compute type is.
            if hasattr(layer, "support_avx512bf16_for_cpu"):
                layer.support_avx512bf16_for_cpu = False
        if hasattr(model, "ct_decompress_hook"):  # as its first forward pass would
            model.hf_quantizer.compressor.decompress_model(model)
        if adapter:
            from peft import PeftModel

            model = PeftModel.from_pretrained(model, adapter)
    return model.eval()
