"""What kind of thing a set of files is, from names, configurations and headers. No weights are loaded.

The facts depend on the bytes alone, and hold no path of the machine. Weights that are not whole are refused.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from artifactstore.checkpoints.files import (
    ADAPTER_CONFIG,
    CONFIG,
    GGUF,
    INDEX,
    SAFETENSORS,
    SHARD,
    TORCH_SUFFIXES,
    WEIGHT_SUFFIXES,
    File,
    Files,
    adapter_weights,
    checkpoint_weights,
    read_json,
    unless_exported,
)
from artifactstore.checkpoints.gguf import read_gguf
from artifactstore.checkpoints.quantised import (
    FLOATS,
    METHODS,
    dense_tensors,
    gguf_scheme_of,
    quantisation_settings,
    scheme_of,
)
from artifactstore.checkpoints.safetensors import Tensor, read_header, require_not_pointer
from manifests.artifact import Kind
from manifests.digest import PREFIX
from manifests.errors import BadInputError, about

_BUFFER = re.compile(r"(^|\.)(masked_bias|inv_freq|position_ids|causal_mask)$")
_CAUSAL_MASK = re.compile(r"(^|\.)(attn|attention|crossattention)\.bias$")
_HEAD = re.compile(r"(^|\.)(lm_head|embed_out|head|output)\.weight$")
_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_MODEL_SUFFIXES = (*WEIGHT_SUFFIXES, ".json")

SHA256 = re.compile("(?:sha256:)?([0-9a-f]{64})")
_HASH_KEY = re.compile("(.*?)_?(?:sha256|hash|hashes|digest)")


def describe(files: Files) -> tuple[Kind, dict[str, Any]]:
    """The kind and facts of the files at the top. Models in folders below are only checked for being whole."""
    folders: defaultdict[str, dict[str, File]] = defaultdict(dict)
    for path, file in files.items():
        if path.endswith(_MODEL_SUFFIXES):
            folder, _, name = path.rpartition("/")
            folders[folder][name] = file
    top = folders.pop("", {})
    for folder, inner in folders.items():
        with about(f"In {folder}"):
            read_tensors(inner, _weights(inner))

    lone = len(files) == 1
    weights = [name for name in top if _is_weights(name)] if lone else _weights(top)
    if len(weights) == 1 and weights[0].endswith(GGUF):
        return _of_gguf(top, weights[0])
    tensors = read_tensors(top, weights)
    if adapter_weights(top):
        return "adapter", _adapter_facts(read_json(top, ADAPTER_CONFIG)) | _weight_facts(tensors)
    if not weights or weights[0].endswith(GGUF) or (lone and SHARD.fullmatch(weights[0])):
        return "files", {}
    config = read_json(top, CONFIG)
    if not (lone or config or checkpoint_weights(top)):
        return "files", {}
    facts = _weight_facts(dense_tensors(config, tensors), config.get("tie_word_embeddings") is not False)
    if settings := quantisation_settings(config):
        # Of other schemes it is not known how many weights a stored number holds.
        facts = (facts if settings["quant_method"] in METHODS else {}) | {"quantisation": scheme_of(settings)}
        facts.pop("dtype", None)
    return "checkpoint", _architecture(config) | facts


def _of_gguf(files: Files, name: str) -> tuple[Kind, dict[str, Any]]:
    header = read_gguf(files[name], name)
    if header.other_content:
        return "files", {}
    facts = {"architecture": header.architecture} | _weight_facts(header.weights)
    if scheme := gguf_scheme_of(header.weights):
        facts.pop("dtype", None)
        facts["quantisation"] = scheme
    return "checkpoint", facts


def read_tensors(files: Files, weights: Sequence[str]) -> dict[str, Tensor]:
    """The tensors in the safetensors and GGUF files among `weights`, once each of those files is known to be whole."""
    tensors: dict[str, Tensor] = {}
    for name in weights:
        if name.endswith(SAFETENSORS):
            tensors |= read_header(files[name], name)
        elif name.endswith(GGUF):
            tensors |= read_gguf(files[name], name).tensors
        else:
            require_not_pointer(files[name], name)
    return tensors


def whole_set(files: Files, weights: Sequence[str]) -> list[str]:
    """`weights` without shards that an earlier save left behind. A missing shard is refused."""
    indexes = [name for name in weights if name.endswith(INDEX)]
    shards = _indexed_shards(files, indexes[0]) if indexes else _numbered_shards(weights)
    if missing := sorted(shards - files.keys()):
        others = f", and {len(missing) - 1:,} more" if len(missing) > 1 else ""
        raise BadInputError(
            f"The checkpoint is missing the shard {missing[0]}{others}",
            hint="Copy or download the whole folder again. If it is still being saved, wait for that to end.",
        )
    return sorted([*indexes, *shards] if indexes else weights)


def is_buffer(name: str, shape: Sequence[int]) -> bool:
    """Old checkpoints also hold constants, such as GPT-2's causal mask, which is called `attn.bias`."""
    return bool(_BUFFER.search(name) or (_CAUSAL_MASK.search(name) and len(shape) > 1))


