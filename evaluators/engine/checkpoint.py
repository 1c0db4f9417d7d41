"""Builds a model from safetensors or GGUF alone, and only if every tensor has its place and every place a tensor.

transformers would warn and carry on with random weights. No pickle, remote code or downloaded kernel is ever run.
"""

import logging
import os
import re
import sys
import types
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import transformers
from safetensors import safe_open
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MULTIMODAL_LM_MAPPING, AutoConfig, AutoModel

from artifactstore.checkpoints.architecture import is_tower
from artifactstore.checkpoints.files import GGUF_WEIGHTS, WEIGHTS_INDEX, json_in
from artifactstore.checkpoints.quantised import dense_tensors, quantisation_settings, scales_of
from artifactstore.checkpoints.safetensors import Tensor as Stored
from artifactstore.checkpoints.safetensors import read_header
from artifactstore.text import count
from evaluators.engine.devices import is_device_error
from evaluators.engine.quantised import CONV1D, finish_loading, for_loading, gguf_tensors
from manifests.errors import ArtstoreError, BadInputError
from manifests.spec import Loader

# Masks and frequencies that older versions of transformers saved, and that a model now makes for itself.
_OLD_BUFFERS = re.compile(r"(^|\.)((attn|attention)\.(bias|masked_bias|causal_mask)|rotary_emb\.inv_freq)$")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "seq_length",
    "block_size",
    "n_ctx",
    "max_target_positions",
)
_TIMM_TOWERS = ("gemma3n_vision", "timm_wrapper")
_NAMES_SHOWN = 5


def context_of(module: nn.Module | None, folder: Path) -> int | None:
    """The most tokens that the model reads at once, if it has a limit. A loader's model may be left out."""
    settings = types.SimpleNamespace(**json_in(folder))
    config = module.config.get_text_config() if isinstance(module, transformers.PreTrainedModel) else settings
    limits = (getattr(config, key, None) for key in _CONTEXT_KEYS)
    limit = next((limit for limit in limits if isinstance(limit, int) and limit > 0), None)
    return limit and limit - _reserved_positions(module, limit)


def language_model(model: Any, *parts: nn.Module) -> Any:
    """The innermost transformers model that embeds the tokens and has these parts. It ends before the head."""
    needed = {model.get_input_embeddings(), *parts}
    holders = (each for each in model.modules() if isinstance(each, transformers.PreTrainedModel))
    return [model, *(each for each in holders if needed <= set(each.modules()))][-1]


def _reserved_positions(module: nn.Module | None, limit: int) -> int:
    """RoBERTa and its kin count positions from after the padding id, in a table that is no longer for it."""
    if not isinstance(module, transformers.PreTrainedModel):
        return 0
    for name, table in module.named_modules():
        is_table = isinstance(table, nn.Embedding) and "position" in name and not is_tower(name)
        if is_table and table.num_embeddings == limit and table.padding_idx is not None:
            # ProphetNet also reads the position after the last.
            return int(table.padding_idx + 1 + (module.config.model_type == "prophetnet"))
    return 0


@contextmanager
def open_tensors(folder: Path) -> Iterator[dict[str, Any]]:
    """Each tensor of a checkpoint or adapter, unread. Read ones are copies: a mapped file would stay in memory."""
    if (folder / GGUF_WEIGHTS).exists():
        yield gguf_tensors(folder)
        return
    with ExitStack() as stack:
        files = [stack.enter_context(safe_open(file, "pt", backend="pread")) for file in _weight_files(folder)]
        yield {name: file.get_slice(name) for file in files for name in file.keys()}  # noqa: SIM118


def stored_tensors(folder: Path) -> dict[str, Stored]:
    return {name: each for file in _weight_files(folder) for name, each in read_header(file, file.name).items()}


def _weight_files(folder: Path) -> list[Path]:
    names = set(json_in(folder, WEIGHTS_INDEX).get("weight_map", {}).values())
    return [file for file in sorted(folder.glob("*.safetensors")) if not names or file.name in names]


