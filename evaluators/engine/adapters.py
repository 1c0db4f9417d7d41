"""peft adapters, attached unmerged and taken off again so that the base is exactly what it was.

peft's own `unload` keeps trained biases and `modules_to_save`, so the base's modules are put back by hand. When an
adapter may have written to the base's tensors, that is not enough, and the base must be loaded again.
"""

import json
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, PreTrainedModel

from artifactstore.checkpoints.adapters import HARMLESS_STARTS, saved_vocabulary
from artifactstore.checkpoints.architecture import is_tower
from artifactstore.checkpoints.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, json_in
from evaluators.engine.checkpoint import explained, language_model, no_hub_kernels, require_match, tensor_shapes
from manifests.errors import BadInputError

_NAME = "default"
_MISFIT = "The adapter does not fit its base"
_HINT = "Check that the adapter was trained on this base."
# These need peft's own forward pass, other files or other code.
_REFUSED = ("num_virtual_tokens", "alora_invocation_tokens", "megatron_config", "arrow_config", "adapters")
_CHANGE_THE_BASE = ("layer_replication", "target_parameters", "trainable_token_indices", "kasa_config")
_PREFIX = "base_model.model."
_FACTORS = {"lora_A", "lora_B"}


def form_of(folder: Path, scale: float | None) -> str:
    """Equal for two adapters that differ only in their numbers."""
    settings = json_in(folder, ADAPTER_CONFIG)
    if isinstance(settings.get("target_modules"), list):
        settings["target_modules"].sort()  # peft writes them in a set's order
    return json.dumps([settings, tensor_shapes(folder), scale is None], sort_keys=True)


def is_factor(name: str) -> bool:
    """Whether a module or tensor belongs to one of LoRA's two small matrices."""
    return not _FACTORS.isdisjoint(name.split("."))


class Attached:
    """An adapter, put in place in `base` itself. After an error the base must not be used."""

    def __init__(self, base: Any, folder: Path, scale: float | None) -> None:
        settings = json_in(folder, ADAPTER_CONFIG)
        _require_supported(folder, settings, scale)
        self._base, self._form = base, form_of(folder, scale)
        shapes = tensor_shapes(folder)
        resized = isinstance(base, PreTrainedModel) and _resize(base, saved_vocabulary(shapes), settings)
        self._children = [(module, dict(module._modules)) for module in base.modules()]
        tensors = list(base.state_dict(keep_vars=True).values())
        versions = [tensor._version for tensor in tensors]
        trained_as = _as_it_was_trained(base, [name.removeprefix(_PREFIX) for name in shapes])
        self._renamed = _renamings(trained_as)
        self._peft = _attach(trained_as, folder, on_meta=tensors[0].is_meta)
        if trained_as is not base:
            base.set_output_embeddings(trained_as.get_output_embeddings())  # which peft may have wrapped
        self.fill(folder, scale)
        self.leaves_base_intact = (
            _is_plain_lora(settings)
            and not resized
            and versions == [tensor._version for tensor in tensors]  # the file may hold biases or embeddings
        )
        self._only_factors = self.leaves_base_intact and all(map(is_factor, shapes))

    def can_hold(self, folder: Path, scale: float | None) -> bool:
        """Whether `fill` alone makes this the other adapter, and changes nothing but LoRA's factors."""
        return self._only_factors and form_of(folder, scale) == self._form

    def fill(self, folder: Path, scale: float | None) -> None:
        from peft.tuners.lora import LoraLayer

        with explained(_MISFIT, _HINT):
            report = self._peft.load_adapter(
                str(folder), _NAME, torch_device="cpu", key_mapping=self._renamed, strict_adapter_check="ignore"
            )
        # With the embeddings, peft writes a second copy of each of `modules_to_save`, which it never reads.
        unused = [name for name in report.unexpected_keys if not _is_spare_copy(name, folder)]
        faults = {"missing": report.missing_keys, "unused": unused}
        in_text = {fault: [name for name in names if not is_tower(name)] for fault, names in faults.items()}
        require_match("The adapter's tensors do not fit its base", _HINT, **in_text)
        for layer in self._base.modules():
            if scale is not None and isinstance(layer, LoraLayer):
                layer.scaling[_NAME] = scale
        self._base.eval().requires_grad_(False)

    def detach(self) -> None:
        for module, children in self._children:
            module._modules.clear()
            module._modules.update(children)
        vars(self._base).pop("peft_config", None)


