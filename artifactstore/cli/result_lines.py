"""The lines of `results`, as a table or as CSV in which a name or a title is never a formula, a number or a date."""

import codecs
import csv
import io
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from artifactstore.cli.summary import gate_words, source_words
from artifactstore.terminal import table
from artifactstore.text import day, interval, number, printable
from manifests.digest import short

if TYPE_CHECKING:
    from artifactstore.api import Line

CSV_COLUMNS = (
    *("date", "title", "baseline", "candidate", "step", "slice", "metric", "difference", "ci95_low", "ci95_high"),
    *("gate", "best", "caveats", "baseline_source", "candidate_source", "evaluator", "spec", "result"),
)
_MONTHS = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# What does not start with a letter, a truth value, a month with a number, and what a sheet that splits at `;` may run.
_NOT_TEXT = re.compile(rf"[\W\d_]|(true|false)$|({_MONTHS})[a-z]*\W*\d[\d\W]*$", re.IGNORECASE)
_FORMULA_WITHIN = re.compile(r"""(?<=;)(?=[\s"]*[-+=@])""")


def as_table(lines: Sequence["Line"]) -> list[str]:
    header = ("DATE", "SPEC", "BASELINE", "CANDIDATE", "SLICE", "METRIC", "DIFFERENCE", "95% INTERVAL", "GATE", "TITLE")
    return table(header, map(_row, lines), right=("DIFFERENCE", "95% INTERVAL")) if lines else []


def as_csv(lines: Sequence["Line"]) -> bytes:
    """With the mark by which Excel knows UTF-8."""
    # Gnumeric guesses the separator from what follows the first quoted cell, so the header is quoted too.
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(CSV_COLUMNS)
    for line in lines:
        own: dict[str, object] = dict(zip(("ci95_low", "ci95_high"), line.ci95 or (None, None), strict=True))
        own |= {"date": _as_date(line.date), "best": int(line.best)}
        writer.writerow(own[name] if name in own else _as_text(getattr(line, name)) for name in CSV_COLUMNS)
    return codecs.BOM_UTF8 + text.getvalue().encode()


def _row(line: "Line") -> tuple[str, ...]:
    step = [] if line.step is None else [f"step {line.step:,}"]
    baseline = _model(line.baseline, line.baseline_source)
    candidate = _model(line.candidate, line.candidate_source, *step, *["best"] * line.best)
    figures = number(line.difference), interval(line.ci95)
    gate = gate_words(line.gate) if line.gate or not line.caveats else "none; caveats"
    return day(line.date), short(line.spec), baseline, candidate, line.slice, line.metric, *figures, gate, line.title


def _model(name: str, source: str | None, *remarks: str) -> str:
    known = [*source_words(name, source), *remarks]
    return f"{name} ({', '.join(known)})" if known else name


def _as_date(moment: str) -> object:
    """Provenance may come from another store, so its date is not taken on trust either."""
    return moment if re.fullmatch(r"\d[-\dT:Z]*", moment) else _as_text(moment)


def _as_text(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = _FORMULA_WITHIN.sub("'", printable(value))
    return f"'{text}" if _NOT_TEXT.match(text) else text
