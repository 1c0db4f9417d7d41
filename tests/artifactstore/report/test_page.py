"""What the page and the Markdown show, for results of every size and for text of every kind."""

import http.server
import re
import threading
import warnings

import matplotlib
import pytest
from markdown_it import MarkdownIt
from msgspec.structs import replace

from artifactstore.report.excerpts import read_excerpts
from artifactstore.report.report import Report
from manifests.result import CellResult, Comparison, Estimate, Examples, HeatMap, Histogram, Lines
from manifests.rows import Row
from manifests.spec import HeldOut, Weights
from tests.support.reports import CHROMIUM, Page, open_in_chromium, scored_report, with_result
from tests.support.stored import add_files

AWKWARD = [
    "<script>alert(1)</script>",
    '"><img src=x onerror=f()>',
    "\x1b[31mred\x1b]0;title\x07",
    "[bold red]rich[/]",
    "**b** [a](b) `c` | \\| d",
    "$\\frac{1}{$ and $x^2$",
    "_日本語 العربية हिन्दी",
    "{{ 7*7 }} &amp; \u202eevil",
    "1. @you #1 :x: www.a.bc",
]


def spelt_out(text):
    return text.replace("\x1b", r"\x1b").replace("\x07", r"\x07").replace("\u202e", r"\u202e")


def plain_rows(number=12):
    return (Row(f"r{row}", text=f"text {row}.") for row in range(number))


def awkward_report(store, text):
    report = scored_report(store, [Row(f"i{text}", f"g{text}", f"t{text}")] * 3, ("baseline", text), (text,))
    views = [
        *report.result.views,
        HeatMap(text, text, [text], [text], [[1.0]]),
        Lines(text, text, text, [1], {text: [1]}),
    ]
    return with_result(report, views=views, notes=[text])


def test_the_page_gives_the_verdict_the_gate_the_numbers_and_the_rows(store):
    report = scored_report(store, plain_rows(), gate={"max_delta_nll": 0.0, "min_delta_nll": -1.0})
    (comparison,) = report.result.comparisons

    page = Page(report.html())

    low, high = comparison.headline.ci95
    for words in (comparison.verdict, f"{low:+.4g} to {high:+.4g}", "Gate not met", "Gate met", "text 11."):
        assert words in page.text
    assert f"{report.result.cells[1].metrics['nll']:.5g}" in page.text
    intervals, by_row, by_position = page.figures
    assert "delta_nll" in intervals and "count" in by_row
    assert {"baseline", "candidate", "position in the row (log scale)"} <= set(by_position)


def test_one_model_is_reported_without_a_comparison(store):
    page = Page(scored_report(store, plain_rows(), ["alone"]).html())

    assert "No comparison was made" in page.text and "perplexity" in page.text
    assert "Comparisons" not in page.text


def test_a_metric_is_given_with_its_own_interval(store):
    metrics = {"solved": 0.5, "ci95": {"solved": [0.25, 0.75]}, "v1.2.solved": 0.1, "v1.2.ci95": {"solved": None}}
    report = with_result(scored_report(store, plain_rows()), cells=[CellResult(None, "s", "complete", metrics, 1, 0)])

    assert "| solved | 0.5 (0.25 to 0.75) |\n| v1.2.solved | 0.1 |" in report.markdown()


def test_a_fleet_is_summed_up_and_none_of_it_is_left_out(store):
    fleet = [f"fleet.{number:02}" for number in range(64)]
    report = scored_report(store, plain_rows(200), ["baseline", *fleet], ("a", "b", "c"))

    page = Page(report.html())

    clear = [each.headline.value for each in report.result.comparisons if each.headline.p_value < 0.05 / 64]
    below, above = sum(value < 0 for value in clear), sum(value > 0 for value in clear)
    assert below != above
    assert f"In 192 comparisons, delta_nll is clearly below zero in {below}, clearly above in {above}," in page.text
    assert all(set(fleet) <= set(figure) for figure in page.figures[3:7])  # each slice's intervals, and the heat map
    assert all(report.markdown().count(f"| {name} |") == 6 for name in fleet)


def test_a_million_rows_give_a_small_page(store):
    html = scored_report(store, plain_rows(1_000_000)).html()

    assert len(html.encode()) < 200_000
    assert "text 999999." in html and "1,000,000 rows" in html


def test_what_weakens_a_result_is_said_at_the_top(store):
    report = scored_report(store, plain_rows())
    dropped = CellResult("third", "s", "dropped", {}, 1, 0, "The loss is NaN")
    seen = replace(report.spec.slices[0], held_out=HeldOut((), 2, "allow", 0, 13))
    result = replace(report.result, cells=[*report.result.cells, dropped])
    report = Report(replace(report.spec, slices=[seen]), result, report.audit, None, report.artifact)

    for top in (report.html().partition("</header>")[0], report.markdown().partition("|")[0]):
        assert "Dropped: third on s. The loss is NaN" in top
        assert "Not held out: s shares 2 rows" in top


