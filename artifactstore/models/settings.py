"""Refuses a value in a recipe's `config` table that would not change what the model computes."""

import inspect
import re
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from artifactstore.checkpoints.describe import recorded_hashes
from manifests.errors import BadInputError, suggest

_ELSEWHERE = {
    r"(torch_)?dtype": "Set `dtype` beside `config`, or under [params] for every model.",
    r"chat_template": "Set `chat_template` beside `config`, or under [params] for every model.",
    r"temperature|top_[kp]|do_sample|max_(new_tokens|length)|num_beams|repetition_penalty": (
        "Sampling is set under [params] of `generate`."
    ),
    r"_?(attn|experts)_implementation|use_cache": "Remove it. The evaluator chooses how a model is run.",
    r"\w*(dropout|pdrop)|initializer_range": "Remove it. It matters only in training.",
}
# Read by artstore itself, whatever the architecture.
_READ_HERE = ("model_type", "tokenizer_class", "max_position_embeddings", "n_positions", "block_size", "n_ctx")


def require_effect(table: Mapping[str, Any], config: Mapping[str, Any]) -> None:
    """`config` is the bound checkpoint's, with the table's values in it unless a conversion has consumed them."""
    for key, value in table.items():
        hint = next((hint for pattern, hint in _ELSEWHERE.items() if re.fullmatch(pattern, key)), None)
        if hint is None and key not in _READ_HERE and not recorded_hashes({key: value}):
            hint = _why_unread(key, config)
        if hint:
            raise BadInputError(f"`{key}` in `config` would have no effect", hint)


def _why_unread(key: str, config: Mapping[str, Any]) -> str | None:
    if key not in config:
        from artifactstore.checkpoints.convert import GPT2_KEYS

        return None if key in GPT2_KEYS else suggest(key, GPT2_KEYS)
    from transformers import AutoConfig

    try:
        without = AutoConfig.for_model(**deepcopy({name: value for name, value in config.items() if name != key}))
        given = AutoConfig.for_model(**deepcopy(dict(config)))
    except Exception:  # then the key is needed, or loading will say what is wrong
        return None
    # transformers keeps a key that it does not know as an attribute, and nothing else changes.
    changed = {name for name, value in given.to_dict().items() if value != without.to_dict().get(name)}
    if hasattr(without, key) or changed - {key} or _is_looked_up(key, type(given)):
        return None
    return suggest(key, without.to_dict())


def _is_looked_up(key: str, config_class: type) -> bool:
    """Some architectures read a setting that their configuration does not declare, as Qwen 2 does `head_dim`."""
    code = Path(inspect.getfile(config_class)).parent.glob("modeling_*.py")
    return any(f'config, "{key}"' in file.read_text("utf-8") for file in code)