def recorded_hashes(saved: Mapping[str, Any]) -> dict[str, str]:
    """SHA-256 values by what they are of, from keys such as `tokenizer_sha256`, or `dataset` holding a `hash`."""
    return dict(_recorded(saved, ""))


def _is_weights(name: str) -> bool:
    return name.endswith((SAFETENSORS, GGUF, *TORCH_SUFFIXES)) or name == "pytorch_model.bin"


def _weights(files: Files) -> list[str]:
    """A clone of a Hub repository may hold pointers for the formats that it does not use, so one format is judged."""
    standard = whole_set(files, adapter_weights(files)) + whole_set(files, checkpoint_weights(files))
    return standard or whole_set(files, unless_exported([name for name in files if _is_weights(name)]))


def _indexed_shards(files: Files, index: str) -> set[str]:
    weight_map = read_json(files, index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise BadInputError(f"{index} lists no tensors under weight_map", hint="Save the model again.")
    return set(map(str, weight_map.values()))


def _numbered_shards(weights: Sequence[str]) -> set[str]:
    shards: set[str] = set()
    series = {shard.group("stem", "total", "suffix") for shard in map(SHARD.fullmatch, weights) if shard}
    for stem, total, suffix in series:
        first = 0 if f"{stem}-00000-of-{total}{suffix}" in weights else 1
        shards.update(f"{stem}-{number:05}-of-{total}{suffix}" for number in range(first, first + int(total)))
    return shards


def _architecture(config: Mapping[str, Any]) -> dict[str, Any]:
    classes = config.get("architectures")
    name = classes[0] if isinstance(classes, list) and classes else config.get("model_type")
    return {"architecture": name} if isinstance(name, str) else {}


def _weight_facts(tensors: Mapping[str, Tensor], may_be_tied: bool = False) -> dict[str, Any]:
    parameters = {name: tensor for name, tensor in tensors.items() if not is_buffer(name, tensor.shape)}
    by_dtype: Counter[str] = Counter()
    for name, tensor in parameters.items():
        if not (may_be_tied and _HEAD.search(name) and _is_copy_of_embedding(tensor, parameters)):
            by_dtype[tensor.dtype] += tensor.elements
    if not by_dtype:
        return {}
    dtype = max(sorted(by_dtype), key=by_dtype.__getitem__)
    return {"parameters": by_dtype.total(), "dtype": FLOATS.get(dtype, dtype.lower())}


def _is_copy_of_embedding(head: Tensor, tensors: Mapping[str, Tensor]) -> bool:
    embeddings = [
        tensor
        for name, tensor in tensors.items()
        if tensor.shape == head.shape and re.search("emb|wte", name) and not _HEAD.search(name)
    ]
    return any(embedding.checksum() == head.checksum() for embedding in embeddings)


def _adapter_facts(config: Mapping[str, Any]) -> dict[str, Any]:
    facts: dict[str, Any] = {"method": str(config.get("peft_type", "")).lower()}
    rank, alpha = config.get("r"), config.get("lora_alpha")
    if isinstance(rank, int) and rank > 0:
        facts["rank"] = rank
        if isinstance(alpha, int | float):
            facts["scale"] = alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)
    if targets := config.get("target_modules"):
        facts["target_modules"] = sorted(map(str, targets)) if isinstance(targets, list) else [str(targets)]
    if isinstance(base := config.get("base_model_name_or_path"), str) and base:
        # peft records whatever the base was loaded from. Of a path, only the last part says anything elsewhere.
        facts["base"] = base if _HUB_ID.fullmatch(base) else re.split(r"[/\\]", base.rstrip("/\\"))[-1]
    return facts


def _recorded(saved: Mapping[str, Any], parent: str) -> Iterator[tuple[str, str]]:
    for written, value in saved.items():
        key = written.lower()
        if isinstance(value, Mapping):
            yield from _recorded(value, key)
        elif isinstance(value, str) and (digits := SHA256.fullmatch(value.lower())):
            if named := _HASH_KEY.fullmatch(key):
                yield named[1] or parent, PREFIX + digits[1]
            elif _HASH_KEY.fullmatch(parent):
                yield key, PREFIX + digits[1]
