"""Weights that `torch.save` wrote, read as data: `weights_only` always holds, so no code in a file ever runs."""

import argparse
import re
import warnings
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from manifests.errors import BadInputError

State = dict[str, torch.Tensor]

_STATE_KEYS = ("model_state_dict", "state_dict", "model", "module", "model_state", "weights", "net")
_CONFIG_KEYS = ("model_config", "model_args", "config", "hyper_parameters")
_RESAVE = 'Load it where you trust it, and save {"model_state_dict": model.state_dict(), "model_config": a plain dict}.'
# Training loops often save numpy's random state, a numpy loss or a path beside the weights.
_IGNORED = (
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
    *(f"{module}.{name}" for module in ("pathlib", "pathlib._local") for name in ("PosixPath", "WindowsPath")),
    "numpy.dtype",
    "numpy.ndarray",
)


class _Ignored:
    """Stands in for an object that is of no use here, so that its own code is never called."""

    def __init__(self, *arguments: object) -> None: ...

    def __setstate__(self, state: object) -> None: ...


@dataclass(frozen=True)
class Pickled:
    state: State
    config: dict[str, Any]
    extras: dict[str, Any]  # the plain values saved beside the weights


def read_pickled(file: Path, name: str) -> Pickled:
    saved = _load(file, name)
    if _is_state(saved):
        return Pickled(dict(saved), {}, {})
    if not isinstance(saved, Mapping):
        raise BadInputError(f"{name} holds a {type(saved).__name__}, not a state dict", hint=_RESAVE)
    state = next((saved[key] for key in _STATE_KEYS if _is_state(saved.get(key))), None)
    if state is None:
        keys = ", ".join(map(str, list(saved)[:8]))
        raise BadInputError(f"{name} holds no state dict under a known key; it has: {keys}", hint=_RESAVE)
    extras = _plain(saved)
    config: dict[str, Any] = next((extras[key] for key in _CONFIG_KEYS if isinstance(extras.get(key), dict)), {})
    return Pickled(dict(state), config, extras)


def _load(file: Path, name: str) -> Any:
    allowed: list[Any] = [
        argparse.Namespace,
        torch.torch_version.TorchVersion,
        *((_Ignored, path) for path in _IGNORED),
    ]
    try:
        with torch.serialization.safe_globals(allowed), warnings.catch_warnings(action="ignore"):
            # Mapping the file leaves optimizer state unread. Only the zip format allows it.
            return torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # what a damaged pickle raises depends on where it breaks off
        if found := re.search(r"GLOBAL (\S+)", str(error)):
            raise BadInputError(f"{name} can only be loaded by running code ({found[1]})", hint=_RESAVE) from None
        raise BadInputError(
            f"{name} is truncated, or is not a file that torch.save wrote", hint="Copy or save it again."
        ) from None


def _is_state(value: Any) -> bool:
    if not isinstance(value, Mapping) or not value:
        return False
    return all(isinstance(key, str) and isinstance(tensor, torch.Tensor) for key, tensor in value.items())


def _plain(value: Any, depth: int = 0) -> Any:
    """What JSON can hold of a value; the rest becomes None. The depth is bounded since a pickle may hold cycles."""
    if depth > 6:
        return None
    match value:
        case argparse.Namespace():
            return _plain(vars(value), depth)
        case Mapping():
            return {str(key): _plain(item, depth + 1) for key, item in value.items()}
        case list() | tuple():
            return [_plain(item, depth + 1) for item in value]
        case torch.dtype():
            return str(value).removeprefix("torch.")
        case str():
            return str(value)
    return value if isinstance(value, int | float) else None
