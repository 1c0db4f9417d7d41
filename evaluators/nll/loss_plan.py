"""Plans cells in which one model predicts the targets of a slice, and says what can be compared on them."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec
import pyarrow.compute as pc

from artifactstore.plugin import Inputs, Plan, cell
from evaluators.nll.loss_summary import MEASURES
from evaluators.paired import gateable, same_targets
from evaluators.statistics import Measure
from manifests.errors import BadInputError
from manifests.spec import Cell, Tokens


def plan_scoring(
    inputs: Inputs,
    tokens: Mapping[tuple[str, str], Tokens],
    params: Any,
    notes: Sequence[str] = (),
    measures: Sequence[Measure] = MEASURES,
) -> Plan:
    """A cell for each model and slice. `params` has `dtype`, `context` and `stride`."""
    from evaluators.engine.survey import survey

    models = survey(inputs.models, params.dtype)
    context, stride = models.windows(params.context, params.stride)
    cells = [cell([model.name], name, tokens[model.name, name]) for model in inputs.models for name in inputs.slices]
    notes, caveats, judged = list(notes), [], {}
    for name in inputs.slices:
        on_slice = [each for each in cells if each.slice == name]
        has_bytes = all(each.tokens.has_bytes for each in on_slice)
        alike = all(same_targets(on_slice[0], other) for other in on_slice)
        defined = [each for each in measures if has_bytes or each.per != "bytes"]
        comparable = [each for each in defined if alike or each.per == "bytes"]
        judged[name] = gateable(defined, comparable if len(inputs.models) > 1 else [])
        if not has_bytes and (lost := _lost_text(inputs, on_slice)):
            if not alike:
                raise BadInputError(
                    f"On {name} the models read different tokens, and bits per byte cannot compare them: {lost}",
                    hint="Compare models that share a tokenizer, or use rows that every tokenizer can spell.",
                )
            notes.append(f"{name} has no bits per byte: {lost}.")
        if not alike:
            outcome = "compared in bits per byte" if has_bytes else "not compared, since its rows have no text"
            caveats.append(f"On {name} the models read different tokens, so they are {outcome}.")
        if (longest := max(each.tokens.longest for each in on_slice)) > context + 1:
            notes.append(
                f"{name} has rows of up to {longest:,} tokens. They are read in windows of {context:,} that move "
                f"by {stride:,}, and every target is scored once."
            )
    return Plan(
        cells,
        msgspec.structs.replace(params, context=context, stride=stride),
        gateable=judged,
        notes=notes,
        memory_bytes=models.memory_bytes(cells),
        caveats=caveats,
    )


def _lost_text(inputs: Inputs, cells: Sequence[Cell]) -> str | None:
    """In words, a row that has text and yet no count of bytes."""
    lacking = next(each for each in cells if not each.tokens.has_bytes)
    table = inputs.table(lacking.tokens)
    number = table["row"].filter(pc.is_null(table["bytes"]))[0].as_py()
    row = next(islice(inputs.rows(lacking.slice), number, None))
    if row.tokens is not None or row.moves is not None:
        return None
    return f"the tokenizer of {lacking.model} drops or changes text, as in row {row.id}"
