"""A recipe's models as a spec names them. The same inputs and lineage give the same models on any machine.

Hashes that a recipe expects, or that a checkpoint records, are checked against the bytes that were really bound.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from artifactstore.checkpoints.adapters import Shapes, base_shapes, require_fit
from artifactstore.checkpoints.architecture import read_loader, remote_class
from artifactstore.checkpoints.describe import SHA256
from artifactstore.checkpoints.files import WEIGHT_SUFFIXES, has_vocabulary
from artifactstore.models.lineage import Ancestry
from artifactstore.models.recipe import Expect, ModelRecipe, expand
from artifactstore.models.settings import require_effect
from artifactstore.models.standard import (
    Overrides,
    Standard,
    Standardiser,
    find_adapter,
    find_checkpoint,
    find_config,
)
from artifactstore.models.tokenizers import TokenizerFinder
from artifactstore.models.versions import Versions, step_of, with_version
from artifactstore.store.artifacts import Artifact
from artifactstore.store.links import link_artifact
from artifactstore.store.volume import Volume
from artifactstore.text import listed
from manifests.digest import Digest, from_hex, short, to_hex
from manifests.errors import BadInputError, IntegrityError, about, suggest
from manifests.run import ModelSource
from manifests.spec import Loader, Model, Weights

_SUBJECTS = ("tokenizer", "dataset")
_OWN_SETTINGS = ("dtype", "chat_template", "system")  # an adapter has those of its base, unless it sets them


@dataclass(frozen=True)
class BoundModels:
    models: list[Model]
    caveats: list[str]
    given_tokenizer: set[str]  # the models whose tokenizer the recipe names
    libraries: set[str]  # of their quantisers
    sources: dict[str, ModelSource]


def bind_models(
    store: Volume,
    models: Mapping[str, str | ModelRecipe],
    folder: Path,
    evidence: Mapping[str, Artifact],
    dtype: str | None,
) -> BoundModels:
    """Store and check every model, in the recipe's order and with globs expanded. Most will run in `dtype`."""
    versions = Versions(store)
    recipes = expand(models, folder, versions)
    for name, recipe in recipes.items():
        with about(f"Model `{name}`"):
            _require_coherent(recipe, recipes, folder)
    binder = _Binder(store, recipes, folder, evidence, dtype)
    bound: dict[str, Model] = {}
    with store.writing():
        # Bases go first, so that an error in one is reported under its own name.
        for name in sorted(recipes, key=lambda name: recipes[name].adapter is not None):
            with about(f"Model `{name}`"):
                bound[name] = binder.model(name)
    caveats = [caveat.replace("{}", listed(names), 1) for caveat, names in binder.caveats.items()] + versions.caveats
    given = {name for name, recipe in recipes.items() if recipes.get(recipe.base or "", recipe).tokenizer}
    return BoundModels([bound[name] for name in recipes], caveats, given, binder.libraries, binder.sources)


@dataclass(frozen=True)
class _Base:
    checkpoint: Standard
    loader: Loader | None
    shapes: Shapes
    remarks: Sequence[str]


