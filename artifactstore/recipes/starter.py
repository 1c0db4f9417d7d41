"""The commented recipe that `init` writes. Its parameters come from the evaluator's own `Params`."""

import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import msgspec

from artifactstore.recipes.saving import toml_value
from artifactstore.specs.registry import load_evaluator
from manifests.errors import BadInputError

_WIDTH = 80
_HEAD = """\
# Name your own models and data below, then run:
#   artstore prepare && artstore approve spec.json && artstore eval --worker
# A key behind one # is optional; in [params] and [limits] it shows the default.
"""
_INPUTS = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://distilbert/distilgpt2"  # pinned to a commit by `prepare`
candidate = "runs/best"                  # a folder or a file, or "store:NAME"
# tuned = { base = "baseline", adapter = "lora", trained_on = ["store:train"] }

[slices.validation]  # every model runs on every slice
## With a column text, or prompt and completion, or messages, or tokens
source = "validation.jsonl"
# text = "page"       # if the column has another name
# first = 100         # or sample = 100 and seed = 0
# group = "document"  # rows that belong together, for honest error bars
"""
_REST = """\
[limits]
budget = "10m"    # device time, summed over workers and restarts
# attempts = 3    # failures allowed for one chunk
# device = "any"  # or cpu, cuda

[gate]  # optional: the decision rule, fixed before the numbers are seen
## max_ or min_ and a metric, judged on the worse end of its 95% interval, such
## as max_delta_nll for matched-nll. Given a wrong one, `prepare` names others.
# max_METRIC = 0.0
"""


def write_starter(file: Path, evaluator: str) -> Path:
    text = starter_recipe(evaluator)
    try:
        with file.open("x", encoding="utf-8") as recipe:
            recipe.write(text)
    except FileExistsError:
        raise BadInputError(f"{file} exists already", hint="Edit it, then run `artstore prepare`.") from None
    return file


def starter_recipe(name: str) -> str:
    """An evaluator whose models or slices look different gives its own `EXAMPLE` of those sections."""
    evaluator = load_evaluator(name)
    head = f"{_HEAD}evaluator = {toml_value(name)}\n"
    schema = msgspec.json.schema_components([evaluator.Params])[1][evaluator.Params.__name__]
    params = "".join(f"{line}\n" for line in ["[params]", *_parameters(schema["properties"], schema["required"])])
    return "\n".join([head, getattr(evaluator, "EXAMPLE", _INPUTS), params, _REST])


def _parameters(properties: dict[str, dict[str, Any]], required: list[str]) -> Iterator[str]:
    for name, schema in properties.items():
        described = [schema, *schema.get("anyOf", [])]
        description = next((str(each["description"]) for each in described if "description" in each), "")
        values = [value for each in described for value in each.get("enum", [])]
        if not all(str(value) in description for value in values):
            description += f": {' or '.join(map(toml_value, values))}"
        yield from textwrap.wrap(description, _WIDTH, initial_indent="## ", subsequent_indent="## ")
        if name in required:
            yield f'{name} = ""  # fill this in'
        else:
            yield f"# {name} = {'…' if schema.get('default') is None else toml_value(schema['default'])}"
