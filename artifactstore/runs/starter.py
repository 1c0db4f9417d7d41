"""The commented recipe that `init` writes. Its parameters come from the evaluator's own `Params`."""

import json
import textwrap
from collections.abc import Iterator

import msgspec

from artifactstore.runs.registry import load_evaluator

_HEAD = "# Edit this, then: artstore prepare, artstore approve spec.json, artstore eval --worker\n"
_INPUTS = """\
[models]  # the others are compared with the one named baseline
baseline = "hf://distilbert/distilgpt2"  # on the Hub, pinned to a commit by `prepare`
candidate = "runs/best"                  # a folder or file beside this recipe, or "store:NAME"
# tuned = { base = "baseline", adapter = "adapters/r16", trained_on = ["store:train"] }

[slices.validation]  # every model runs on every slice
source = "validation.jsonl"  # with a column text, or prompt and completion, or messages, or tokens
# text = "page"              # if the column has another name
# first = 100                # or sample = 100 and seed = 0
# group = "document"         # rows that belong together, for honest error bars
"""
_REST = """\
[limits]
budget = "10m"  # device time, summed over workers and restarts
# attempts = 3    # failures allowed for one chunk
# device = "any"  # or cpu, cuda

[gate]  # optional: the decision rule, as max_ or min_ and a metric, judged on the worse end of its 95% interval
"""


def starter_recipe(name: str) -> str:
    """An evaluator whose models or slices look different gives its own `EXAMPLE` of those sections."""
    evaluator = load_evaluator(name)
    head = f"{_HEAD}evaluator = {_toml(name)}\n"
    schema = msgspec.json.schema_components([evaluator.Params])[1][evaluator.Params.__name__]
    params = "".join(f"{line}\n" for line in ["[params]", *_parameters(schema["properties"], schema["required"])])
    return "\n".join([head, getattr(evaluator, "EXAMPLE", _INPUTS), params, _REST])


def _parameters(properties: dict[str, dict[str, object]], required: list[str]) -> Iterator[str]:
    for name, schema in properties.items():
        choices = schema.get("anyOf")
        described = [schema, *(choices if isinstance(choices, list) else [])]
        description = next((str(each["description"]) for each in described if "description" in each), "")
        yield from textwrap.wrap(description, 100, initial_indent="## ", subsequent_indent="## ")
        if name in required:
            yield f'{name} = ""  # needed'
        else:
            yield f"# {name} = {'…' if schema.get('default') is None else _toml(schema['default'])}"


def _toml(value: object) -> str:
    """TOML writes strings, numbers, booleans and lists as JSON does."""
    return json.dumps(value, ensure_ascii=False)
