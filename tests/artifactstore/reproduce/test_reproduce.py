"""From an author's store through a folder to a reader's, which trusts nobody, with real runs of a user's evaluator."""

import hashlib
from pathlib import Path

import pytest

from artifactstore import Store
from artifactstore.reproduce.rounds import MOST_ROWS_UNASKED
from manifests.errors import BadInputError, IntegrityError, NotApprovedError
from manifests.reproduction import SampledCell
from tests.support.cli import artstore, artstore_json, in_this_process

# The toy's rows go into rows.parquet, which is all that `reproduce` needs. TOY_OFF and TOY_NOISE move its scores.
WITH_ROWS = """

from evaluators.rows_file import RowsFile

exact, without_rows = compute, summarise


def compute(chunk, params):
    table = exact(chunk, params)
    noise = np.random.default_rng().uniform(-1, 1, len(table)) * float(os.environ.get("TOY_NOISE", 0))
    return table.set_column(1, "score", [table["score"].to_numpy() * (1 + noise + float(os.environ.get("TOY_OFF", 0)))])


def summarise(finished, params):
    with RowsFile(finished.folder) as rows:
        for each in finished.cells:
            rows.write(each.cell, pa.concat_tables(each.outputs()))
    return without_rows(finished, params)
"""
LOADER = "def build(config):\n    raise SystemExit\n"


@pytest.fixture
def publish(lab):
    """Runs the recipe as its author, and gives the result's digest with the store of a reader who has pulled it."""
    lab.plugin.write_text(lab.plugin.read_text() + WITH_ROWS)
    author = lab.store.keys.new("author.key").file

    def publish(*, with_inputs=True, edit=str, **recipe):
        file = lab.write_recipe(**{"rows": 40, "params": {"chunk_rows": 5000}} | recipe)
        file.write_text(edit(file.read_text()))
        document = lab.store.prepare(file).document
        lab.store.approve(document, key=author)
        result = lab.store.eval(document, key=author).artifact.digest
        lab.store.push([result], "./shared", key=author, with_inputs=with_inputs)
        (reader := Store("reader")).pull("./shared")
        return result, reader

    return publish


def test_a_reader_reproduces_a_strangers_result_and_a_third_reads_the_statement(lab, publish):
    result, reader = publish()
    lab.store.keys.own()
    command = ("reproduce", result, "--store", "reader", "--rows", 10)
    assert "add --yes" in in_this_process(*command).error and len(lab.traced()) == 2

    done = artstore(*command, "--yes")

    assert "Had 25.0% or more" in done.stdout and "Reproduced. Signed" in done.stdout
    assert len(lab.traced()) > 4 and reader.audit(result).pulled
    reader.push([result], "./onward")
    (third := Store("third")).pull("./onward")
    (found,) = third.audit(result).reproductions
    assert (found.ok, found.trusted, found.key) == (True, False, reader.keys.own().public.openssh)
    keys = ["author.key.pub", found.key]
    assert third.audit(result, keys).steps[-1].status == "ok"
    report = third.report(result, trust=keys)
    assert all("reproduced by 1 key (1 trusted" in text for text in (report.markdown(), report.html()))

    (statement,) = Path("third").glob("specs/*/reproductions/*")
    statement.chmod(0o644)
    statement.write_text(statement.read_text().replace("eyJ", "eyK", 1))
    assert "cannot be read" in third.audit(result, keys).steps[-1].summary and not third.verify().ok
    third.repair(give_up=True)
    assert third.verify().ok and not third.audit(result).reproductions


def test_a_shifted_result_exits_3_and_the_audit_says_so(publish, monkeypatch):
    monkeypatch.setenv("TOY_OFF", "0.01")
    result, reader = publish()
    monkeypatch.delenv("TOY_OFF")

    found = artstore_json("reproduce", result, "--store", "reader", "--yes", code=3)

    assert (found["findings"]["outcome"], found["findings"]["cells"][0]["shift"]) == ("differs", pytest.approx(0.01))
    audit = in_this_process("audit", result, "--store", "reader", "--trust", "author.key.pub", "--trust", found["key"])
    assert "FOUND TO DIFFER" in audit.output and "could not reproduce" in audit.output.splitlines()[-1]
    with pytest.raises(IntegrityError, match="does not reproduce"):
        reader.reproduce(found["run"]).require_passed()
    assert len(reader.audit(result).reproductions) == 1


def test_noisy_rows_are_drawn_again_until_one_per_cent_shows(publish, monkeypatch):
    monkeypatch.setenv("TOY_NOISE", "0.05")
    monkeypatch.setenv("TOY_OFF", "0.01")
    result, reader = publish(rows=3600, models=["baseline"])
    monkeypatch.delenv("TOY_OFF")
    asked = []

    found = reader.reproduce(result, confirm=asked.append)

    first, second = (each.document.spec for each in asked)
    assert found.findings.outcome == "differs" and 1000 < found.findings.cells[0].drawn <= MOST_ROWS_UNASKED
    assert second.limits.budget < first.limits.budget and not set(first.cell_keys) & set(second.cell_keys)


def test_a_strangers_loader_is_shown_and_needs_its_hash(lab, publish):
    Path("own.py").write_text(LOADER)
    table = 'candidate = { source = "candidate", loader = "own.py:build" }'
    result, reader = publish(edit=lambda text: text.replace('candidate = "candidate"', table))
    digits = hashlib.sha256(LOADER.encode()).hexdigest()

    refused = in_this_process("reproduce", result, "--store", "reader", "--yes", "--allow-loader", digits[:12])

    assert (
        refused.code == 4 and "|     raise SystemExit" in refused.error and f"--allow-loader {digits}" in refused.error
    )
    assert len(reader.ls("spec")) == 1
    reader.keys.separate = True
    with pytest.raises(NotApprovedError, match="two people") as stopped:
        reader.reproduce(result, allow_loader=digits, yes=True)
    assert "then run `artstore reproduce " in stopped.value.hint


def test_a_readers_own_copies_are_enough(publish):
    result, reader = publish(with_inputs=False, slices_rows={"source": "rows.jsonl", "sample": 20, "seed": 3})
    files = [Path("rows.jsonl"), Path("candidate/model.safetensors")]

    with pytest.raises(BadInputError, match="lacks inputs") as missing:
        reader.reproduce(result, yes=True)
    assert all(hashlib.sha256(file.read_bytes()).hexdigest() in missing.value.message for file in files)

    for source in ("baseline", "candidate", files[0].rename("mine.jsonl")):
        reader.add(source)
    assert reader.reproduce(result, yes=True).findings.outcome == "reproduced"


def test_a_pruned_model_is_asked_for_and_may_be_added_again(lab, publish):
    result, _ = publish(with_inputs=False)
    lab.store.prune(lab.store.add("candidate").digest)

    with pytest.raises(BadInputError, match=r"model candidate .* was pruned, and needs:"):
        lab.store.reproduce(result, yes=True, key="author.key")

    lab.store.add("candidate")
    assert lab.store.reproduce(result, yes=True, key="author.key").findings.outcome == "reproduced"


def test_the_share_that_is_caught_is_that_of_draws_without_replacement():
    from scipy.stats import hypergeom

    for rows, drawn in ((40, 10), (5000, 100), (10**6, 300), (7, 6)):
        altered = round(SampledCell("m", "s", rows, drawn, 0, 0.0).share_caught * rows)

        assert hypergeom.pmf(0, rows, altered, drawn) <= 0.05 < hypergeom.pmf(0, rows, altered - 1, drawn)
