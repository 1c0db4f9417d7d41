"""Every context followed by every probe, grouped by context. Nothing is put between the two."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from artifactstore.slices.columns import conversation
from artifactstore.slices.stored import rows_in, write_rows
from manifests.errors import BadInputError
from manifests.rows import Row


def cross(contexts: Iterable[Row], probes: Iterable[Row], work: Path) -> Iterator[Row]:
    spool = work / "probes.jsonl"
    write_rows(spool, probes)
    for context in contexts:
        # Escaped, so that no two pairs of ids give the same id.
        prefix = context.id.replace("\\", "\\\\").replace("/", "\\/")
        for probe in rows_in(spool):
            columns = context.columns | probe.columns
            yield Row(f"{prefix}/{probe.id}", context.group or context.id, columns=columns, **_join(context, probe))


def _join(context: Row, probe: Row) -> dict[str, Any]:
    if context.completion is not None:
        raise BadInputError(
            "With `cross`, the rows of `source` are contexts, and a context cannot have a completion",
            hint="Put the contexts in `source` and the probes in `cross`.",
        )
    if context.tokens is not None and probe.tokens is not None:
        start = len(context.tokens) + (probe.answer_start or 0)
        return {"tokens": context.tokens + probe.tokens, "answer_start": start}
    if any(row.tokens is not None or row.moves is not None for row in (context, probe)):
        raise BadInputError(
            "`cross` cannot join these kinds of rows",
            hint="Cross text or chat with text or chat, or tokens with tokens.",
        )
    before = context.text or context.prompt or ""
    if context.messages is not None or probe.messages is not None:
        turns = conversation(None, probe.messages, probe.text, probe.prompt, probe.completion)
        return {"messages": conversation(before, context.messages) + turns}
    if probe.prompt is not None:
        return {"prompt": before + probe.prompt, "completion": probe.completion}
    return {"prompt": before, "completion": probe.text}