def test_every_kind_of_row_is_quoted_and_a_long_one_is_cut(store):
    chat = [{"role": "user", "content": f"turn {turn}"} for turn in range(5)]
    rows = [
        Row("0", text="x" * 1_000_000),
        Row("1", prompt="Why?", completion="Because."),
        Row("2", messages=(*chat, {"role": "assistant", "content": None, "tool_calls": ["look"]})),
        Row("3", tokens=(5, 6, 7, 8), answer_start=3),
        Row("4", moves=("e2e4", "e7e5")),
    ]

    text = Page(scored_report(store, rows).html()).text

    for words in ("999,640 more characters", "Why?", "Because.", "2 earlier messages", "turn 4", '["look"]'):
        assert words in text
    assert "5 6 7\n" in text and "e2e4 e7e5" in text
    assert len(text) < 20_000


def test_token_ids_are_decoded_only_by_a_tokenizer_that_knows_them_all(store):
    from tokenizers import Tokenizer, models

    report = scored_report(store, [Row("0", tokens=(1, 0)), Row("1", tokens=(1, 2))])

    def quotes(tokenizer):
        weights = Weights(add_files(store, {"tokenizer.json": tokenizer.encode()}, kind="files").digest)
        spec = replace(report.spec, models=[replace(report.spec.models[0], weights=weights)])
        return [each.quotes[0].text for each in read_excerpts(store._volume, spec, report.result, quote=True).values()]

    assert quotes(Tokenizer(models.WordLevel({"there": 0, "hello": 1}, "there")).to_str()) == ["hello there", "1 2"]
    assert quotes("not a tokenizer") == ["1 0", "1 2"]


def test_undefined_and_empty_figures_are_drawn_without_complaint(store):
    views = [
        Lines("none", "x", "y", [0, 1], {"a": [None, None]}),
        Lines("empty", "x", "y", [], {}),
        Histogram("zeros", "x", [0, 1], {"a": [0]}),
        Histogram("empty", "x", [], {}),
        HeatMap("none", "z", ["a"], ["b"], [[None]]),
        HeatMap("empty", "z", [], [], []),
        HeatMap("large", "z", ["r" * 500] * 200, ["c" * 500] * 200, [[-1.0, None] * 100] * 200),
        Examples("elsewhere", "no such slice", "z", [10**9], [1.0]),
    ]
    undefined = Comparison("baseline", "candidate", "s", "delta", {"delta": Estimate(None)}, "Not compared.")
    report = with_result(scored_report(store, plain_rows()), views=views, comparisons=[undefined] * 4)

    with warnings.catch_warnings(action="error"):
        page = Page(report.html())

    assert len(page.figures) == 7
    assert "delta is undefined" in page.text and "A dash marks a value below zero" in page.text


def test_the_same_result_gives_the_same_page_whatever_the_users_matplotlibrc(store):
    report = scored_report(store, plain_rows())
    usual = report.html()

    with matplotlib.rc_context({"text.usetex": True, "font.size": 30, "axes.facecolor": "black"}):
        assert report.html() == usual


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text_in_the_page_and_its_figures(store, text):
    with warnings.catch_warnings(action="error"):
        page = Page(awkward_report(store, text).html())

    shown = spelt_out(text)
    assert all(prefix + shown in page.text for prefix in ("id i", "group g", "t", "On "))
    assert "script" not in page.tags and len(page.figures) == 5
    assert not re.search("[\x1b\x07\u202e]", page.text)
    assert all(any(shown[:12] in each for each in figure) for figure in page.figures)


@pytest.mark.parametrize("text", AWKWARD)
def test_users_text_stays_text_in_markdown(store, text):
    markdown = awkward_report(store, text).markdown()

    page = Page(MarkdownIt("commonmark").enable(["table", "strikethrough"]).render(markdown))

    assert page.tags <= {"h3", "p", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert page.text.splitlines().count(spelt_out(text)) == 2  # the note, and the head of its column
    assert not re.search(r"[@$]|#1|:x:|www\.", re.sub(r"(`+).*?\1", "", markdown))  # which GitHub would act on


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_in_a_browser_no_request_leaves_the_page(store, tmp_path):
    server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    address = f"http://127.0.0.1:{server.server_port}/pixel"
    bait = f'<img src="{address}"><script>document.body.append("it " + "ran")</script>'
    html = scored_report(store, [Row("0", text=bait), Row("1", text="plain")]).html()

    def opened(name, text):
        (tmp_path / name).write_text(text)
        return open_in_chromium(tmp_path / name)

    try:
        page, console, asked = opened("report.html", html)
        assert bait in page.text and (console, asked) == ([], set())

        # Should escaping ever fail, the policy holds. Without the policy, this test does see the request.
        unescaped = html.replace("<main>", "<main>" + bait)
        page, console, asked = opened("unescaped.html", unescaped)
        assert console and not asked and "it ran" not in page.text
        page, _, asked = opened("unguarded.html", unescaped.replace("Content-Security-Policy", "none"))
        assert asked == {address} and "it ran" in page.text
    finally:
        server.shutdown()
        server.server_close()
