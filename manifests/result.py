"""What `result.json` holds: metrics, comparisons, the gate's outcome, and views that a report can draw."""

from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec

from manifests.codec import Record
from manifests.digest import Digest
from manifests.run import Environment
from manifests.spec import Rule, cell_label

RESULT_FILE = "result.json"
ROWS_PARQUET = "rows.parquet"
SIGNIFICANCE = 0.05

Interval = tuple[float, float]
Better = Literal["lower", "higher"]


class Estimate(msgspec.Struct, frozen=True):
    """A metric with its 95% interval. Whatever is undefined is None."""

    value: float | None
    ci95: Interval | None = None
    p_value: float | None = None
    p_holm: float | None = None  # adjusted for the other candidates

    @property
    def deciding_p(self) -> float | None:
        return self.p_value if self.p_holm is None else self.p_holm

    @property
    def is_clear(self) -> bool:
        """Whether chance is ruled out: the interval excludes zero, and the adjusted p-value agrees."""
        if self.ci95 is None or self.deciding_p is None:
            return False
        return not self.ci95[0] <= 0 <= self.ci95[1] and self.deciding_p < SIGNIFICANCE


class Flips(msgspec.Struct, frozen=True):
    """The rows on which a candidate does better than the baseline, and worse."""

    gained: int
    lost: int


class Comparison(msgspec.Struct, frozen=True, omit_defaults=True):
    baseline: str
    candidate: str
    slice: str
    metric: str  # the headline among `estimates`
    estimates: dict[str, Estimate]
    verdict: str
    units: int | None = None  # the independent rows or groups that it rests on; if crossed, the fewer kind
    basis: str | None = None  # the same in words
    flips: dict[str, Flips] = {}  # for those of `estimates` that are about right and wrong

    @property
    def headline(self) -> Estimate:
        return self.estimates[self.metric]


class Breakdown(msgspec.Struct, frozen=True):
    """The figures of those rows of a slice that have one value in a column."""

    slice: str
    by: str
    value: str  # empty for the rows that have none
    metrics: dict[str, dict[str, Any]]  # by model
    comparisons: tuple[Comparison, ...]


class Place(msgspec.Struct, frozen=True):
    """A candidate in a ranking."""

    model: str
    value: float  # as in its comparison with the baseline
    gap: float | None  # its figure less the best's, on the rows that both have
    gap_ci95: Interval | None  # these hold for all pairs of candidates at once
    clearly_worse: bool


class Ranking(msgspec.Struct, frozen=True):
    slice: str
    metric: str
    better: Better
    places: Annotated[tuple[Place, ...], msgspec.Meta(min_length=1)]  # the best first
    unranked: tuple[str, ...] = ()  # candidates that have no value in this metric

    @property
    def best(self) -> str:
        return self.places[0].model

    @property
    def tied(self) -> list[str]:
        """The others that cannot be told from the best."""
        return [each.model for each in self.places[1:] if not each.clearly_worse]


class Check(msgspec.Struct, frozen=True):
    """How a cell's numbers compared with the model's own forward pass."""

    rows: tuple[int, ...]  # by their number in the slice
    longest: int  # tokens that were checked of any one
    shared_prefix: int  # tokens, of the pair among them; 0 if there was none
    worst_error: float  # relative
    tolerance: float  # for that error
    precision: str  # of the arithmetic, which is "tf32" only where TF32 was on
    gave_way: tuple[str, ...] = ()  # the fast paths that differed, and whose numbers were computed again


class CellResult(msgspec.Struct, frozen=True):
    model: str | None
    slice: str
    status: Literal["complete", "dropped"]
    metrics: dict[str, Any]
    chunks: int
    reused_chunks: int  # finished under another approval, or by an attempt that was then cut short
    reason: str | None = None  # why it was dropped
    check: Check | None = None  # none if the engine ran no model

    @property
    def label(self) -> str:
        return cell_label(self.model, self.slice)