class _Binder:
    """Binds each checkpoint once, however many adapters share it."""

    def __init__(
        self,
        store: Volume,
        recipes: Mapping[str, ModelRecipe],
        folder: Path,
        evidence: Mapping[str, Artifact],
        dtype: str | None,
    ) -> None:
        self.caveats: defaultdict[str, list[str]] = defaultdict(list)  # with the models that stand in its {}
        self.libraries: set[str] = set()
        self.sources: dict[str, ModelSource] = {}
        self._dtype = dtype
        self._store = store
        self._recipes = recipes
        self._folder = folder
        self._evidence = evidence
        self._standardiser = Standardiser(store)
        self._tokenizers = TokenizerFinder(store, recipes, folder)
        self._bases: dict[str, _Base] = {}
        self._ancestry = Ancestry(store, folder)

    def model(self, name: str) -> Model:
        recipe = self._recipes[name]
        base_recipe = self._recipes.get(recipe.base or "", recipe)
        base = self._base(base_recipe)
        training = [self._ancestry.training(base.checkpoint, base_recipe.trained_on if base_recipe.source else ())]
        dtype, template, system = (getattr(recipe, key) or getattr(base_recipe, key) for key in _OWN_SETTINGS)
        if dtype and not self._dtype:
            raise BadInputError("`dtype` would have no effect, since this evaluator has none", hint="Remove it.")
        own, adapter = base.checkpoint, None
        summary = _checkpoint_summary(own, base.loader, dtype or self._dtype)
        parameters, quantiser = own.parameters, own.quantiser
        if recipe.adapter:
            own = self._standardiser.adapter(find_adapter(self._store, recipe.adapter, self._folder))
            require_fit(own.config, own.tensors, base.shapes)
            self._check_base(name, own, base.checkpoint)
            adapter, summary = own.artifact.digest, f"{_adapter_summary(own, recipe.scale)} on {summary}"
            parameters += own.parameters
            training.append(self._ancestry.training(own, recipe.trained_on))
        _require_expected(recipe.expect, own, parameters)
        for parent in (parent for part in training for parent in part.unchecked):
            self.caveats[f"For {{}}, the slices were not checked against {parent}."].append(name)
        weights = Weights(base.checkpoint.artifact.digest, adapter, recipe.scale, base.loader)
        weights = replace(
            weights,
            dtype=None if dtype == self._dtype else dtype,
            chat_template=template and self._chat_template(template),
            system=system,
        )
        remarks = [*base.remarks, *(remark for part in training for remark in part.remarks)]
        trained_on = sorted({digest for part in training for digest in part.slices})
        source = recipe.adapter or recipe.source or ""
        self.sources[name] = ModelSource(with_version(self._store, source), own.original.digest)
        step = step_of(self._store, source)
        quantisation = quantiser.run_in(dtype or self._dtype) if quantiser else None
        return Model(name, weights, "; ".join([summary, *remarks]), parameters, tuple(trained_on), step, quantisation)

    def _chat_template(self, setting: str) -> str:
        """Its source, since a spec names no file."""
        from artifactstore.slices.chat_templates import named_template, template_in

        templates: dict[str, str] = {}
        if named := self._recipes.get(setting):
            artifacts = [self._base(self._recipes.get(named.base or "", named)).checkpoint.artifact]
            artifacts += [find_adapter(self._store, named.adapter, self._folder)] if named.adapter else []
            for artifact in artifacts:
                with link_artifact(self._store, artifact.digest) as linked:
                    linked.lay_out(headers_only=True)
                    templates |= {setting: source} if (source := template_in(linked.folder)) else {}
        return named_template(setting, templates, self._folder)[0]

    def _check_base(self, name: str, adapter: Standard, base: Standard) -> None:
        recipe = self._recipes[name]
        if recipe.tokenizer and has_vocabulary([entry.path for entry in adapter.artifact.manifest.files]):
            raise BadInputError("`tokenizer` would have no effect, since the adapter has its own", hint="Remove it.")
        if not (others := self._ancestry.other_bases(adapter, base)):
            return
        parent, child = (short(each.digest) for each in others[0])
        if not recipe.other_base:
            raise BadInputError(
                f"The adapter was made from the checkpoint {parent}, and its base `{recipe.base}` has other weights",
                hint=f'Set base = "store:{parent}", or `other_base = true` if you mean this. '
                f"If the lineage is wrong: artstore withdraw {child} --parent {parent}",
            )
        self.caveats[f"The adapter of {{}} was made from the checkpoint {parent}, and runs on another."].append(name)

    def _base(self, recipe: ModelRecipe) -> _Base:
        source = recipe.source or recipe.base or ""
        key = repr((source, recipe.config, recipe.tokenizer, recipe.loader, recipe.source is None))
        if key not in self._bases:
            loader = read_loader(recipe.loader, self._folder) if recipe.loader else None
            original = find_checkpoint(self._store, source, self._folder, as_base=recipe.source is None)
            checkpoint = self._standardiser.checkpoint(original, self._overrides(recipe, original))
            if checkpoint.quantiser:
                checkpoint.quantiser.require_library()
                self.libraries.update(checkpoint.quantiser.libraries)
            if isinstance(recipe.config, dict) and not loader:
                require_effect(recipe.config, checkpoint.config)
            remarks = _check_recorded(checkpoint.recorded, self._evidence)
            if not loader and remote_class(checkpoint.config):
                remarks.append("transformers' code in place of its own")
            shapes = base_shapes(checkpoint.tensors)
            self._bases[key] = _Base(checkpoint, loader, shapes, remarks)
        return self._bases[key]

    def _overrides(self, recipe: ModelRecipe, original: Artifact) -> Overrides:
        config = recipe.config or {}
        if isinstance(config, str):
            config = find_config(self._store, self._source_of(config), self._folder)
        return Overrides(config, self._tokenizers.of(recipe, original), as_saved=recipe.loader is not None)

    def _source_of(self, name_or_source: str) -> str:
        named = self._recipes.get(name_or_source)
        return named.source if named and named.source else name_or_source