def tensor_shapes(folder: Path) -> dict[str, list[int]]:
    with open_tensors(folder) as tensors:
        return {name: tensor.get_shape() for name, tensor in tensors.items()}


@contextmanager
def explained(what: str, hint: str) -> Iterator[None]:
    """Silence the libraries' warnings, which the checks here replace, and make their failures the user's to read."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ArtstoreError, OSError):
        raise
    except Exception as error:
        if is_device_error(error):
            raise
        cause = "\n".join(str(error).strip().splitlines()[:_NAMES_SHOWN])
        raise BadInputError(f"{what}: {type(error).__name__}: {cause}", hint) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


@contextmanager
def no_hub_kernels() -> Iterator[None]:
    """Some of transformers' models fetch and import a kernel from the Hub as they are imported, built or first run.

    The setting covers most of them, and GPT-Neo asks `kernels` directly. So does bitsandbytes as it is imported, which
    peft does wherever it is installed.
    """
    setting = os.environ.get("USE_HUB_KERNELS", "YES")
    os.environ["USE_HUB_KERNELS"] = "NO"
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)  # it would report the refusal
    try:
        with patch("kernels.get_kernel", side_effect=ImportError("A kernel from the Hub is remote code")):
            yield
    finally:
        os.environ["USE_HUB_KERNELS"] = setting


def require_match(what: str, hint: str, **faults: Collection[str]) -> None:
    """Refuse, naming the tensors under each kind of fault."""
    lines = []
    for fault, names in faults.items():
        if names:
            more = f", and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"{count(len(names), f'{fault} tensor')}: {', '.join(sorted(names)[:_NAMES_SHOWN])}{more}")
    if lines:
        raise BadInputError("\n".join([what, *lines]), hint)


def _misshapen(name: str, found: Collection[int], wanted: Collection[int]) -> str:
    return f"{name} (is {list(found)}, should be {list(wanted)})"


def load_pretrained(folder: Path, dtype: torch.dtype, device: str) -> Any:
    """On the device "meta", only the files' headers are read, and a quantised model is outlined as a plain one."""
    hint = "Check that config.json belongs to these weights, and that they are a causal language model's."
    with explained("transformers cannot load the checkpoint", hint), no_hub_kernels(), open_tensors(folder) as tensors:
        architecture, config = _architecture(folder, tensors)
        quantised = quantisation_settings(json_in(folder))
        if device == "meta":
            tensors = {name: torch.empty(shape, device="meta") for name, shape in _dense_shapes(folder, tensors)}
        elif quantised:
            config.quantization_config = for_loading(quantised)
        with _without_timm():
            model, report = architecture.from_pretrained(
                None,  # given the tensors, it opens no file of its own
                config=config,
                state_dict=tensors,
                dtype=dtype,
                device_map="auto" if device == "cuda" and torch.cuda.device_count() > 1 else device,
                use_kernels=False,
                ignore_mismatched_sizes=True,  # so that they are listed, and refused below
                output_loading_info=True,
            )
    require_match(
        "The checkpoint's tensors do not fit its config.json",
        hint,
        missing=[name for name in report["missing_keys"] if not is_tower(name)],
        unused=[name for name in report["unexpected_keys"] if not (_OLD_BUFFERS.search(name) or is_tower(name))],
        misshapen=[_misshapen(*fault) for fault in report["mismatched_keys"]],
    )
    for name, parameter in model.named_parameters():
        if name in report["missing_keys"]:
            parameter.data = _placeholder(parameter.shape, parameter.dtype, parameter.device)
    if quantised and device != "meta":
        with explained("The checkpoint cannot be dequantised", hint):
            finish_loading(model, quantised, set(scales_of(stored_tensors(folder))), dtype)
    return model.requires_grad_(False)


def _dense_shapes(folder: Path, tensors: Mapping[str, Any]) -> list[tuple[str, Sequence[int]]]:
    if not (quantised := quantisation_settings(config := json_in(folder))):
        return [(name, tensor.get_shape()) for name, tensor in tensors.items()]
    stored = stored_tensors(folder)
    # bitsandbytes makes linear layers of GPT-2's transposed ones.
    turned = set(filter(CONV1D.search, scales_of(stored))) if quantised["quant_method"] == "bitsandbytes" else ()
    return [(name, each.shape[:: -1 if name in turned else 1]) for name, each in dense_tensors(config, stored).items()]


