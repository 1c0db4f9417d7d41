"""Which chat template each model reads through.

Models that share a vocabulary share a template, so that they are compared on the same tokens. No template is put on a
model of another vocabulary unless the recipe says so. A model to which the recipe gives a template stands apart.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from artifactstore.checkpoints.files import json_in
from artifactstore.plugin import ModelFiles
from artifactstore.slices.recipe import is_inline_template
from artifactstore.text import count, listed
from manifests.digest import Digest
from manifests.errors import BadInputError


@dataclass(frozen=True)
class Templates:
    sources: dict[str, str]  # by model
    note: str
    caveats: list[str]


def choose_templates(
    models: Sequence[ModelFiles], vocabularies: Mapping[str, Digest], setting: str | None, folder: Path
) -> Templates:
    adapters = {model.name: source for model in models if model.adapter and (source := template_in(model.adapter))}
    bases = (model for model in models if model.name not in adapters)
    own = adapters | {model.name: source for model in bases if (source := template_in(model.checkpoint))}
    apart = {model.name: source for model in models if (source := model.weights.chat_template)}
    vocabularies = {name: vocabulary for name, vocabulary in vocabularies.items() if name not in apart}
    if not vocabularies:
        return Templates(apart, "Each model reads chat rows through the template that the recipe gives it.", [])
    if setting is not None:
        chosen = dict.fromkeys(vocabularies, named_template(setting, own, folder))
    else:
        first = {vocabularies[name]: name for name in reversed(own) if name not in apart}
        _require_templates([name for name in vocabularies if vocabularies[name] not in first], any_has_one=bool(own))
        chosen = {name: named_template(first[vocabulary], own, folder) for name, vocabulary in vocabularies.items()}
    sources = {name: source for name, (source, _) in chosen.items()}
    overruled = [name for name in own if name not in apart and own[name] != sources[name]]
    if setting is None:
        _require_used(models, own, overruled)

    origins = list(dict.fromkeys(origin for _, origin in chosen.values()))
    caveats = [
        f"For {listed(names)}, chat rows are read through {origin}, and not their own."
        for origin in origins
        if (names := [name for name in overruled if chosen[name][1] == origin])
    ]
    if len(set(sources.values())) == 1:
        if setting is not None and not overruled and len(set(vocabularies.values())) > 1:
            caveats.append(f"The models' vocabularies differ, and all read chat rows through {origins[0]}.")
        but = f" but {listed(list(apart))}" if apart else ""
        return Templates(sources | apart, f"Every model{but} reads chat rows through {origins[0]}.", caveats)
    caveats.append(
        "The models' vocabularies differ, so each uses its own chat template, which is part of what is compared."
    )
    return Templates(sources | apart, f"Chat rows are read through {listed(origins)}.", caveats)


def named_template(setting: str, own: Mapping[str, str], folder: Path) -> tuple[str, str]:
    """A template's source, and words for where it is from."""
    if setting in own:
        return own[setting], f"the chat template of {setting}"
    if is_inline_template(setting):
        return setting, "the chat template written in the recipe"
    return _read_template(folder / setting), f"the chat template in {Path(setting).name}"


def _require_templates(lacking: Sequence[str], *, any_has_one: bool) -> None:
    if lacking:
        which = f" with the vocabulary of {listed(lacking)}" if any_has_one else ""
        raise BadInputError(
            f"There are chat rows, and no model{which} has a chat template",
            hint="Set `chat_template` under [params] to a Jinja file, which all models then use.",
        )


def _require_used(models: Sequence[ModelFiles], own: Mapping[str, str], overruled: Sequence[str]) -> None:
    """Refuse a template that came in through `tokenizer`, if it would be overruled or would overrule another's."""
    as_saved = {own.get(model.name) for model in models if not model.given_tokenizer}
    given = (model.name for model in models if model.given_tokenizer and model.name in own)
    if overruled and (name := next((name for name in given if own[name] not in as_saved), None)):
        raise BadInputError(
            f"The `tokenizer` of {name} brings another chat template, and models that share a vocabulary share one",
            hint="Set `chat_template` under [params] to the model whose template all should use.",
        )


def unwritten_caveats(slice_name: str, model: str, rows: Mapping[str, int]) -> list[str]:
    return [
        f"In {count(number, 'row')} of {slice_name}, the chat template of {model} leaves out {what}."
        for what, number in sorted(rows.items())
    ]


def template_in(folder: Path) -> str | None:
    """As in transformers, a template named `tool_use` takes the rows that have tools."""
    named: dict[str, str | None]
    named = {file.stem: _read_template(file) for file in folder.glob("additional_chat_templates/tool_use.jinja")}
    if (folder / "chat_template.jinja").exists():
        named["default"] = _read_template(folder / "chat_template.jinja")
    elif isinstance(saved := json_in(folder, "tokenizer_config.json").get("chat_template"), list):
        named |= {entry["name"]: entry["template"] for entry in saved}
    else:
        named["default"] = saved or json_in(folder, "chat_template.json").get("chat_template")
    default, tool_use = named.get("default"), named.get("tool_use")
    if not (default and tool_use):
        return default
    # Jinja drops a template's last newline and the first after a tag, and would strip the spaces before a tag.
    with_tools, without = ("\n" + source.removesuffix("\n") + "{{ '' }}" for source in (tool_use, default))
    return "{% if tools %}" + with_tools + "{% else %}" + without + "{% endif %}"


def _read_template(file: Path) -> str:
    try:
        return file.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise BadInputError(
            f"The chat template {file.name} cannot be read: {getattr(error, 'strerror', error)}",
            hint="`chat_template` is a UTF-8 Jinja file, a model that has a template, or the template itself.",
        ) from None
