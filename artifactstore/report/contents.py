"""What a report says, as plain text that the page and the Markdown each escape in their own way.

First come its title, the verdict and what a reader must know before trusting either, and then the tables.
"""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from artifactstore import leaders
from artifactstore.audit import REPRODUCED, Audit, Step
from artifactstore.breakdowns import breakdown_tables
from artifactstore.caveats import caveats_of
from artifactstore.report.known_as import KnownAs
from artifactstore.slices.prior_use import held_out_finding
from artifactstore.text import count, day, number, shorten, with_short_commits
from manifests.digest import short
from manifests.result import CellResult, Comparison, Estimate, GateCheck, Ranking, Result, with_caveats
from manifests.spec import Model, Spec

MOST_VERDICTS = 3  # more are summed up

MOST_SIDE_BY_SIDE = 4  # models
MOST_IN_FULL = 3  # comparisons that get a table each, with every estimate
_LONGEST_PARAMETER = 200
_HALF_A_PAGE = 74  # characters
_SMALLEST_P = 1e-12  # no test's approximation holds further out


def title(spec: Spec, result: Result) -> str:
    return spec.title or _subject(spec, result)


def _subject(spec: Spec, result: Result) -> str:
    if result.comparisons:
        candidates = _some([each.candidate for each in result.comparisons], "candidate")
        return f"{candidates} against {_some([each.baseline for each in result.comparisons], 'baseline')}"
    return _some([model.name for model in spec.models], "model") or _some(_slice_names(spec), "slice")


def subtitle(spec: Spec, result: Result, audit: Audit) -> str:
    rows = count(sum(bound.rows for bound in spec.slices), "row")
    work = f"{spec.evaluator.name} on {_some(_slice_names(spec), 'slice')}, {rows}"
    return " · ".join(
        filter(None, [audit.finished and day(audit.finished), spec.title and _subject(spec, result), work])
    )


def names(spec: Spec, result: Result, known: KnownAs) -> str:
    """What the user calls the models and the data that the top of the report speaks of."""
    foremost = {spec.baseline, *(each.best for each in result.rankings[:MOST_VERDICTS])}
    models = [
        (name, text) for name, text in known.models.items() if name in foremost or len(spec.models) <= MOST_SIDE_BY_SIDE
    ]
    said = "; ".join(f"{name} is {text}" for name, text in [*models, *list(known.slices.items())[:MOST_VERDICTS]])
    return with_short_commits(said)  # the tables have a Hub commit in full


def verdicts(result: Result) -> list[str]:
    if not result.comparisons:
        return ["No comparison was made, so the metrics stand alone."]
    return [*leaders.leads(result), *_against_baseline(result)]


def _against_baseline(result: Result) -> list[str]:
    """What the rankings have not said."""
    comparisons = result.comparisons
    if len(comparisons) > MOST_VERDICTS:
        return [_summed_up(metric, members) for metric, members in by_metric(comparisons).items()]
    one_slice = len({each.slice for each in comparisons}) == 1
    best = {(each.best, each.slice) for each in result.rankings}
    others = (each for each in comparisons if (each.candidate, each.slice) not in best)
    return [in_words(each) if one_slice else f"On {each.slice}: {in_words(each)}" for each in others]


def in_words(comparison: Comparison) -> str:
    return f"{comparison.verdict} {comparison.basis}" if comparison.basis else comparison.verdict


def qualified(outcome: str, spec: Spec, result: Result) -> str:
    """Words such as "Gate met", which never stand alone where a caveat weakens them."""
    return outcome + with_caveats(caveats_of(spec, result))


def rule_met(spec: Spec, result: Result) -> str:
    """The words for a rule that is met. They do not speak for a gate that another rule fails."""
    return qualified("Gate met" if result.meets_gate else "Rule met", spec, result)


def gate_rule(check: GateCheck) -> str:
    side, _, metric = check.rule.partition("_")
    bounds = ("below", "above") if metric.startswith("delta_") else ("at most", "at least")
    bound = bounds[side != "max"]
    where = f" on {check.slice}" if check.slice else ""
    return f"{metric}{where} had to be {bound} {check.limit:g} over its whole 95% interval; {check.reason}."


def remarks(spec: Spec, result: Result) -> dict[str, str]:
    """Each sentence that follows the verdict, with its label."""
    caveats = {caveat.text: "Caveat" if caveat.weakens else "Note" for caveat in caveats_of(spec, result)}
    return caveats | {note: "Note" for note in result.notes if note not in caveats}


def audit_outcome(audit: Audit) -> str:
    signed = "self-approved" if audit.self_approved else "approved with another key than the runner's"
    unhashed = sum(not each.hashed for each in audit.inputs)
    signed += f"; {unhashed:,} of {count(len(audit.inputs), 'input')} named but not hashed" if unhashed else ""
    return signed + (f" ({pruned:,} pruned)" if (pruned := sum(each.pruned for each in audit.inputs)) else "")


