"""Marked strings are planted wherever private things lie, and none may be found in a default push or report."""

import base64
import dataclasses
import io
import json
import os
import re
from contextlib import suppress
from importlib.metadata import distribution
from pathlib import Path

import pyarrow.parquet as pq
import pytest
import zarr
from msgspec.structs import replace

from artifactstore import Store
from artifactstore.runs.compute import Evaluation
from artifactstore.runs.devices import DeviceRequest, choose_devices
from artifactstore.runs.environment import join
from artifactstore.runs.ledger import new_attempt_id
from artifactstore.runs.messages import LaunchArgs
from artifactstore.runs.seal import seal
from artifactstore.runs.supervisor import require_runnable
from artifactstore.specs.registry import load_evaluator
from manifests.result import HeatMap
from tests.support.chess_games import random_games, write_pgn
from tests.support.dataset_repos import write_repo
from tests.support.in_process import write_recipe
from tests.support.slices import write_jsonl
from tests.support.stored import write_tree
from tests.support.tiny_models import save_adapter, save_model, tiny_tokenizer

MARK = "zqxmark"
TO = "hf://lab/results"
TEXTS = [f"The {MARK} river runs past mill {number}." for number in range(4)]
ROWS = [
    {"id": f"r{number}", "group": "high school" if number % 2 else "poet", "prompt": text, "completion": f" {MARK}!"}
    for number, text in enumerate(TEXTS)
]
ON_TEXT = {"matched-nll": {}, "drift": {}, "activations": {}, "marker": {"marker": 7}}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """Under a marked path, among stray files, and with a marked ancestor."""
    folder = tmp_path_factory.mktemp(f"{MARK} models")
    base = save_model(folder / f"{MARK}-base")
    adapter = save_adapter(folder / f"{MARK}-adapter", base)
    assert MARK in (adapter / "adapter_config.json").read_text()
    for each in (base, adapter):
        write_tree(each, {".env": f"KEY={MARK}".encode(), f"{MARK}.log": b"log", ".git/config": MARK.encode()})
    return {"baseline": str(base), "tuned": {"base": "baseline", "adapter": str(adapter)}}


