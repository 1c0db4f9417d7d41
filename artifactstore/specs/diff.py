"""What differs between two specs, as a line for each key."""

import json
from collections.abc import Iterator
from typing import Any

from manifests.digest import PREFIX, Digest, short
from manifests.spec import SpecDocument

MOST_SHOWN = 12


def differences(old: SpecDocument, new: SpecDocument) -> list[str]:
    found = list(_differences("", _by_name(old), _by_name(new)))
    if len(found) > MOST_SHOWN:
        return [*found[:MOST_SHOWN], f"and {len(found) - MOST_SHOWN:,} more"]
    return found if found or old.digest == new.digest else ["the order of the models, slices or cells"]


def _by_name(document: SpecDocument) -> dict[str, Any]:
    """The spec's JSON with its lists keyed by name, so that one more model does not shift the others."""
    tree: dict[str, Any] = json.loads(document.data)
    tree.pop("cell_keys", None)  # they follow from the rest
    cells = dict(zip((cell.label for cell in document.spec.cells), tree["cells"], strict=True))
    named = {part: {item["name"]: item for item in tree[part]} for part in ("models", "slices")}
    first = {key: tree[key] for key in ("evaluator", "params", "limits", "gate")}
    return first | named | tree | named | {"cells": cells}


def _differences(path: str, old: Any, new: Any) -> Iterator[str]:
    if not (isinstance(old, dict) and isinstance(new, dict)):
        if old != new:
            yield f"{path}: {_brief(old)} -> {_brief(new)}"
        return
    for key in old | new:
        inner = f"{path}.{key}" if path else key
        if key in old and key in new:
            yield from _differences(inner, old[key], new[key])
        else:
            yield f"{inner}: {'added' if key in new else 'removed'}"


def _brief(value: Any) -> str:
    if isinstance(value, str) and value.startswith(PREFIX):
        return short(Digest(value))
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= 40 else text[:39] + "…"