class GateCheck(msgspec.Struct, frozen=True, omit_defaults=True):
    rule: str
    limit: float
    met: bool
    reason: str
    slice: str | None = None  # None: the rule is for every slice

    @property
    def label(self) -> str:
        return str(Rule(self.rule, self.limit, self.slice))


class Caveat(msgspec.Struct, frozen=True):
    """Something that a reader of the verdict must be told."""

    text: str
    weakens: bool = True  # False: it says how to read the numbers, and casts no doubt on them


def with_caveats(caveats: Iterable[Caveat]) -> str:
    """What must follow "met" or "passed", so that neither is quoted alone."""
    return ", with caveats" if any(caveat.weakens for caveat in caveats) else ""


class View(msgspec.Struct, frozen=True, tag_field="view", tag=str.lower):
    """Data for one figure. Its size does not grow with the rows."""

    title: str


class Lines(View, frozen=True):
    x_label: str
    y_label: str
    x: list[float]
    series: dict[str, list[float | None]]


class Histogram(View, frozen=True):
    x_label: str
    edges: list[float]
    series: dict[str, list[int]]


class HeatMap(View, frozen=True):
    label: str
    rows: list[str]
    columns: list[str]
    values: list[list[float | None]]


class Examples(View, frozen=True, omit_defaults=True):
    """Rows worth reading, by their number in the slice. Their text stays in the slice."""

    slice: str
    label: str
    rows: list[int]
    values: list[float]
    picks: dict[str, list[int]] = {}  # by model: the choice that it finds likeliest in each row
    samples: tuple[str, ...] = ()  # the models whose samples of these rows, in samples.jsonl, are worth reading too


AnyView = Lines | Histogram | HeatMap | Examples


class Result(Record, frozen=True):
    spec: Digest
    evaluator: str
    environment: Environment
    cells: tuple[CellResult, ...]
    comparisons: tuple[Comparison, ...]
    gate: tuple[GateCheck, ...]
    notes: tuple[str, ...]
    views: tuple[AnyView, ...]
    contains_inputs: bool  # its files hold input text or token ids
    labels_are_names: bool = False  # its rows' ids and groups were checked, and are neither row text nor files' names
    caveats: tuple[Caveat, ...] | msgspec.UnsetType = msgspec.UNSET  # each is in `notes` too; 0.1.0 sealed none
    rankings: tuple[Ranking, ...] = ()  # one for each slice with several candidates
    steps: dict[str, int] = {}  # of training, for the models whose spec gives one
    breakdowns: tuple[Breakdown, ...] = ()
    interval_method: str = ""  # empty from 0.1.0, and where the evaluator names none
    format: Literal[1] = 1

    @property
    def meets_gate(self) -> bool:
        """Also if it has none."""
        return all(check.met for check in self.gate)

    @property
    def what_was_checked(self) -> str | None:
        checks = [cell.check for cell in self.cells if cell.check]
        if not checks:
            return None
        rows, worst = sum(len(check.rows) for check in checks), max(checks, key=lambda check: check.worst_error)
        wrong = ", ".join(dict.fromkeys(path for check in checks for path in check.gave_way))
        return (
            f"Checked {rows:,} row{'s' * (rows != 1)} against the model's own forward pass: "
            f"the worst error is {worst.worst_error:.1e} in {worst.precision}."
        ) + (f" Computed again without: {wrong}." if wrong else "")

    def to_json(self) -> dict[str, Any]:
        """The published form, in which a comparison also gives its values and headline interval directly."""
        document: dict[str, Any] = msgspec.to_builtins(self)
        for flat in (each for holder in (document, *document["breakdowns"]) for each in holder["comparisons"]):
            estimates = flat["estimates"]
            flat.update({name: estimate["value"] for name, estimate in estimates.items()})
            flat.update({key: estimates[flat["metric"]][key] for key in ("ci95", "p_value")})
        for flat, ranking in zip(document["rankings"], self.rankings, strict=True):
            flat.update(best=ranking.best, tied=ranking.tied)
        return {"rankings": document["rankings"]} | document