@pytest.fixture
def store(tmp_path, monkeypatch, models):
    (work := tmp_path / f"{MARK} work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("LAB_API_KEY", f"{MARK}-in-the-environment")
    store = Store()
    write_jsonl(f"{MARK}-train.jsonl", [{"text": f"Trained on {MARK}."}])
    data = store.add(f"{MARK}-train.jsonl", facts={"owner": MARK})
    store.add(models["tuned"]["adapter"], parents=[data], facts={"run": f"/home/{MARK}/run", "note": MARK})
    return store


def sealed(store, evaluator, models, rows, **params):
    """All that `eval` does to make a result, in this process, which spares a second torch."""
    document, key = store.prepare(write_recipe(evaluator, models, rows, **params)).document, store.keys.own()
    store.approve(document)
    approved, attempt = require_runnable(store._volume, document, key), new_attempt_id()
    on_cpu = replace(document.spec, limits=replace(document.spec.limits, device="cpu"))
    ledger, _ = join(approved, choose_devices(DeviceRequest(None, 1), on_cpu))
    ledger.attempts.begin(attempt, "cpu")
    args = LaunchArgs(str(store.root), document.digest, approved.approval.digest, key.public.openssh, attempt, "cpu", 0)
    with open(os.devnull, "wb") as events, (evaluation := Evaluation(args, ledger, events.fileno())).inputs:
        evaluation.run()
    ledger.attempts.end(attempt, "done")
    seal(approved, key)
    return store.result(document)


def unpacked(data):
    """The bytes, and whatever they hold in Parquet or in base64, at any depth."""
    yield data
    if data.startswith(b"PAR1"):
        file = pq.ParquetFile(io.BytesIO(data))
        yield from unpacked(repr([file.metadata.metadata, file.read().to_pydict()]).encode())
    for encoded in re.findall(rb"[A-Za-z0-9+/]{80,}={0,2}", data):
        with suppress(ValueError):
            yield from unpacked(base64.b64decode(encoded))


def readable(files):
    """Each file's path with all that can be read out of it."""
    found = {path: b"\n".join([path.encode(), *unpacked(data)]) for path, data in files.items()}
    copy = write_tree(Path(f"copy-{os.urandom(4).hex()}"), {path: files[path] for path in files if ".zarr/" in path})
    for root in copy.rglob("*.zarr"):
        for name, member in zarr.open_group(root, mode="r").members(max_depth=None):
            values = member[...].tolist() if isinstance(member, zarr.Array) else None
            found[f"{root}/{name}"] = repr([dict(member.attrs), values]).encode()
    return found


def marked(files):
    """Those with the mark, as text or as token ids."""
    ids = rb",\s*".join(b"%d" % each for each in tiny_tokenizer().encode(MARK)[:4])
    return [path for path, data in readable(files).items() if re.search(MARK.encode() + b"|" + ids, data)]


def on_the_hub(hub):
    return {path: hub.read("lab/results", path) for path in hub.repos["lab/results"].files}


def reports(store, **options):
    report = store.report("spec.json", **options)
    return {"page": report.html().encode(), "tables": report.markdown().encode()}


def assert_nothing_leaves(store, hub, run):
    run("push", "spec.json", TO)
    assert any(path.endswith("rows.parquet") for path in on_the_hub(hub))
    assert marked(on_the_hub(hub) | reports(store)) == []


def assert_held_back(store, hub, run):
    assert "--with-inputs" in run("push", "spec.json", TO, code=2).stderr
    assert not hub.calls
    assert marked(reports(store)) == []


@pytest.mark.parametrize("evaluator", ON_TEXT)
def test_a_default_push_and_report_hold_no_mark(store, hub, with_xet, models, evaluator):
    result = sealed(store, evaluator, models, ROWS, **ON_TEXT[evaluator]).result

    assert not result.contains_inputs
    assert_nothing_leaves(store, hub, with_xet)
    with_xet("pull", TO, "--store", "reader")
    assert Store("reader").audit("spec.json", [store.keys.own().public.openssh])


def test_nor_do_those_of_chess(store, hub, with_xet):
    games = random_games(3, plies=6)
    source = write_pgn(str(Path(f"{MARK}.pgn").resolve()), games, White=MARK, WhiteElo=1500, BlackElo=1600)
    model = str(save_model(f"{MARK}-chess", tokenizer_size=None, vocab_size=128))
    sealed(store, "chess", {"baseline": model, "other": model}, {"source": source, "group": "Event"})

    assert_nothing_leaves(store, hub, with_xet)
    assert not any(games[0][0].encode() + b" " in data for data in readable(on_the_hub(hub) | reports(store)).values())


@pytest.mark.parametrize("labels", [{}, {"id": "prompt"}])
def test_samples_stay_and_their_scores_go_unless_labelled_by_text(store, hub, with_xet, models, labels):
    source = write_jsonl("prompts.jsonl", [{"prompt": f"{MARK}+{number}"} for number in range(3)])
    drawn = sealed(store, "generate", models, {"source": source} | labels, max_new_tokens=2).artifact
    assert_held_back(store, hub, with_xet)
    with drawn.open("samples.jsonl") as file:
        verdicts = [{key: json.loads(line)[key] for key in ("model", "id", "sample")} for line in file]
    write_jsonl("verdicts.jsonl", [each | {"accepted": True, "feedback": MARK} for each in verdicts])

    sealed(store, "pass-at-k", {}, {"source": drawn.digest, "verdicts": "verdicts.jsonl"})

    (assert_held_back if labels else assert_nothing_leaves)(store, hub, with_xet)


@pytest.mark.parametrize("by", ["subject", "prompt"])
def test_nor_do_those_of_choice_unless_broken_down_by_text(store, hub, with_xet, models, by):
    answers = {"choices": [f"{MARK} yes", f"{MARK} no"], "gold": 0, "subject": "rivers"}
    source = write_jsonl(f"{MARK}.jsonl", [{"prompt": text, **answers} for text in TEXTS])
    sealed(store, "choice", models, {"source": source, "by": by, "shots": {"source": source, "n": 1}})

    (assert_held_back if by == "prompt" else assert_nothing_leaves)(store, hub, with_xet)


def test_nor_do_those_of_a_task(store, hub, with_xet, models):
    answers = {"choices": {"text": [f"{MARK} yes", f"{MARK} no"], "label": ["A", "B"]}, "answerKey": "A"}
    rows = [{"question": text, **answers} for text in TEXTS]
    source = write_repo(Path(MARK).resolve(), {"ARC-Easy": dict.fromkeys(("train", "validation", "test"), rows)})
    sealed(store, "lm-eval", models, {"task": "arc_easy", "source": source})

    assert_nothing_leaves(store, hub, with_xet)


def test_every_evaluator_is_covered():
    shipped = distribution("artstore").entry_points.select(group="artstore.evaluators").names
    assert shipped == {*ON_TEXT, "chess", "choice", "generate", "lm-eval", "pass-at-k"}


@pytest.mark.parametrize(
    ("evaluator", "keys", "params", "holder"),
    [
        ("marker", {"group": "prompt"}, {"marker": 7}, "leakage.parquet"),
        ("marker", {"source": "contexts.jsonl", "id": "text", "cross": "rows.jsonl"}, {"marker": 7}, "result.json"),
        ("activations", {"id": "prompt"}, {}, ".zarr/baseline/s/id"),
        ("activations", {}, {"pool": ["tokens"]}, "token_ids"),
    ],
)
def test_labels_that_are_text_and_token_ids_go_only_when_asked_for(
    store, hub, with_xet, models, evaluator, keys, params, holder
):
    write_jsonl("contexts.jsonl", [{"text": f"{MARK} {who} "} for who in ("poet", "cook")])
    write_jsonl("rows.jsonl", [row | {"prompt": f"{MARK} {row['id']}", "completion": f"{MARK}!"} for row in ROWS])
    assert sealed(store, evaluator, models, {"source": "rows.jsonl"} | keys, **params).result.contains_inputs

    assert_held_back(store, hub, with_xet)

    with_xet("push", "spec.json", TO, "--with-inputs")
    assert any(path.endswith(holder) for path in marked(on_the_hub(hub)))
    if evaluator == "marker":
        assert marked(reports(store, text=True)) == ["page"]


def test_files_that_label_rows_are_named_without_their_folder_and_stay(store, hub, with_xet, models):
    folder = write_tree(Path("notes").resolve(), {f"{name}-{MARK}.txt": b"The river.\nThe mill.\n" for name in "ab"})
    keys = {"source": str(folder), "group": "file", "cross": write_jsonl("probes.jsonl", [{"text": " runs"}])}

    artifact = sealed(store, "marker", models, keys, marker=7).artifact

    assert_held_back(store, hub, with_xet)
    files = readable({entry.path: artifact.open(entry.path).read() for entry in artifact.manifest.files})
    assert f"a-{MARK}.txt".encode() in files["rows.parquet"]
    assert not any(f"{MARK} work".encode() in data for data in files.values())


def test_no_text_hides_labels_that_are_names_too(store, models):
    sealed(store, "marker", models, ROWS, marker=7)

    shown, hidden = (readable(reports(store, text=text))["page"] for text in (None, False))

    assert b"high school" in shown and b"poet" in shown
    assert b"high school" not in hidden and b"poet" not in hidden and b">label 2<" in hidden and b">tuned<" in hidden


def test_what_an_evaluator_says_is_sealed_without_paths(store, hub, with_xet, models, monkeypatch):
    module, path = load_evaluator("matched-nll"), f"/data/{MARK} lab/{MARK}.txt"
    words = {"notes": [f"Read {path} twice."], "views": [HeatMap(f"Of {path}", "size", [path], ["x"], [[1.0]])]}
    plain = module.summarise
    monkeypatch.setattr(module, "summarise", lambda *given: dataclasses.replace(plain(*given), **words))

    assert sealed(store, "matched-nll", models, ROWS).result.notes[0] == "Read … twice."
    assert_nothing_leaves(store, hub, with_xet)