def _require_coherent(recipe: ModelRecipe, recipes: Mapping[str, ModelRecipe], folder: Path) -> None:
    given = [key for key in ("source", "base", "adapter") if getattr(recipe, key)]
    if given not in (["source"], ["base", "adapter"]):
        raise BadInputError(
            f"It has {' and '.join(f'`{key}`' for key in given) or 'no `source`'}",
            hint="Give a model either `source`, or both `base` and `adapter`.",
        )
    if recipe.scale is not None and not (recipe.adapter and math.isfinite(recipe.scale)):
        raise BadInputError("`scale` is a finite number, and is for adapters", hint="Correct it or remove it.")
    if recipe.other_base and not recipe.adapter:
        raise BadInputError("`other_base` is for adapters", hint="Remove it.")
    if recipe.base and recipe.base in recipes:
        if recipes[recipe.base].adapter:
            raise BadInputError(f"Its base `{recipe.base}` is an adapter too", hint="Name a checkpoint as the base.")
        if recipe.config or recipe.tokenizer or recipe.loader:
            raise BadInputError(
                "`config`, `tokenizer` and `loader` belong to its base", hint=f"Move them to `{recipe.base}`."
            )
    elif recipe.base and not {":", "/"} & set(recipe.base) and not (folder / recipe.base).exists():
        raise BadInputError(f"Its base `{recipe.base}` is neither a model nor a path", suggest(recipe.base, recipes))


def _require_expected(expect: Expect, weights: Standard, parameters: int) -> None:
    if expect.parameters not in (None, parameters):
        raise BadInputError(
            f"It has {parameters:,} parameters, and `expect` says {expect.parameters:,}",
            hint="Check that this is the checkpoint you meant. Tied weights count once.",
        )
    if expect.sha256 is not None:
        entries = weights.original.manifest.files
        files = [entry.digest for entry in entries if entry.path.endswith(WEIGHT_SUFFIXES)]
        lone_file = files if len(files) == 1 else []  # one shard of several would pin too little
        _require_sha256(expect.sha256, [*lone_file, weights.artifact.digest, weights.original.digest])


def _checkpoint_summary(checkpoint: Standard, loader: Loader | None, dtype: str | None) -> str:
    architecture = f"loader `{loader.function}`" if loader else checkpoint.facts["architecture"]
    if (stored := checkpoint.facts.get("quantisation") or checkpoint.facts["dtype"]) == dtype:
        return f"{architecture}, {dtype}"
    return f"{architecture}, stored in {stored}" + (f", run in {dtype}" if dtype else "")


def _adapter_summary(adapter: Standard, scale: float | None) -> str:
    facts = adapter.facts
    if facts["method"] != "lora":
        if scale is not None:
            raise BadInputError(f"`scale` is for LoRA, and this adapter is {facts['method']}", hint="Remove it.")
        return f"{facts['method']} adapter"
    method = "DoRA" if adapter.config.get("use_dora") else "rsLoRA" if adapter.config.get("use_rslora") else "LoRA"
    own = f"{facts['scale']:.4g}" if "scale" in facts else "unstated"
    return f"{method} (rank {facts.get('rank')}, scale {own if scale is None else f'{scale:.4g} in place of {own}'})"


def _check_recorded(recorded: Mapping[str, str], evidence: Mapping[str, Artifact]) -> list[str]:
    """Refuse evidence that is not what the checkpoint records, and say in a few words what was and was not checked."""
    confirmed: set[str] = set()
    for name, artifact in evidence.items():
        subject = name.lower()
        keys = [key for key in recorded if key == subject] or [key for key in recorded if subject in _subjects(key)]
        digests = {artifact.digest, *(entry.digest for entry in artifact.manifest.files)}
        if matching := [key for key in keys if recorded[key] in digests]:
            confirmed.update(matching)
        elif keys:
            raise IntegrityError(
                f"The checkpoint records {recorded[keys[0]]} for its {keys[0]}, and evidence `{name}` is another file",
                hint="Name the file that it was trained with under [evidence].",
            )
    return [
        f"{key} hash {'matches' if key in confirmed else 'not checked'}"
        for key in sorted(recorded)
        if key in confirmed or _subjects(key)
    ]


def _require_sha256(expected: str, found: Collection[Digest]) -> None:
    digits = SHA256.fullmatch(expected.strip().lower())
    if not digits:
        raise BadInputError(f'expect.sha256 = "{expected}" is not a SHA-256', hint="Give all 64 hex digits.")
    if from_hex(digits[1]) not in found:
        raise IntegrityError(
            f"expect.sha256 is {digits[1]}, and the weights are {to_hex(next(iter(found)))}",
            hint="Check that this is the checkpoint you meant.",
        )


def _subjects(key: str) -> list[str]:
    return [subject for subject in _SUBJECTS if subject in key.split("_")]