def reproductions(audit: Audit) -> list[Step]:
    """The audit's step about them, if it has one."""
    return [step for step in audit.steps if step.name == REPRODUCED]


def by_metric(comparisons: Sequence[Comparison]) -> dict[str, list[Comparison]]:
    """Headlines in different units are never ranked or drawn together."""
    metrics = dict.fromkeys(each.metric for each in comparisons)
    return {metric: [each for each in comparisons if each.metric == metric] for metric in metrics}


def _summed_up(metric: str, comparisons: Sequence[Comparison]) -> str:
    """Only the evaluator knows which way is better, so this says lower and higher."""
    opening = f"In {count(len(comparisons), 'comparison')}, {metric}"
    values = [(value, each) for each in comparisons if (value := each.headline.value) is not None]
    if not values:
        return f"{opening} is undefined."
    ranked = sorted(values, key=lambda pair: pair[0])
    lowest, highest = (f"{value:.4g} ({each.candidate} on {each.slice})" for value, each in (ranked[0], ranked[-1]))
    if all(each.headline.p_value is None for each in comparisons):
        return f"{opening} runs from {lowest} to {highest}."
    clear = [value for value, each in values if each.headline.is_clear]
    below, above = sum(value < 0 for value in clear), sum(value > 0 for value in clear)
    return (
        f"{opening} is clearly below zero in {below:,}, clearly above in {above:,}, "
        f"and neither in {len(comparisons) - below - above:,}. It runs from {lowest} to {highest}."
    )


def _slice_names(spec: Spec) -> list[str]:
    return [bound.name for bound in spec.slices]


def _some(names: Sequence[str], noun: str) -> str:
    distinct = list(dict.fromkeys(names))
    return " and ".join(distinct) if len(distinct) <= 2 else count(len(distinct), noun)


# Tables


@dataclass(frozen=True)
class Table:
    caption: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    numbers: range = range(0)  # the columns that hold figures
    note: str = ""

    @property
    def wide(self) -> bool:
        return sum(max(map(len, column)) + 2 for column in zip(self.header, *self.rows, strict=True)) > _HALF_A_PAGE


def rankings(result: Result) -> list[Table]:
    return [_ranking(result, each) for each in result.rankings]


def differences(result: Result) -> list[Table]:
    """Of many, only those whose headline no ranking's table gives."""
    if len(result.comparisons) <= MOST_IN_FULL:
        return [_in_full(each) for each in result.comparisons]
    ranked = {(place.model, each.slice, each.metric) for each in result.rankings for place in each.places}
    groups: dict[tuple[str, str, str], list[Comparison]] = {}
    for each in result.comparisons:
        if (each.candidate, each.slice, each.metric) not in ranked:
            groups.setdefault((each.baseline, each.slice, each.metric), []).append(each)
    return [
        replace(
            _estimates(f"Against {baseline} on {name}", {each.candidate: each.headline for each in own}, metric),
            note=_bases(own),
        )
        for (baseline, name, metric), own in groups.items()
    ]


def breakdowns(result: Result) -> list[Table]:
    return [
        Table(each.caption, each.header, each.rows, range(1, len(each.header)), each.note)
        for each in breakdown_tables(result)
    ]


def metrics(result: Result) -> list[Table]:
    complete = [cell for cell in result.cells if cell.status == "complete"]
    slices = dict.fromkeys(cell.slice for cell in complete)
    return [_metrics(name, [cell for cell in complete if cell.slice == name]) for name in slices]


def what_was_run(spec: Spec, known: KnownAs) -> list[Table]:
    rows = [[model.name, _description(model, spec), f"{model.parameters:,}", _weights(model)] for model in spec.models]
    models = Table("Models", ["name", "kind", "parameters", "digest"], rows, range(2, 3))
    slices = Table(
        "Slices", ["name", "rows", "held out", "digest"], list(_slice_rows(spec)), range(1, 2), _left_out(spec)
    )
    parameters = [
        [name, shorten(json.dumps(value, ensure_ascii=False), _LONGEST_PARAMETER)]
        for name, value in spec.params.items()
    ]
    evidence = [[name, short(digest)] for name, digest in spec.evidence.items()]
    tables = [
        _with_names(models, known.models),
        _with_names(slices, known.slices),
        Table("Parameters", ["name", "value"], parameters),
        Table("Evidence", ["name", "digest"], evidence),
    ]
    return [table for table in tables if table.rows]


def _with_names(table: Table, known: Mapping[str, str]) -> Table:
    if not known:
        return table
    header, *rows = ([name, known.get(name, ""), *rest] for name, *rest in (table.header, *table.rows))
    header[1] = "known as"
    return replace(table, header=header, rows=rows, numbers=range(table.numbers.start + 1, table.numbers.stop + 1))


def signed(value: float | None) -> str:
    return "-" if value is None else f"{value:+.4g}" if value else "0"


def _bases(comparisons: Sequence[Comparison]) -> str:
    if len(bases := {each.basis or "" for each in comparisons}) == 1:
        return bases.pop()
    return " ".join(f"{each.candidate}: {each.basis}" for each in comparisons if each.basis)


