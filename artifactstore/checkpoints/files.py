"""The files of a model, on disk or in the store.

Which ones count is judged by name alone, so that no other is read, stored or downloaded.
"""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, BinaryIO

from artifactstore.store.blobs import open_blob
from artifactstore.store.volume import Volume
from manifests.artifact import Entry
from manifests.codec import is_too_deep
from manifests.digest import Digest
from manifests.errors import BadInputError

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
GGUF_WEIGHTS = "model.gguf"
SAFETENSORS = ".safetensors"
GGUF = ".gguf"
INDEX = ".index.json"
TORCH_SUFFIXES = (".pt", ".pth", ".ckpt")
WEIGHT_SUFFIXES = (SAFETENSORS, ".bin", *TORCH_SUFFIXES, GGUF)
VOCABULARIES = ("tokenizer.json", "vocab.json", "vocab.txt", "tekken.json", "*.model", "*.tiktoken")

SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<total>\d{5})(?P<suffix>\.safetensors|\.bin)")

# In the order in which transformers and peft look for them.
_CHECKPOINT_FORMS = (("model", SAFETENSORS), ("pytorch_model", ".bin"))
_ADAPTER_FORMS = (("adapter_model", SAFETENSORS), ("adapter_model", ".bin"))
_TRAINING_STATE = re.compile("optim|scheduler|scaler|rng_state|random_states|training_args|adapter_model")
_IN_PIECES = {
    r"^(pytorch_model_fsdp_\d+/)?[^/]+\.distcp$": (
        "torch.distributed.checkpoint",
        "Join them with `python -m torch.distributed.checkpoint.format_utils dcp_to_torch FOLDER model.pt`, "
        "and name that file.",
    ),
    r"^(global_step\d+/)?[^/]*zero_pp_rank_\d+[^/]*\.pt$": (
        "DeepSpeed",
        "Join them with the zero_to_fp32.py that it wrote beside them, and name what that gives.",
    ),
}
_TOKENIZER = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template|tekken)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece|sentencepiece(\.bpe)?|tiktoken)\.model"
    r"|chat_template\.jinja|additional_chat_templates/[^/]+\.jinja"
)


@dataclass(frozen=True)
class StoredFile:
    volume: Volume = field(compare=False)
    digest: Digest

    def open(self) -> BinaryIO:
        return open_blob(self.volume, self.digest)


File = Path | str | StoredFile
Files = Mapping[str, File]  # by their names in the model


def stored_files(volume: Volume, entries: Iterable[Entry]) -> Files:
    return {entry.path: StoredFile(volume, entry.digest) for entry in entries}


def open_file(file: File) -> BinaryIO:
    return open(file, "rb") if isinstance(file, Path | str) else file.open()


def read_bytes(file: File, size: int = -1) -> bytes:
    with open_file(file) as stream:
        return stream.read(size)


def read_json(files: Files, name: str) -> dict[str, Any]:
    """A model's JSON file, or nothing if it has none of that name."""
    if name not in files:
        return {}
    try:
        # The standard library, as in transformers, since some configurations hold `Infinity`.
        value = json.loads(read_bytes(files[name]))
    except (ValueError, RecursionError) as error:
        raise BadInputError(f"{name} is not valid JSON: {error}", hint="Mend it, or save it again.") from None
    if is_too_deep(value):
        raise BadInputError(f"{name} is nested too deeply", hint="Mend it, or save it again.")
    if not isinstance(value, dict):
        raise BadInputError(f"{name} is not a JSON object", hint="Mend it, or save it again.")
    return value


def json_in(folder: Path, name: str = CONFIG) -> dict[str, Any]:
    """The same for a model that is laid out in a folder."""
    return read_json({name: folder / name}, name) if (folder / name).exists() else {}


def to_json(value: object) -> bytes:
    return json.dumps(value, indent=2, sort_keys=True, default=str).encode() + b"\n"


def checkpoint_weights(names: Collection[str]) -> list[str]:
    """The weight files that transformers would load, with their index if they are shards."""
    return _first_form(names, _CHECKPOINT_FORMS)


def weight_candidates(names: Collection[str]) -> list[str]:
    """The standard weight files, or else those at the top that may be weights under a name of the user's own."""
    if standard := checkpoint_weights(names):
        return standard
    found = [name for name in names if "/" not in name and name.endswith(WEIGHT_SUFFIXES)]
    found = found if len(names) == 1 else [name for name in found if not _TRAINING_STATE.match(name)]
    return unless_exported(found)


def unless_exported(weights: list[str]) -> list[str]:
    """A GGUF file beside other weights was made from them, and counts only where it is named."""
    return [name for name in weights if not name.endswith(GGUF)] or weights


