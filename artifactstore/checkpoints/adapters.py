"""Whether an adapter fits a base, from the two sets of headers. peft would only warn, and score an unchanged model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from artifactstore.checkpoints.architecture import is_tower
from artifactstore.checkpoints.safetensors import Tensor
from manifests.errors import BadInputError

Shapes = Mapping[str, set[tuple[int, ...]]]

HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")  # of `init_lora_weights`; others change the base

_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?:embedding_)?(?P<side>[AB])(?:\.weight)?")
_HEAD = re.compile(r"(lm_head|embed_out)\.weight")
_EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|wte|word_embeddings|tok_embeddings|embeddings?)\.weight$")
_WRAPPED = re.compile(r"\.(token_adapter|base_layer|modules_to_save|original_module)(?=\.)")
_WITH_ADAPTER_NAME = re.compile(r"\.lora_(?:embedding_)?[AB]\.(?!weight$|bias$)([^.]+)")
_WRONG_BASE = "Set `base` to the model that the adapter was trained on."


def base_shapes(tensors: Mapping[str, Tensor]) -> Shapes:
    """The base's shapes by place. A head may be stored under either of two names, or only as the embedding."""
    shapes = defaultdict(set)
    for name, tensor in tensors.items():
        shapes[place_of(name)].add(tensor.shape)
    heads = {tensor.shape for name, tensor in tensors.items() if _HEAD.search(name)}
    tied = {tensor.shape for name, tensor in tensors.items() if re.search("emb|wte", name)}
    return {"lm_head.weight": heads or tied, "embed_out.weight": heads or tied} | shapes


def saved_vocabulary(shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """The rows of the "embedding" and the "head", if an adapter holds them whole, as it does after a resize."""
    found = {}
    for saved, shape in shapes.items():
        name = _WRAPPED.sub("", saved)
        if len(shape) == 2 and not is_tower(name) and (_EMBEDDING.search(name) or _HEAD.search(name)):
            found["head" if _HEAD.search(name) else "embedding"] = shape[0]
    return found


def _resized(base: Shapes, rows: int) -> Shapes:
    by_token = (place for place in base if _EMBEDDING.search(place) or _HEAD.search(place.replace(".bias", ".weight")))
    return dict(base) | {place: {(rows, *shape[1:]) for shape in base[place]} for place in by_token}


def require_fit(config: Mapping[str, Any], tensors: Mapping[str, Tensor], base: Shapes) -> None:
    if config.get("num_virtual_tokens"):
        raise BadInputError(
            f"The adapter is of type {config.get('peft_type')}, which adds virtual tokens to every row",
            hint="Only adapters that change a model's layers, such as LoRA, can be scored.",
        )
    if config.get("peft_type") != "LORA" or config.get("layer_replication"):
        return  # Their tensors do not map one to one onto the base's, so they are checked as they are loaded.
    factors: defaultdict[str, dict[str, tuple[int, ...]]] = defaultdict(dict)
    if vocabulary := saved_vocabulary({name: tensor.shape for name, tensor in tensors.items()}):
        base = _resized(base, max(vocabulary.values()))
    for saved, tensor in _for_text(tensors).items():
        name = _WRAPPED.sub("", saved.removeprefix("base_model.model."))
        if factor := _FACTOR.fullmatch(name):
            factors[factor["module"]][factor["side"]] = tensor.shape
        elif name.endswith((".weight", ".bias")) and ".lora_" not in name:
            _require_in_base(name, {tensor.shape}, base)
    if not factors:
        raise BadInputError("The adapter holds no LoRA weights", hint="Save it again with `save_pretrained`.")
    for module, sides in factors.items():
        _require_pair(module, sides, config)
        if len(sides["A"]) == 2 and ".experts" not in module:
            inputs, outputs = sides["A"][1], sides["B"][0]
            _require_in_base(f"{module}.weight", {(outputs, inputs), (inputs, outputs)}, base)


def _for_text(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A LoRA's tensors, but for those in a multimodal model's other towers."""
    if named := next(filter(None, map(_WITH_ADAPTER_NAME.search, tensors)), None):
        raise BadInputError(
            f"The adapter's tensors still carry peft's name for it, `.{named[1]}.`, as those of `state_dict()` do",
            hint="Save it with `save_pretrained`, or save what `peft.get_peft_model_state_dict` gives.",
        )
    if tensors and all(map(is_tower, tensors)):
        raise BadInputError(
            "The adapter changes only what reads images or sound, so on text it is its base",
            hint="Leave it out, or train one whose `target_modules` are in the language model.",
        )
    return {name: tensor for name, tensor in tensors.items() if not is_tower(name)}


def place_of(name: str) -> str:
    """A name without its leading parts, which differ between a file and the model that transformers builds from it."""
    in_layer = re.search(r"[^.]+\.\d+\..*", name)
    return in_layer[0] if in_layer else ".".join(name.split(".")[-2:])


def _require_pair(module: str, sides: Mapping[str, tuple[int, ...]], config: Mapping[str, Any]) -> None:
    if len(sides) < 2 or min(map(len, sides.values())) < 2:
        raise BadInputError(
            f"The adapter lacks one of the two LoRA matrices of {module}", hint="Save it again from the whole model."
        )
    rank = sides["A"][0]
    if rank != config.get("r") and not config.get("rank_pattern") and ".experts" not in module:
        raise BadInputError(
            f"The adapter's weights have rank {rank}, and its adapter_config.json says r = {config.get('r')}",
            hint="Use the adapter_config.json that was saved with these weights.",
        )


def _require_in_base(name: str, fitting: set[tuple[int, ...]], base: Shapes) -> None:
    shapes = base.get(place_of(name))
    if shapes and not shapes & fitting:
        raise BadInputError(
            f"The adapter does not fit its base: it needs {name} to be {list(max(fitting))}, not {list(max(shapes))}",
            hint=_WRONG_BASE,
        )
    # transformers renames and fuses the layers of a mixture of experts as it loads them.
    if not shapes and not (".mlp." in name and any(".experts." in place for place in base)):
        raise BadInputError(f"The adapter does not fit its base, which has no {name}", hint=_WRONG_BASE)
