"""Tiny random models of real architectures, with a tokenizer and adapters, saved as users save theirs."""

from functools import cache
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from artifactstore.plugin import ModelFiles
from evaluators.engine.checkpoint import no_hub_kernels
from manifests.digest import digest_of
from manifests.spec import Weights

VOCABULARY = 320
CONTEXT = 128
END, TURN_START, TURN_END = "<|end|>", "<|turn|>", "<|over|>"  # ids 0, 1 and 2; END is both BOS and EOS
CHAT_TEMPLATE = (
    "{% for message in messages %}<|turn|>{{ message.role }}\n{{ message.content }}<|over|>{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
)
SENTENCES = [
    "The river runs past the old mill and under the stone bridge.",
    "hello world, said the user to the assistant, and the system said nothing.",
    "Question: what is two and three? Answer: two and three is five.",
    "There are other things in the world than the weather in the north.",
]

_COMMON = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = _COMMON | {"intermediate_size": 64, "num_key_value_heads": 2}
SHAPES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "llama": _GROUPED,
    "gpt_neox": _COMMON | {"intermediate_size": 64},
    "qwen2": _GROUPED | {"tie_word_embeddings": True},
    "gemma2": _GROUPED | {"head_dim": 8, "sliding_window": 8, "final_logit_softcapping": 2.0},
    "mistral": _GROUPED | {"sliding_window": 8},
    "cohere": _GROUPED | {"logit_scale": 0.5},
    "granite": _GROUPED | {"logits_scaling": 2.0},
    "opt": _COMMON | {"ffn_dim": 64, "word_embed_proj_dim": 16, "init_std": 0.2},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
}


@cache
def _trained(size):
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size,
        special_tokens=[END, TURN_START, TURN_END],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator(SENTENCES, trainer)
    return backend.to_str()


def tiny_tokenizer(size=VOCABULARY):
    """A byte-level BPE that encodes any text. Another `size`, from 259, gives other ids."""
    backend = Tokenizer.from_str(_trained(size))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=END, eos_token=END, chat_template=CHAT_TEMPLATE)


def tiny_model(shape="gpt2", seed=0, **overrides):
    """Weights large enough that context, a soft cap and every bias move the scores."""
    settings = {"vocab_size": VOCABULARY, "max_position_embeddings": CONTEXT, "initializer_range": 0.2}
    settings |= {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": None}
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(shape, **settings | SHAPES.get(shape, _GROUPED) | overrides)
    )
    for name, parameter in model.named_parameters():
        if name.endswith(".bias"):
            torch.nn.init.normal_(parameter, std=0.1)
    return model.eval()


def save_model(folder, shape="gpt2", seed=0, tokenizer_size=VOCABULARY, **overrides):
    """A checkpoint folder. With `tokenizer_size=None` it has no tokenizer."""
    tiny_model(shape, seed, **overrides).save_pretrained(folder)
    if tokenizer_size:
        tiny_tokenizer(tokenizer_size).save_pretrained(folder)
    return Path(folder)


def save_adapter(folder, base, seed=0, **lora):
    """A LoRA folder for the checkpoint in `base`, with every tensor moved as training would. `lora` is peft's own."""
    from peft import LoraConfig, get_peft_model

    model = AutoModelForCausalLM.from_pretrained(base)
    settings = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    torch.manual_seed(seed)
    config = LoraConfig(fan_in_fan_out=model.config.model_type == "gpt2", **settings | lora)
    with no_hub_kernels():
        adapted = get_peft_model(model, config)
    with torch.no_grad():
        for parameter in adapted.parameters():
            if parameter.requires_grad:
                parameter += 0.05 * torch.randn_like(parameter)
    adapted.save_pretrained(folder)
    return Path(folder)


def reference_model(checkpoint, adapter=None):
    """The model as transformers and peft load it by themselves, in float32 and with plain attention."""
    model = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    if adapter:
        from peft import PeftModel

        with no_hub_kernels():
            model = PeftModel.from_pretrained(model, adapter)
    return model.eval()


def model_files(checkpoint, adapter=None, name="model", **weights):
    """What an evaluator is handed for these folders, with no store. `weights` may give `scale` or `loader`."""
    digests = [folder and _folder_digest(Path(folder)) for folder in (checkpoint, adapter)]
    return ModelFiles(name, Weights(*digests, **weights), Path(checkpoint), adapter and Path(adapter))


def _folder_digest(folder):
    return digest_of(b"".join(file.read_bytes() for file in sorted(folder.iterdir()) if file.is_file()))
