"""A report as GitHub-flavoured Markdown.

A word that could mean anything there goes in a code span. A backslash would not do: GitHub makes links, mentions and
emoji after it has removed them.
"""

import re
from collections.abc import Iterator, Sequence

from artifactstore.audit import Audit
from artifactstore.report import contents
from artifactstore.report.known_as import KnownAs
from artifactstore.text import printable
from manifests.result import Result
from manifests.spec import Spec

_MARKUP = re.compile(r"[\\`*_\[\]>|$&~@#]|<\S|:\S|www\.", re.IGNORECASE)
_BLOCK_START = re.compile(r"\A(\d+(?=[.)](?: |$))|(?=[-+=]))")


def markdown_of(spec: Spec, result: Result, audit: Audit, known: KnownAs) -> str:
    return "\n\n".join(_blocks(spec, result, audit, known)) + "\n"


def _blocks(spec: Spec, result: Result, audit: Audit, known: KnownAs) -> Iterator[str]:
    yield from findings_of(spec, result)
    if names := contents.names(spec, result, known):
        yield f"Here, {_inline(names)}."
    for step in contents.reproductions(audit):
        yield f"**Run again:** {_inline(step.summary)}."
        yield from (_paragraph(detail.strip()) for detail in step.details)
    yield (
        f"{_paragraph(contents.subtitle(spec, result, audit))}. {contents.qualified('Audit passed', spec, result)}: "
        f"the run was {contents.audit_outcome(audit)}. Spec `{audit.spec}`, result `{audit.result}`."
    )


def findings_of(spec: Spec, result: Result) -> Iterator[str]:
    """The blocks that say nothing of the audit."""
    yield f"### {_inline(contents.title(spec, result))}"
    yield from map(_paragraph, contents.verdicts(result))
    for check in result.gate:
        outcome = contents.rule_met(spec, result) if check.met else "Gate NOT met"
        yield f"**{outcome}:** {_inline(contents.gate_rule(check))}"
    for remark, label in contents.remarks(spec, result).items():
        yield _paragraph(remark) if label == "Note" else f"**{label}:** {_inline(remark)}"
    for table in (
        *contents.rankings(result),
        *contents.differences(result),
        *contents.metrics(result),
        *contents.breakdowns(result),
    ):
        yield f"**{_inline(table.caption)}**"
        rule = ["--:" if column in table.numbers else ":--" for column in range(len(table.header))]
        yield "\n".join([_line(table.header), f"| {' | '.join(rule)} |", *map(_line, table.rows)])
        if table.note:
            yield _paragraph(table.note)
    if result.what_was_checked:
        yield _paragraph(result.what_was_checked)


def _line(cells: Sequence[str]) -> str:
    return "| " + " | ".join(_inline(cell).replace("|", r"\|") for cell in cells) + " |"


def _paragraph(text: str) -> str:
    return _BLOCK_START.sub(r"\1\\", _inline(text))


def _inline(text: str) -> str:
    return " ".join(_code(word) if _MARKUP.search(word) else word for word in printable(text).split())


def _code(word: str) -> str:
    ticks = max(map(len, re.findall("`+", word)), default=0)
    fence, padding = "`" * (ticks + 1), " " if ticks else ""
    return f"{fence}{padding}{word}{padding}{fence}"
