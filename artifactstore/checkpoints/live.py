"""Saving a model of transformers or peft that is in memory, which is left exactly as it was.

`save_pretrained` edits a model's configuration, so it is given a copy that shares the tensors. What it would write
about this process, such as paths, the order of sets or a tokenizer's last padding, is left out: equal models give
equal files.
"""

import copy
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from artifactstore.checkpoints.adapters import HARMLESS_STARTS
from artifactstore.checkpoints.files import ADAPTER_WEIGHTS, GENERATION_CONFIG, json_in
from manifests.errors import BadInputError

_PEFT_PREFIX = "base_model.model."
_TOKENIZER_CONFIG = "tokenizer_config.json"
_HOW_IT_WAS_LOADED = ("is_local", "local_files_only")


def has_adapter(model: Any) -> bool:
    """Whether it is a PeftModel, or was given an adapter by transformers' own `add_adapter` or `load_adapter`."""
    return hasattr(model, "get_base_model") or getattr(model, "_hf_peft_config_loaded", False)


def base_of(model: Any) -> Any:
    """The model of transformers inside. peft has put its layers into that very object."""
    model = _uncompiled(model)
    return _uncompiled(model.get_base_model()) if hasattr(model, "get_base_model") else model


def require_own_weights(model: Any, *, is_wrapped: bool) -> None:
    """A model with peft's layers in it stands for its base only beside its PeftModel, and while that base is intact."""
    configs = getattr(model, "peft_config", {}).values() if _has_layers(model) else ()
    if configs and not is_wrapped:
        raise BadInputError(
            "peft has put an adapter into this model, so it may mean the base or the adapted model",
            hint="Give the PeftModel too, or instead: its base is stored with it.",
        )
    if any(_starts_from_base(config) or getattr(config, "bias", "none") != "none" for config in configs):
        raise BadInputError(
            "The adapter has changed this model's own weights, by its `init_lora_weights` or its `bias`",
            hint="Name the source that the base was loaded from, or load it once more.",
        )


def save_checkpoint(model: Any, folder: Path) -> None:
    """Without any adapter's layers."""
    from transformers import GenerationConfig, PreTrainedModel

    if not isinstance(base := base_of(model), PreTrainedModel):
        raise BadInputError(
            f"A {type(base).__name__} is not a model of transformers or peft",
            hint="Save its weights with `torch.save`, and name that file with a `loader`.",
        )
    bare = _without_layers(base) if _has_layers(base) else copy.copy(base)
    bare.config, bare._hf_peft_config_loaded = copy.deepcopy(base.config), False
    bare.generation_config = GenerationConfig()  # its own may hold settings that transformers loads and will not save
    with _saving("model"):
        bare.save_pretrained(folder)
        if base.can_generate():
            base.generation_config.to_json_file(folder / GENERATION_CONFIG)


def save_adapter(model: Any, folder: Path) -> None:
    """The one that is in use, for the base as `save_checkpoint` writes it."""
    from peft import get_peft_model_state_dict
    from safetensors.torch import save_file

    model = _uncompiled(model)
    name = _adapter_in_use(model)
    config = copy.deepcopy(model.peft_config[name])
    vars(config).update({key: sorted(value) for key, value in vars(config).items() if isinstance(value, set)})
    config.base_model_name_or_path, config.inference_mode = None, True
    if _starts_from_base(config):  # and must not take its share out of that base once more
        config.init_lora_weights = True
    prefix = "" if hasattr(model, "get_base_model") else _PEFT_PREFIX
    with _saving("adapter"):
        tensors = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
        copies = {prefix + key: tensor.to("cpu", copy=True).contiguous() for key, tensor in tensors.items()}
        save_file(copies, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
        config.save_pretrained(str(folder))


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    if not hasattr(tokenizer, "get_vocab") or not hasattr(tokenizer, "save_pretrained"):
        raise BadInputError(
            f"A {type(tokenizer).__name__} is not a tokenizer of transformers", hint="Load it with `AutoTokenizer`."
        )
    with _saving("tokenizer"):
        tokenizer = copy.deepcopy(tokenizer)
        if backend := getattr(tokenizer, "backend_tokenizer", None):  # which remembers the last call's settings
            backend.no_truncation()
            backend.no_padding()
        tokenizer.save_pretrained(folder)
    settings = json_in(folder, _TOKENIZER_CONFIG)
    kept = {key: value for key, value in settings.items() if key not in _HOW_IT_WAS_LOADED}
    (folder / _TOKENIZER_CONFIG).write_text(json.dumps(kept, indent=2) + "\n")


@contextmanager
def leaving_the_caller_alone() -> Iterator[None]:
    """A program that uses torch itself keeps its random numbers and its progress bars, and is shown none of ours."""
    if not {"torch", "transformers"} <= sys.modules.keys():
        yield
        return
    import torch
    from transformers.utils import logging

    had_bars = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        if had_bars:
            logging.enable_progress_bar()


@contextmanager
def _saving(what: str) -> Iterator[None]:
    try:
        with leaving_the_caller_alone():
            yield
    except (RuntimeError, TypeError, ValueError) as error:
        hint = "Its `save_pretrained` must work, in this process alone."
        raise BadInputError(f"The {what} cannot be saved: {error!s:.300}", hint) from error


def _uncompiled(model: Any) -> Any:
    return vars(model)["_modules"].get("_orig_mod", model)


def _has_layers(model: Any) -> bool:
    """Asked without importing peft. `peft_config` alone may be left from an adapter that was merged and unloaded."""
    return any(type(module).__module__.startswith("peft.") for module in model.modules())


def _starts_from_base(config: Any) -> bool:
    return getattr(config, "init_lora_weights", True) not in HARMLESS_STARTS


def _without_layers(module: Any) -> Any:
    """A copy of the tree of modules, with the same tensors, in which each of peft's gives way to what it wraps."""
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import AuxiliaryTrainingWrapper

    if isinstance(module, BaseTunerLayer) and module.merged:
        raise BadInputError(
            "The adapter is merged into its base", hint="Call `unmerge_adapter()`, or give `merge_and_unload()`."
        )
    if isinstance(module, BaseTunerLayer):
        return _without_layers(module.get_base_layer())
    if isinstance(module, AuxiliaryTrainingWrapper):
        return _without_layers(module.original_module)
    bare = copy.copy(module)
    bare._modules = {name: None if child is None else _without_layers(child) for name, child in module._modules.items()}
    return bare


def _adapter_in_use(model: Any) -> str:
    from peft import get_model_status

    status = get_model_status(model)
    if status.enabled is not True or len(status.active_adapters) != 1:
        raise BadInputError(
            "The model does not use exactly one adapter: its adapters are disabled, or several are active",
            hint="Choose one with `set_adapter`.",
        )
    return str(status.active_adapters[0])
