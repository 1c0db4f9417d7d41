"""Which recipe gave which spec.

Only a spec that this store prepared can be approved and run here, so its counts and findings are the store's own.
"""

import json
import os
import shlex
import tomllib
from collections.abc import Iterable
from functools import partial
from pathlib import Path

from artifactstore.specs.diff import differences
from artifactstore.store import records
from artifactstore.store.specs import PREPARED_NAME, SpecPaths, load_spec, put_spec, stored_specs
from artifactstore.store.volume import Volume
from artifactstore.text import timestamp
from manifests.codec import fingerprint
from manifests.digest import Digest, digest_of, short, to_hex
from manifests.errors import NotApprovedError
from manifests.run import Circumstances, ModelSource, Prepared
from manifests.spec import SpecDocument


def record_prepared(
    store: Volume, document: SpecDocument, recipe: Path, text: str, circumstances: Circumstances
) -> SpecDocument | None:
    """Store a spec as the newest of its recipe. Returns the one that the recipe gave before, if any."""
    paths, recipe_id = SpecPaths(document.digest), fingerprint(ascii(str(recipe.resolve())))
    earlier = [(record.number, spec, record) for spec, record in _all_preparations(store) if record.recipe == recipe_id]
    number, previous, last = max(earlier, key=lambda each: each[:2], default=(-1, None, None))
    put_spec(store, document)
    if not last or (previous, last.contents, last.circumstances) != (document.digest, _contents(text), circumstances):
        label = f"{recipe.resolve().parent.name}/{recipe.name}"
        path = os.path.relpath(recipe.resolve(), store.root.resolve())
        record = Prepared(recipe_id, number + 1, label, _if_text(path), _contents(text), timestamp(), circumstances)
        records.create(store, f"{paths.prepared}/{to_hex(recipe_id)}.{record.number}", record)
    return next(iter(_readable(store, [previous] if previous else [])), None)


def record_without_file(store: Volume, document: SpecDocument, circumstances: Circumstances) -> None:
    """Store the spec of a recipe that was a dict. Nothing can change that recipe, so it has no other spec."""
    put_spec(store, document)
    earlier = [record for record in preparations(store, document.digest) if record.recipe == document.digest]
    if not earlier or max(earlier, key=lambda record: record.number).circumstances != circumstances:
        record = Prepared(document.digest, len(earlier), "(no file)", None, document.digest, timestamp(), circumstances)
        records.create(store, f"{SpecPaths(document.digest).prepared}/{to_hex(record.recipe)}.{record.number}", record)


def last_prepared(store: Volume, spec: Digest) -> Prepared | None:
    """None for a spec that was only pulled."""
    return max(preparations(store, spec), key=lambda record: (record.date or "", record.number), default=None)


def model_sources(store: Volume, spec: Digest) -> dict[str, ModelSource]:
    """Where each model was read from, as far as this store knows."""
    with records.passing_over():
        return prepared.circumstances.models if (prepared := last_prepared(store, spec)) else {}
    return {}


def spec_file_of(recipe: Path) -> Path:
    return recipe.with_name("spec.json" if recipe.stem == "artstore" else f"{recipe.stem}.spec.json")


def changed_recipe(store: Volume, document: SpecDocument, file: Path | None = None) -> Path | None:
    """The recipe that gave this spec, if it now says something else. One that is out of reach has not changed.

    The recipe beside the spec's `file` comes first, since a project may have been moved or copied.
    """
    found = preparations(store, document.digest)
    beside = [file.parent / Path(record.label).name for record in found if file]
    recipes = [each for each in beside if spec_file_of(each) == file and os.path.isfile(each)]
    recorded = (Path(os.path.normpath(store.root.resolve() / record.path)) for record in found if record.path)
    recipes = recipes or [each for each in recorded if os.path.isfile(each)]
    return recipes[0] if recipes and not any(_still_gives(each, document, found) for each in recipes) else None


def require_fresh(store: Volume, document: SpecDocument, file: Path) -> None:
    if recipe := changed_recipe(store, document, file):
        name, prepare = short(document.digest), f"artstore prepare {shlex.quote(str(recipe))}"
        raise NotApprovedError(
            f"{file} is out of date: {recipe} has changed since it gave spec {name}",
            hint=f"To use that spec all the same, name it as {name}. For a new one: {prepare}",
        )


def staleness(store: Volume, document: SpecDocument, file: Path | None = None) -> str | None:
    """What to say beside a result whose spec the user did not name by its digest."""
    if changed_recipe(store, document, file) or (not file and document.digest not in newest_specs(store)):
        return f"Spec {short(document.digest)} is out of date: its recipe has changed since, or has given a newer spec."
    return None


def _still_gives(recipe: Path, document: SpecDocument, found: Iterable[Prepared]) -> bool:
    try:
        text = recipe.read_text("utf-8-sig")
        contents, gate = _contents(text), tomllib.loads(text).get("gate", {})
    except OSError:
        return True  # somebody else's, which we may not read
    except (ValueError, RecursionError):
        return False
    # 0.1.0 kept nothing of a recipe, and of what the spec holds only the gate is as it was written.
    return any(record.contents == contents if record.contents else gate == document.spec.gate for record in found)


def _contents(recipe_text: str) -> Digest:
    """Comments and layout do not count. Order does, since the first model may be the baseline."""
    return digest_of(json.dumps(tomllib.loads(recipe_text), default=str).encode())


def _if_text(path: str) -> str | None:
    """A file's name may be bytes that JSON cannot hold."""
    return path if path.isprintable() else None


def preparations(store: Volume, spec: Digest) -> list[Prepared]:
    """A record for each time that this store prepared the spec, and so none for one that was only pulled."""
    folder = SpecPaths(spec).prepared
    names = sorted(records.names(store, folder, PREPARED_NAME))
    found = (records.read(store, f"{folder}/{name}", Prepared) for name in names)
    return [record for record in found if record]


def newest_specs(store: Volume) -> set[Digest]:
    """The spec that each recipe gave last."""
    in_order = sorted(_all_preparations(store), key=lambda pair: pair[1].number)
    return set({record.recipe: spec for spec, record in in_order}.values())


def earlier_specs(store: Volume, spec: Digest) -> list[Digest]:
    """What the recipes behind this spec gave before it."""
    numbers = {each.recipe: each.number for each in sorted(preparations(store, spec), key=lambda each: each.number)}
    earlier = {other for other, record in _all_preparations(store) if record.number < numbers.get(record.recipe, -1)}
    return sorted(earlier - {spec})


def require_prepared(store: Volume, document: SpecDocument) -> None:
    if preparations(store, document.digest):
        return
    message = f"This store did not prepare spec {short(document.digest)}"
    if others := _readable(store, sorted({spec for spec, _ in _all_preparations(store)})):
        changes = {other.digest: differences(other, document) for other in others}
        nearest = min(changes, key=lambda spec: len(changes[spec]))
        message = "\n".join(
            [f"{message}. It differs from {short(nearest)}, the nearest that it did:", *changes[nearest]]
        )
    raise NotApprovedError(message, hint="Change the recipe rather than the spec, then run `artstore prepare`.")


def _all_preparations(store: Volume) -> list[tuple[Digest, Prepared]]:
    by_spec = records.read_each(stored_specs(store), lambda spec: [(spec, each) for each in preparations(store, spec)])
    return [pair for pairs in by_spec for pair in pairs]


def _readable(store: Volume, specs: Iterable[Digest]) -> list[SpecDocument]:
    return records.read_each(specs, partial(load_spec, store))
