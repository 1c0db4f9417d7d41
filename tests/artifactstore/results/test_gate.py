"""Gates for each slice, on a candidate's own figure, and for any one of several candidates."""

import re

import numpy as np
import pytest
from msgspec.structs import replace
from pytest import approx
from scipy import stats

from artifactstore.plugin import Finished
from artifactstore.results.gate import judge, met_by
from evaluators.paired import compare
from manifests.errors import BadInputError
from manifests.result import CellResult, Result
from manifests.run import Environment
from tests.support.in_process import spec_of
from tests.support.scores import Scores, scored

BASE = np.random.default_rng(0).normal(3, 0.1, 40)


def cell(model, slice_name, shift, seed=1):
    noise = np.random.default_rng(seed).normal(0, 0.01, len(BASE)) if shift else 0
    return scored(model, map(str, range(len(BASE))), BASE + shift + noise, slice_name)


def sweep(**shifts):
    """Each model's shift on the slices `val` and `other`."""
    named = {"base": (0, 0)} | shifts
    return [cell(model, *each) for model, own in named.items() for each in zip(("val", "other"), own, strict=True)]


def judged(folder, cells, gate, dropped=(), change=lambda spec: spec):
    spec = change(spec_of(cells, gate=gate))
    kept = [each for each in cells if (each.cell.model, each.cell.slice) not in dropped]
    summary = compare(Finished(spec, kept, folder), Scores)
    complete = zip(kept, summary.metrics, strict=True)
    results = [CellResult(each.cell.model, each.cell.slice, "complete", metrics, 1, 0) for each, metrics in complete]
    results += [CellResult(*each, "dropped", {}, 1, 0) for each in dropped]
    checks = judge(spec, results, summary.comparisons)
    result = Result("", "", Environment("cpu", {}), results, summary.comparisons, checks, (), (), False)
    return result, met_by(spec, result)


TRADE = {"val": {"max_delta_score": 0.0}, "other": {"max_delta_score": 0.3}}


@pytest.mark.parametrize(
    ("shifts", "met"), [((-0.1, 0.2), [True, True]), ((-0.1, 0.4), [True, False]), ((0.2, -0.1), [False, True])]
)
def test_each_slice_is_held_to_its_own_limit(tmp_path, shifts, met):
    result, winners = judged(tmp_path, sweep(new=shifts), TRADE)

    assert [(check.slice, check.met) for check in result.gate] == list(zip(TRADE, met, strict=True))
    assert winners == ["new"] * all(met)


def test_a_general_rule_holds_on_every_slice_beside_a_slices_own(tmp_path):
    result, _ = judged(tmp_path, sweep(new=(-0.1, 0.2)), {"max_delta_score": 0.1, "other": {"max_delta_score": 0.3}})

    assert [(check.label, check.met) for check in result.gate] == [
        ("max_delta_score = 0.1", False),
        ("max_delta_score = 0.3 on other", True),
    ]


@pytest.mark.parametrize("models", [("base", "new"), ("new",)])
def test_a_models_own_figure_is_judged_on_the_worse_end_of_its_own_interval(tmp_path, models):
    cells = [cell(model, "val", -1 if model == "new" else 0) for model in models]
    low, high = map(float, stats.ttest_1samp(next(cells[-1].outputs())["score"], 0).confidence_interval())

    def met(gate):
        result, winners = judged(tmp_path, cells, gate)
        assert result.cells[-1].metrics["ci95"]["score"] == approx((low, high))
        assert winners == ["new"] * result.gate[0].met
        return result.gate[0].met

    assert met({"max_score": high + 1e-6}) and met({"min_score": low - 1e-6})
    assert not met({"max_score": high - 1e-6}) and not met({"min_score": low + 1e-6})


def test_any_asks_that_the_same_candidate_meet_every_rule(tmp_path):
    halves = {"a": (-0.1, 0.4), "b": (0.1, 0.1)}

    apart, none = judged(tmp_path, sweep(**halves), TRADE | {"require": "any"})
    whole, one = judged(tmp_path, sweep(**halves, c=(-0.1, 0.1)), TRADE | {"require": "any"})

    assert (none, [check.met for check in apart.gate]) == ([], [True, False])
    assert (one, [check.met for check in whole.gate]) == (["c"], [True, True])
    assert whole.gate[0].reason.endswith("for c on val; of 3 candidates, every rule is met by c")
    assert judged(tmp_path, sweep(**halves, c=(-0.1, 0.1)), TRADE)[1] == []


def test_under_any_a_dropped_candidate_or_a_copy_fails_only_itself(tmp_path):
    cells, gate = sweep(a=(-0.1, 0.1), b=(-0.1, 0.1), c=(-0.1, 0.1)), {"max_delta_score": 0.3, "require": "any"}

    def with_copy(spec):
        return replace(spec, models=(*spec.models[:3], replace(spec.models[3], weights=spec.models[0].weights)))

    assert judged(tmp_path, cells, gate, [("a", "other")], with_copy)[1] == ["b"]
    assert judged(tmp_path, cells, gate, [("base", "other")])[1] == []


@pytest.mark.parametrize("rule", [{"max_delta_score": 0.0}, {"max_score": 0.0}])
def test_trying_many_candidates_does_not_meet_any_by_luck(tmp_path, rule):
    """Twelve candidates that are no better would meet unwidened intervals in a quarter of the runs."""
    random, ids, runs = np.random.default_rng(0), list("abcdefgh"), 100

    def is_met():
        cells = [scored(f"m{n}", ids, random.normal(size=len(ids)) * bool(n)) for n in range(13)]
        return bool(judged(tmp_path, cells, rule | {"require": "any"})[1])

    assert sum(is_met() for _ in range(runs)) <= 0.07 * runs


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"gate_row": {"max_delta_score": 0}}, r"line 7: gate.row: the recipe has no such slice.*rows"),
        ({"gate_rows": {"max_delta_scor": 0}}, r"line 8: gate.rows.max_delta_scor: .*no such metric.*max_delta_score"),
        ({"gate_rows": {}}, "has no rule"),
        ({"gate": {"require": "any"}}, "no rule to require"),
        ({"gate": {"require": 1}}, 'expected "all" or "any"'),
        ({"gate": {"require": "one"}}, "Choose from: all, any"),
        ({"gate": {"max_delta_score": "any"}}, "expected a number"),
    ],
)
def test_a_gate_that_cannot_be_judged_is_refused_with_its_line(lab, sections, words):
    with pytest.raises(BadInputError) as refused:
        lab.prepare(**sections)

    assert re.search(words, f"{refused.value.message} {refused.value.hint}")


def test_requiring_all_is_the_default(lab):
    rule = {"max_delta_score": 0}

    assert lab.prepare(gate=rule | {"require": "all"}).digest == lab.prepare(gate=rule).digest
