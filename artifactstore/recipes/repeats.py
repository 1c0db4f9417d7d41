"""Recognising a comparison that already has its result without planning it again, which would import torch.

The inputs are bound as ever. Only when they, the recipe, the code and each further file that it names are all as they
were is the earlier spec taken, and only if it is sealed: nothing is ever approved or run on the word of this cache.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from artifactstore.recipes.prepare import BoundInputs
from artifactstore.specs.history import preparations
from artifactstore.specs.libraries import versions
from artifactstore.store.cache import Cache, Stamp, stamp_of
from artifactstore.store.specs import is_sealed, load_spec
from artifactstore.store.volume import Volume
from manifests.codec import fingerprint
from manifests.digest import Digest
from manifests.spec import SpecDocument

_SPECS = Cache("comparisons", Digest)
_BOUND = ("source", "base", "adapter", "trained_on")
_PLANNING_LIBRARIES = ("jinja2", "tokenizers")


class Repeat:
    def __init__(self, store: Volume, recipe: Mapping[str, Any]) -> None:
        self._store, self._recipe, self._key = store, _unbound(recipe), ""

    def finished_spec(self, inputs: BoundInputs) -> SpecDocument | None:
        named = [_stamps(text) for text in _strings(self._recipe)]
        own_code = [stamp_of(file.stat()) for file in sorted(Path(__file__).parents[1].rglob("*.py"))]
        libraries = versions([*inputs.evaluator.libraries, *_PLANNING_LIBRARIES])
        self._key = json.dumps([fingerprint(inputs), self._recipe, named, own_code, libraries], default=str)
        spec = _SPECS.recall(self._store, self._key)
        is_finished = spec and is_sealed(self._store, spec) and preparations(self._store, spec)
        return load_spec(self._store, spec) if spec and is_finished else None

    def remember(self, spec: Digest) -> None:
        _SPECS.remember(self._store, {self._key: spec})


def _unbound(recipe: Mapping[str, Any]) -> dict[str, Any]:
    """Without the sources, for which digests stand by then. Rows in memory are in another file each time."""
    return dict(recipe) | {
        section: {
            name: {key: value for key, value in keys.items() if key not in _BOUND} if isinstance(keys, dict) else {}
            for name, keys in recipe[section].items()
        }
        for section in ("models", "slices")
    }


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)


def _stamps(text: str) -> list[Stamp]:
    """Of the file, or the folder's files, that a text may name. Only the evaluator knows whether it does."""
    with suppress(OSError, ValueError):
        path = Path(os.path.expanduser(text))
        return [
            stamp_of(file.stat()) for file in (sorted(path.iterdir()) if path.is_dir() else [path]) if file.is_file()
        ]
    return []