def _require_supported(folder: Path, settings: dict[str, Any], scale: float | None) -> None:
    kind = settings.get("peft_type")
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise BadInputError("The adapter has no adapter_model.safetensors", hint="Save it with `save_pretrained`.")
    if refused := next((key for key in _REFUSED if settings.get(key)), None):
        raise BadInputError(
            f"A {kind} adapter with `{refused}` cannot be run",
            hint="Use an adapter that changes the base's layers, such as LoRA, rsLoRA, DoRA or IA3.",
        )
    if scale is not None and kind != "LORA":
        raise BadInputError(f"Only a LoRA adapter has a scale, and this one is {kind}", hint="Remove `scale`.")


def require_fit_for_quantised(folder: Path) -> None:
    """Anything else reads or rewrites the base's weights, and peft does that in its own way for each scheme."""
    settings = json_in(folder, ADAPTER_CONFIG)
    if not _is_plain_lora(settings) or settings.get("use_dora"):
        raise BadInputError(
            "On a quantised base, only a LoRA that leaves the base's weights alone can be run, as in QLoRA",
            hint="Run this adapter on the base that is not quantised, or merge it before quantising.",
        )


def _is_plain_lora(settings: dict[str, Any]) -> bool:
    return (
        settings.get("peft_type") == "LORA"
        and settings.get("init_lora_weights", True) in HARMLESS_STARTS
        and not any(settings.get(key) for key in _CHANGE_THE_BASE)
    )


def _is_spare_copy(name: str, folder: Path) -> bool:
    return ".modules_to_save." in name and name.replace(".modules_to_save.", ".") in tensor_shapes(folder)


def _resize(base: Any, saved: dict[str, int], settings: dict[str, Any]) -> bool:
    """Give the base the vocabulary that the adapter was trained with. Returns whether that is another."""
    before = base.get_input_embeddings().weight.shape[0]
    rows = max(saved.values(), default=before)
    if rows in (before, base.get_output_embeddings().weight.shape[0]):
        return False
    tied = base.get_input_embeddings().weight is base.get_output_embeddings().weight
    copied = any("emb" in name or "wte" in name or "head" in name for name in settings.get("modules_to_save") or ())
    if rows > before and len(saved) < 2 and not (tied and (settings.get("ensure_weight_tying") or not copied)):
        lacking = ({"embedding", "head"} - saved.keys()).pop()
        raise BadInputError(
            f"The adapter has {rows:,} tokens for its base's {before:,}, and lacks the {lacking} of the new ones",
            hint="Save it with `save_embedding_layers=True`, or save the resized base and name that as `base`.",
        )
    with explained(_MISFIT, _HINT):
        base.resize_token_embeddings(rows, mean_resizing=False)
    for layer in (base.get_input_embeddings(), base.get_output_embeddings()):
        layer.weight.data[before:] = torch.nan  # so that no random row is ever scored
    return True


def _as_it_was_trained(base: Any, names: list[str]) -> Any:
    """A multimodal base's text class around the same layers, if the adapter's names are that class's. Else the base."""
    if not isinstance(base, PreTrainedModel) or (text := base.config.get_text_config()) is base.config:
        return base
    within = language_model(base)
    own_names = tuple(f"model.{name}." for name, _ in within.named_children())
    if type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING or not any(name.startswith(own_names) for name in names):
        return base
    with torch.device("meta"), explained(_MISFIT, _HINT):
        text_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(text)](deepcopy(text))
    text_class.model = within
    text_class.set_output_embeddings(base.get_output_embeddings())
    return text_class


def _renamings(model: Any) -> dict[str, str]:
    """A multimodal class has its text layers a level further down than a text class, or its own older versions."""
    own: dict[str, str] = getattr(model, "_checkpoint_conversion_mapping", None) or {}
    within = dict(model.named_modules()).get("model.language_model")
    if within is None:
        return {r"^model\.language_model\.": "model."} | own
    parts = "|".join(name for name, _ in within.named_children())
    return {rf"^model\.(?=({parts})\.)": "model.language_model."} | own


def _attach(base: nn.Module, folder: Path, on_meta: bool) -> Any:
    """peft's layers around the base's, still without the adapter's numbers."""
    # Importing peft takes a second, which a run without adapters need not pay.
    from peft import PeftConfig, PeftModel

    with explained(_MISFIT, _HINT), no_hub_kernels():
        config = PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        if on_meta and hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # other starts read the base's values
        return PeftModel(base, config, _NAME)
