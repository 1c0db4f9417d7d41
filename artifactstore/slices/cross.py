"""`cross`: every context followed by every probe, grouped by context. Nothing is put between the two."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from artifactstore.slices.messages import conversation
from artifactstore.slices.stored import rows_in, write_rows
from manifests.errors import BadInputError
from manifests.rows import Row


def cross(contexts: Iterable[Row], probes: Iterable[Row], work: Path) -> Iterator[tuple[Row, Row]]:
    """Each crossed row, with its probe."""
    spool = work / "probes.jsonl"
    write_rows(spool, probes)
    for context in contexts:
        if context.completion is not None or context.gold is not None:
            raise BadInputError(
                "With `cross`, the rows of `source` are contexts, and a context cannot have a completion or `gold`",
                hint="Put the contexts in `source` and the probes in `cross`.",
            )
        for probe in rows_in(spool):
            yield _crossed(context, probe), probe


def _crossed(context: Row, probe: Row) -> Row:
    if context.shots and probe.shots:
        raise BadInputError("With `cross`, both the contexts and the probes have shots", "Make one without them.")
    # Escaped, so that no two pairs of ids give the same id.
    prefix = context.id.replace("\\", "\\\\").replace("/", "\\/")
    return Row(
        f"{prefix}/{probe.id}",
        context.group or context.id,
        choices=probe.choices,
        gold=probe.gold,
        shots=context.shots or probe.shots,
        columns=context.columns | probe.columns,
        by=context.by | probe.by,
        **_joined(context, probe),
    )


def _joined(context: Row, probe: Row) -> dict[str, Any]:
    if context.tokens is not None and probe.tokens is not None:
        start = len(context.tokens) + (probe.answer_start or 0)
        shift = len(context.tokens)
        targets = probe.targets and tuple((first + shift, end + shift) for first, end in probe.targets)
        return {"tokens": context.tokens + probe.tokens, "answer_start": start, "targets": targets}
    if probe.targets is not None or any(row.tokens is not None or row.moves is not None for row in (context, probe)):
        raise BadInputError(
            "`cross` cannot join these kinds of rows",
            hint="Cross text or chat with text or chat, or tokens with tokens.",
        )
    before = context.text or context.prompt or ""
    if context.messages is not None or probe.messages is not None:
        turns = conversation(None, probe.messages, probe.text, probe.prompt, probe.completion)
        return {
            "messages": conversation(before, context.messages) + turns,
            "tools": (*(context.tools or ()), *(probe.tools or ())) or None,
            "chat_template_kwargs": (context.chat_template_kwargs or {}) | (probe.chat_template_kwargs or {}) or None,
        }
    if probe.prompt is not None or probe.gold is not None:  # a text that has an answer is a question
        return {"prompt": before + (probe.prompt or probe.text or ""), "completion": probe.completion}
    return {"prompt": before, "completion": probe.text}