def adapter_weights(names: Collection[str]) -> list[str]:
    return _first_form(names, _ADAPTER_FORMS) if ADAPTER_CONFIG in names else []


def tokenizer_files(names: Collection[str]) -> list[str]:
    return [name for name in names if _TOKENIZER.fullmatch(name)]


def has_vocabulary(names: Collection[str]) -> bool:
    return any(fnmatchcase(name, pattern) for name in names for pattern in VOCABULARIES)


def select_model(names: Sequence[str]) -> list[str]:
    """Of a folder that holds a checkpoint or an adapter, the files that loading needs."""
    if adapter_weights(names):
        return select_adapter("The folder", names)
    return select_checkpoint("The folder", False, names)


def select_checkpoint(source: str, as_base: bool, names: Sequence[str]) -> list[str]:
    weights = weight_candidates(names)
    if adapter_weights(names) and not (as_base and weights):
        raise BadInputError(
            f"{source} holds an adapter, which needs a base", hint=f'Write {{ base = "…", adapter = "{source}" }}.'
        )
    if len(weights) != 1 and not checkpoint_weights(names):
        _refuse_pieces(source, names)
    if not weights:
        raise BadInputError(f"{source} holds no weights", hint=_look_below(names))
    if len(weights) > 1 and not checkpoint_weights(names):
        raise BadInputError(
            f"{source} holds several files that may be the weights: {', '.join(weights[:5])}",
            hint="Name one of them, or use a glob to take each as a model.",
        )
    _refuse_two_saves(source, weights[0], names)
    settings = [name for name in names if name in (CONFIG, GENERATION_CONFIG)]
    return sorted([*weights, *settings, *tokenizer_files(names)])


def _refuse_pieces(source: str, names: Sequence[str]) -> None:
    for pattern, (what, hint) in _IN_PIECES.items():
        if any(re.search(pattern, name) for name in names):
            raise BadInputError(f"{source} was saved by {what}, in a piece for each process", hint)


def _refuse_two_saves(source: str, chosen: str, names: Sequence[str]) -> None:
    """Saving shards leaves an older single file where it was, and transformers would load that one."""
    for stem, suffix in _CHECKPOINT_FORMS:
        shards = [name for name in names if _is_shard(name, stem, suffix)]
        if chosen == stem + suffix and shards:
            raise BadInputError(
                f"{source} holds both {chosen} and shards such as {min(shards)}, which may be of different saves",
                hint=f"Move the older away. To take {chosen}, name that file, with `config` and `tokenizer`.",
            )


def select_adapter(source: str, names: Sequence[str]) -> list[str]:
    if not (weights := adapter_weights(names)):
        raise BadInputError(
            f"{source} is not an adapter: it needs {ADAPTER_CONFIG} and {ADAPTER_WEIGHTS}",
            hint=_look_below(names),
        )
    return sorted([ADAPTER_CONFIG, *weights, *tokenizer_files(names)])


def select_config(source: str, names: Sequence[str]) -> list[str]:
    if len(names) != 1 and CONFIG not in names:
        raise BadInputError(f"{source} holds no {CONFIG}", hint="Name a JSON file, or give a table of values.")
    return [CONFIG if CONFIG in names else names[0]]


def select_tokenizer(source: str, names: Sequence[str]) -> list[str]:
    found = list(names) if len(names) == 1 and names[0].endswith(".json") else tokenizer_files(names)
    if not found:
        raise BadInputError(
            f"{source} holds no tokenizer", hint="Name a saved tokenizer's folder, or a tokenizer.json."
        )
    return found


def _first_form(names: Collection[str], forms: tuple[tuple[str, str], ...]) -> list[str]:
    for stem, suffix in forms:
        if stem + suffix in names:
            return [stem + suffix]
        found = [name for name in names if name == stem + suffix + INDEX or _is_shard(name, stem, suffix)]
        if found:
            return sorted(found)
    return []


def _is_shard(name: str, stem: str, suffix: str) -> bool:
    # Shards are not always numbered alike: model-00001-of-00002, model-1-of-2, model.safetensors-00001-of-00002.
    return name.startswith(stem) and bool(re.fullmatch(rf"{stem}[^/]*\d+-of-\d+{re.escape(suffix)}", name))


def _look_below(names: Sequence[str]) -> str:
    below = [name.rpartition("/")[0] for name in names if "/" in name and name.endswith(SAFETENSORS)]
    if below:
        return f"Its folder {below[0]} has some. Name a folder like that, or use a glob to take each as a model."
    return "Name what `save_pretrained` or `torch.save` wrote. A glob must match nothing but models."
