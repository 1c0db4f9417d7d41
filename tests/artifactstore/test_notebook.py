"""From a real Jupyter kernel."""

import re
from html.parser import HTMLParser
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "notebook.md"
HOSTILE = "<script>alert(1)</script> </iframe> <style>*{color:red}</style> [a](http://b) $c$ &amp;"


@pytest.fixture(autouse=True)
def private_kernel(tmp_path_factory, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR", "HF_HOME"):
        monkeypatch.setenv(name, str(tmp_path_factory.mktemp("jupyter")))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")


class Parsed(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = {}, ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags[tag] = dict(attributes)

    def handle_data(self, data):
        self.text += data


def test_the_manuals_notebook_trains_a_lora_compares_it_from_memory_and_shows_the_report(store):
    from tests.support.tiny_models import save_model

    save_model("EleutherAI/pythia-70m", "gpt_neox")  # a folder of that name comes before the Hub
    train, compare, report = re.findall(r"```ipython\n(.*?)```", PAGE.read_text(), re.DOTALL)
    losses = """
import torch
with torch.no_grad():
    rows = [torch.tensor([[0, *ids]]) for ids in tokenizer(list(sums["test"]["text"])).input_ids]
    loss = lambda: sum(tuned(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in rows) / sum(ids.numel() - 1 for ids in rows)
    with tuned.disable_adapter():
        before = loss()
    print(before, loss(), result.rows.num_rows)
"""  # noqa: E501
    cells = [train, compare, compare.replace("data=", "yes=True, data="), report, losses]
    notebook = new_notebook(cells=[new_code_cell(cell) for cell in cells])

    NotebookClient(notebook, allow_errors=True, timeout=600).execute()

    _, unattended, compared, reported, (printed,) = (cell.outputs for cell in notebook.cells)
    assert "yes=True" in "".join(unattended[-1].traceback)
    assert "Budget" in compared[0].text
    assert "candidate is better than baseline" in Parsed(compared[-1].data["text/html"]).text
    assert "candidate is better" in Parsed(Parsed(reported[-1].data["text/html"]).tags["iframe"]["srcdoc"]).text
    (spec,) = store.ls("spec")
    before, after, rows = map(float, printed.text.split())
    assert [cell.metrics["nll"] for cell in store.result(spec.digest).result.cells] == pytest.approx(
        [before, after], 1e-5
    )
    assert (rows, len(store.ls("checkpoint")), len(store.ls("adapter"))) == (40, 1, 1)
    assert store.spec(spec.digest).spec.slices[0].held_out.overlapping_rows == 0


def test_a_kernel_asks_shows_progress_and_stops_its_guardian_when_interrupted(lab):
    lab.write_recipe(rows=6)
    cell = """from artifactstore import Store
Store().compare("baseline", data="rows.jsonl", evaluator="toy", params={"seconds": 1.5})"""
    manager, kernel = start_new_kernel()
    printed = []

    def run(answer=None, interrupt=False):
        def hear(message):
            printed.append(message["content"].get("text", ""))
            if interrupt and "Evaluating" in printed[-1] and lab.traced() and "interrupted" not in printed:
                printed.append("interrupted")
                manager.interrupt_kernel()

        hooks = {"output_hook": hear, "stdin_hook": lambda question: kernel.input(answer)}
        return kernel.execute_interactive(cell, allow_stdin=True, timeout=120, **hooks)["content"].get("ename")

    try:
        assert (run("no"), lab.traced()) == ("NotApprovedError", [])
        assert run("y", interrupt=True) == "KeyboardInterrupt"
        assert lab.processes("artifactstore.runs") == []
        assert run() is None
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)

    assert "".join(printed).count("Budget") == 2
    assert lab.store.status()[0].state == "finished"


def test_users_text_stays_text_and_no_style_gets_out(lab):
    lab.plugin.write_text(lab.plugin.read_text().replace('f"{model} differs by {mean:g}."', repr(HOSTILE)))
    result = lab.store.eval(lab.approved())

    shown, report = Parsed(result._repr_html_()), Parsed(lab.store.report(result)._repr_html_())

    assert HOSTILE in shown.text
    assert not shown.tags.keys() & {"script", "style", "a", "iframe"}
    assert (list(report.tags), report.text, report.tags["iframe"]["sandbox"]) == (["iframe"], "", "")
    assert report.tags["iframe"]["srcdoc"] == lab.store.report(result).html()
