"""The files of a model. Which ones count is judged by name alone, so that no other is read or downloaded."""

import json
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from manifests.errors import BadInputError

Files = Mapping[str, Path | str]  # where each lies, by its name in the model

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
SAFETENSORS = ".safetensors"
INDEX = ".index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (SAFETENSORS, ".bin", *TORCH_SUFFIXES)

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<total>\d{5})(?P<suffix>\.safetensors|\.bin)")

# In the order in which transformers and peft look for them.
_CHECKPOINT_FORMS = (("model", SAFETENSORS), ("pytorch_model", ".bin"))
_ADAPTER_FORMS = (("adapter_model", SAFETENSORS), ("adapter_model", ".bin"))
_TRAINING_STATE = re.compile("optim|scheduler|scaler|rng_state|random_states|training_args|adapter_model")
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template|tekken)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


def checkpoint_weights(names: Collection[str]) -> list[str]:
    """The weight files that transformers would load, with their index if they are shards."""
    return _first_form(names, _CHECKPOINT_FORMS)


def weight_candidates(names: Collection[str]) -> list[str]:
    """The standard weight files, or else those at the top that may be weights under a name of the user's own."""
    if standard := checkpoint_weights(names):
        return standard
    found = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    return found if len(names) == 1 else [name for name in found if not _TRAINING_STATE.match(name)]


def adapter_weights(names: Collection[str]) -> list[str]:
    return _first_form(names, _ADAPTER_FORMS) if ADAPTER_CONFIG in names else []


def tokenizer_files(names: Collection[str]) -> list[str]:
    return [name for name in names if _TOKENIZER.fullmatch(name)]


def read_json(files: Files, name: str) -> dict[str, Any]:
    """A model's JSON file, or nothing if it has none of that name."""
    if name not in files:
        return {}
    try:
        # The standard library, as in transformers, since some configurations hold `Infinity`.
        value = json.loads(Path(files[name]).read_bytes())
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{name} is not valid JSON: {error}", hint="Mend it, or save it again.") from None
    if not isinstance(value, dict):
        raise BadInputError(f"{name} is not a JSON object", hint="Mend it, or save it again.")
    return value


def json_in(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """The same for a model that is laid out in a folder."""
    return read_json({name: folder / name}, name) if (folder / name).exists() else {}


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, default=str).encode() + b"\n"


def _first_form(names: Collection[str], forms: tuple[tuple[str, str], ...]) -> list[str]:
    for stem, suffix in forms:
        if stem + suffix in names:
            return [stem + suffix]
        # Shards are not always numbered alike: model-00001-of-00002, model-1-of-2, model.safetensors-00001-of-00002.
        shard = re.compile(rf"{stem}[^/]*\d+-of-\d+{re.escape(suffix)}")
        found = [name for name in names if name == stem + suffix + INDEX or shard.fullmatch(name)]
        if found:
            return sorted(found)
    return []