def _ranking(result: Result, ranking: Ranking) -> Table:
    comparisons = leaders.comparisons_of(result, ranking)
    estimates = {each.candidate: each.estimates[ranking.metric] for each in comparisons}
    table = _estimates(f"Ranking on {ranking.slice}, against {comparisons[0].baseline}", estimates, ranking.metric)
    steps = ["step"] if result.steps.keys() & estimates else []
    header = [table.header[0], *steps, *table.header[1:], "less the best's", "its interval", "standing"]
    rows = [
        [
            name,
            *(number(result.steps.get(name)) for _ in steps),
            *figures,
            *_figures(Estimate(place.gap, place.gap_ci95), "delta"),
            leaders.standing(ranking, place),
        ]
        for (name, *figures), place in zip(table.rows, ranking.places, strict=True)
    ]
    return Table(table.caption, header, rows, range(1, len(header) - 1), f"{_bases(comparisons)} {leaders.METHOD}")


def _in_full(comparison: Comparison) -> Table:
    caption = f"{comparison.candidate} against {comparison.baseline} on {comparison.slice}"
    defined = {name: each for name, each in comparison.estimates.items() if each.value is not None}
    return _estimates(caption, {comparison.metric: comparison.headline} | defined)


def _estimates(caption: str, estimates: dict[str, Estimate], metric: str | None = None) -> Table:
    """By candidate for one `metric`, and otherwise by metric."""
    header = ["candidate" if metric else "metric", metric or "value", "95% interval"]
    rows = [[name, *_figures(each, metric or name)] for name, each in estimates.items()]
    if any(each.p_value is not None for each in estimates.values()):
        header.append("p (Holm)" if any(each.p_holm is not None for each in estimates.values()) else "p")
        rows = [[*row, _p(each.deciding_p)] for row, each in zip(rows, estimates.values(), strict=True)]
    return Table(caption, header, rows, range(1, len(header)))


def _figures(estimate: Estimate, metric: str) -> list[str]:
    """The value and its interval. Only a difference is given a plus sign."""
    spare = "" if metric.startswith("delta") else "+"
    value, low, high = (signed(each).removeprefix(spare) for each in (estimate.value, *(estimate.ci95 or (None, None))))
    return [value, f"{low} to {high}" if estimate.ci95 else "-"]


def _p(p_value: float | None) -> str:
    return "-" if p_value is None else f"< {_SMALLEST_P:g}" if p_value < _SMALLEST_P else f"{p_value:.2g}"


def _metrics(slice_name: str, cells: Sequence[CellResult]) -> Table:
    """Figures go in the table, and words under it. Lists are for `result --json`."""
    pairs = [pair for cell in cells for pair in cell.metrics.items()]
    names = list(dict.fromkeys(name for name, value in pairs if isinstance(value, int | float)))
    note = " ".join(dict.fromkeys(f"{name}: {value}." for name, value in pairs if value and isinstance(value, str)))
    note += " Ranges are 95% intervals." if any(name.endswith("ci95") for name, _ in pairs) else ""
    header = ["model", *names]
    rows = [[cell.model or "value", *(_metric(cell, name) for name in names)] for cell in cells]
    if len(cells) <= MOST_SIDE_BY_SIDE:
        header, *rows = map(list, zip(["metric", *names], *rows, strict=True))
    return Table(f"On {slice_name}", header, rows, range(1, len(header)), note)


def _metric(cell: CellResult, name: str) -> str:
    """With its interval, if a metric `ci95` beside it maps names to them."""
    owner, dot, own_name = name.rpartition(".")
    value, intervals = number(cell.metrics.get(name)), cell.metrics.get(f"{owner}{dot}ci95")
    if isinstance(intervals, dict) and isinstance(interval := intervals.get(own_name), list | tuple):
        return f"{value} ({' to '.join(map(number, interval))})"
    return value


def _description(model: Model, spec: Spec) -> str:
    worth_saying = len(spec.models) > 1 and model.name == spec.baseline != "baseline"
    step = "" if model.step is None else f"step {model.step:,}; "
    return step + model.description + (" (the baseline)" if worth_saying else "")


def _weights(model: Model) -> str:
    return " + ".join(map(short, model.weights.artifacts))


def _slice_rows(spec: Spec) -> Iterator[list[str]]:
    for bound in spec.slices:
        finding = held_out_finding(bound.held_out) + ("; a test slice" if bound.role == "test" else "")
        yield [bound.name, f"{bound.rows:,}", finding, short(bound.artifact)]


def _left_out(spec: Spec) -> str:
    sentences = []
    for bound in spec.slices:
        tables = [cell.tokens.left_out for cell in spec.cells if cell.slice == bound.name]
        counts = (f"{rows:,} {reason}" for each in (bound.left_out, *tables) for reason, rows in each.items())
        if reasons := ", ".join(dict.fromkeys(counts)):
            sentences.append(f"Left out of {bound.name}: {reasons}.")
    return " ".join(sentences)
