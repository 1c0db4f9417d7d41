"""`artstore report` on results that were really approved, run and sealed."""

import socket
from contextlib import closing
from pathlib import Path

import pytest

from artifactstore.report.report import REPORT_FILE
from manifests.errors import BadInputError
from manifests.rows import Row
from tests.support.cli import artstore, artstore_json
from tests.support.hub.client import Client
from tests.support.hub.server import Hub
from tests.support.keys import key_at
from tests.support.reports import Page, scored_report
from tests.support.stored import blob_path, flip_byte

WITH_EXAMPLES = """
from dataclasses import replace
from manifests.result import Examples

def summarise(finished, params, plain=summarise):
    return replace(plain(finished, params), views=[Examples("Odd rows", "rows", "oddness", [3], [0.125])])
"""


@pytest.fixture
def toy_with_examples(lab):
    lab.plugin.write_text(lab.plugin.read_text() + WITH_EXAMPLES)
    yield


def test_a_sealed_result_becomes_a_page_and_a_table(lab):
    sealed = lab.store.eval(lab.approved(gate={"max_delta_score": -99}))
    verdict = sealed.result.comparisons[0].verdict

    assert artstore("report", "spec.json").stdout == "report.html\n"

    html = Path("report.html").read_text()
    text = Page(html).text
    assert all(words in text for words in (verdict, "Gate not met", "self-approved", sealed.artifact.digest))
    assert all(step.summary in text for step in lab.store.audit("spec.json").steps)
    assert str(lab.folder) not in html and socket.gethostname() not in text.split()
    markdown = artstore("report", "spec.json", "--markdown").stdout
    assert verdict in markdown and "Gate NOT met" in markdown and "| rows | 4 | 4 |" in markdown
    assert artstore_json("report", "spec.json", "-o", "card.md")["result"] == sealed.artifact.digest
    assert Path("card.md").read_text().startswith(markdown)


def test_there_is_no_report_of_a_result_that_is_missing_untrusted_or_damaged(lab, tmp_path_factory):
    document = lab.approved()
    assert "no result yet" in artstore("report", "spec.json", code=2).stderr
    lab.store.eval(document)
    stranger = key_at(tmp_path_factory.mktemp("other") / "key").public.openssh

    assert "--trust does not name" in artstore("report", "spec.json", "--trust", stranger, code=4).stderr
    checkpoint = lab.store.resolve(document.spec.models[0].weights.checkpoint)
    flip_byte(blob_path(lab.store, checkpoint.entry("model.safetensors").digest))
    assert "The audit failed at the inputs" in artstore("report", "spec.json", code=3).stderr
    assert not Path("report.html").exists()


def test_rows_are_quoted_only_when_asked_for_and_not_left_behind_by_a_pull(lab, toy_with_examples, tmp_path_factory):
    lab.store.eval(lab.approved())
    key = lab.store.keys.own().public.openssh

    with closing(Hub()) as hub, closing(Client(hub.environment(tmp_path_factory.mktemp("hf"), xet=False))) as run:
        assert "quotes rows" in run("report", "spec.json", "-o", "quoting.html", "--quote-rows").stderr
        assert not run.json("report", "spec.json", "-o", "plain.html")["quotes_rows"]
        run("report", "spec.json", "--quote-rows", "--no-text", code=2)
        assert not run.json("report", "spec.json", "-o", "withheld.html", "--no-text")["quotes_rows"]
        run("push", "spec.json", "hf://lab/results")
        run("pull", "hf://lab/results", "--store", "reader")
        assert "has not adopted it" in run("report", "spec.json", "--store", "reader", code=4).stderr
        run("report", "spec.json", "--store", "reader", "--trust", key, "-o", "pulled.html", "--quote-rows")

    quoting, withheld, pulled = (
        Page(Path(f"{name}.html").read_text()).text for name in ("quoting", "withheld", "pulled")
    )
    assert "id r3" in quoting and "1 3 0" in quoting and "left out" not in quoting and "not in the store" not in quoting
    assert all("+0.125" in text and "id r3" not in text and "1 3 0" not in text for text in (withheld, pulled))
    assert "Their text was left out" in withheld
    plain = Page(Path("plain.html").read_text()).text
    assert "id r3" in plain and "1 3 0" not in plain and "Their text was left out" in plain
    assert "1 3 0" in lab.store.report("spec.json", text=True).html()
    assert "the slice was not in the store" in pulled and "named but not hashed" in pulled


def test_a_file_that_is_not_a_report_is_refused_before_any_work():
    Path("notes.html").write_text("mine")

    assert "not an earlier report" in artstore("report", "spec.json", "-o", "notes.html", code=2).stderr
    assert "no folder" in artstore("report", "spec.json", "-o", "missing/report.html", code=2).stderr
    assert Path("notes.html").read_text() == "mine"


def test_an_earlier_report_is_replaced_and_keeps_its_permissions(tmp_path):
    file = tmp_path / "report.html"
    REPORT_FILE.write(file, "first")
    file.chmod(0o600)

    REPORT_FILE.write(file, "second")

    assert file.read_text().startswith("second") and file.stat().st_mode & 0o777 == 0o600
    assert list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("edit", ["# My model\n{}", "{}\nMore about it."])
def test_a_report_that_was_edited_is_kept(tmp_path, edit):
    file = tmp_path / "README.md"
    REPORT_FILE.write(file, "tables")
    edited = edit.format(file.read_text())
    file.write_text(edited)

    with pytest.raises(BadInputError, match="not an earlier report"):
        REPORT_FILE.write(file, "new tables")
    assert file.read_text() == edited


def test_saving_says_whether_rows_are_quoted(store):
    report = scored_report(store, [Row("0", text="private"), Row("1", text="private")])

    assert report.save("page.html") and not report.save("card.md")
    assert "private" in Path("page.html").read_text() and "private" not in Path("card.md").read_text()
