"""peft adapters, attached unmerged and taken off again so that the base is exactly what it was.

peft's own `unload` keeps trained biases and `modules_to_save`, so the base's modules are put back by hand. When an
adapter may have written to the base's tensors, that is not enough, and the base must be loaded again.
"""

import json
from pathlib import Path
from typing import Any

from torch import nn

from evaluators.engine.checkpoint import explained, require_match
from manifests.errors import BadInputError

_NAME = "default"
_HINT = "Check that the adapter was trained on this base."
# These need peft's own forward pass, other files or other code.
_REFUSED = ("num_virtual_tokens", "alora_invocation_tokens", "megatron_config", "arrow_config", "adapters")
_CHANGE_THE_BASE = ("layer_replication", "target_parameters", "trainable_token_indices", "kasa_config")
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")


def read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = json.loads((folder / "adapter_config.json").read_bytes())
    return settings


class Attached:
    """An adapter, put in place in `base` itself. After an error the base must not be used."""

    def __init__(self, base: nn.Module, folder: Path, scale: float | None) -> None:
        settings = read_settings(folder)
        _require_supported(folder, settings, scale)
        self._base = base
        self._children = [(module, dict(module._modules)) for module in base.modules()]
        tensors = list(base.state_dict(keep_vars=True).values())
        versions = [tensor._version for tensor in tensors]
        _attach(base, folder, scale, on_meta=tensors[0].is_meta)
        self.leaves_base_intact = (
            settings.get("peft_type") == "LORA"
            and settings.get("init_lora_weights", True) in _HARMLESS_STARTS
            and not any(settings.get(key) for key in _CHANGE_THE_BASE)
            and versions == [tensor._version for tensor in tensors]  # the file may hold biases or embeddings
        )

    def detach(self) -> None:
        for module, children in self._children:
            module._modules.clear()
            module._modules.update(children)
        vars(self._base).pop("peft_config", None)


def _require_supported(folder: Path, settings: dict[str, Any], scale: float | None) -> None:
    kind = settings.get("peft_type")
    if not (folder / "adapter_model.safetensors").exists():
        raise BadInputError("The adapter has no adapter_model.safetensors", hint="Save it with `save_pretrained`.")
    if refused := next((key for key in _REFUSED if settings.get(key)), None):
        raise BadInputError(
            f"A {kind} adapter with `{refused}` cannot be run",
            hint="Use an adapter that changes the base's layers, such as LoRA, rsLoRA, DoRA or IA3.",
        )
    if scale is not None and kind != "LORA":
        raise BadInputError(f"Only a LoRA adapter has a scale, and this one is {kind}", hint="Remove `scale`.")


def _attach(base: nn.Module, folder: Path, scale: float | None, on_meta: bool) -> None:
    # Importing peft takes a second, which a run without adapters need not pay.
    from peft import PeftConfig, PeftModel
    from peft.tuners.lora import LoraLayer

    with explained("The adapter does not fit its base", _HINT):
        config = PeftConfig.from_pretrained(str(folder))
        config.inference_mode = True
        if on_meta and hasattr(config, "init_lora_weights"):
            config.init_lora_weights = True  # other starts read the base's values
        renamed = getattr(base, "_checkpoint_conversion_mapping", None)
        report = PeftModel(base, config, _NAME).load_adapter(
            str(folder), _NAME, torch_device="cpu", key_mapping=renamed, strict_adapter_check="ignore"
        )
    require_match(
        "The adapter's tensors do not fit its base", _HINT, missing=report.missing_keys, unused=report.unexpected_keys
    )
    for layer in base.modules():
        if scale is not None and isinstance(layer, LoraLayer):
            layer.scaling[_NAME] = scale
    base.eval().requires_grad_(False)