def _placeholder(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """For a tensor that text should not need. It takes no memory, and gives NaN if it is needed after all."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(*shape)


@contextmanager
def _without_timm() -> Iterator[None]:
    """Gemma 3n's vision tower needs that library only to be built, and text never reaches it."""
    build = AutoModel.from_config

    def build_unless_timm(config: Any, **options: Any) -> Any:
        return nn.Identity() if config.model_type in _TIMM_TOWERS else build(config, **options)

    with patch.object(AutoModel, "from_config", build_unless_timm):
        yield


def _architecture(folder: Path, names: Collection[str]) -> tuple[Any, Any]:
    """The class that saved these tensors, and its configuration. A multimodal model is then given text alone."""
    config = _config(folder)
    text = config.get_text_config() if "text_config" in config.sub_configs else config
    if text is not config and (config.is_encoder_decoder or text.is_encoder_decoder):
        raise BadInputError(f"A `{config.model_type}` model is an encoder and a decoder", hint="Name a causal one.")
    is_whole = any(is_tower(name) or "language_model" in name for name in names)
    if (
        text is not config
        and _is_multimodal(type(config))
        and (is_whole or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING)
    ):
        return MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)], config
    if type(text) in MODEL_FOR_CAUSAL_LM_MAPPING and not is_whole:
        return MODEL_FOR_CAUSAL_LM_MAPPING[type(text)], text
    return MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config


def _is_multimodal(kind: Any) -> bool:
    return "text_config" in kind.sub_configs and kind in MODEL_FOR_MULTIMODAL_LM_MAPPING


def _config(folder: Path) -> Any:
    settings = json_in(folder)
    kind = settings.get("model_type")
    known = kind in transformers.CONFIG_MAPPING and transformers.CONFIG_MAPPING[kind]
    if not (known and (known in MODEL_FOR_CAUSAL_LM_MAPPING or _is_multimodal(known))):
        raise BadInputError(
            f"transformers {transformers.__version__} has no causal language model of type `{kind}`",
            hint='Code that comes with a checkpoint is never run. Name your own with loader = "model.py:build".',
        )
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)  # `load_pretrained` decides what transformers gets of it
    # A config.json can name kernels to download. With None, transformers picks among its own.
    config._attn_implementation = config._experts_implementation = None
    return config


def load_with(loader: Loader, folder: Path, dtype: torch.dtype, device: str) -> nn.Module:
    """Run the user's approved source. Only `compute` may call this."""
    hint = f"`{loader.function}(config)` must return a torch module whose tensors are the checkpoint's."
    # Dataclasses look their module up by name.
    namespace = sys.modules["artstore_loader"] = types.ModuleType("artstore_loader")
    with explained("The loader failed", hint):
        exec(compile(loader.source, "<loader>", "exec", dont_inherit=True), vars(namespace))
        model: nn.Module = getattr(namespace, loader.function)(json_in(folder))
        places = model.state_dict(keep_vars=True)
    with open_tensors(folder) as tensors, torch.no_grad():
        shapes = {name: tuple(tensor.get_shape()) for name, tensor in tensors.items() if name in places}
        filled = {id(places[name]) for name in shapes}  # a tied tensor is saved under only one of its names
        require_match(
            "The checkpoint's tensors do not fit the loader's model",
            hint,
            missing=[name for name, place in places.items() if id(place) not in filled],
            unused=tensors.keys() - places.keys(),
            misshapen=[
                _misshapen(n, shape, places[n].shape) for n, shape in shapes.items() if shape != places[n].shape
            ],
        )
        # Buffers keep their precision, as they do in transformers.
        for parameter in model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.is_floating_point() else parameter.data
        for name, tensor in tensors.items():
            places[name].copy_(tensor[...])
    return model.to(device).eval().requires_grad_(False)
