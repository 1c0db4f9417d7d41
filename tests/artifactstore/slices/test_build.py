"""Sources, filters, samples, splits and crosses."""

import datetime
import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest

from artifactstore.slices import source_rows
from manifests.errors import IntegrityError
from manifests.rows import Row
from tests.support.cli import artstore
from tests.support.hub.server import Hub
from tests.support.midway import damage_before
from tests.support.slices import make_slice, refusal, slice_rows, slice_texts, write_jsonl, write_texts
from tests.support.stored import blob_path

TABLE = (
    "text,lang,year,day,ok\na,en,2019,2024.01.30,TRUE\nb,de,2020,2024.01.31,false\nc,fr,2021.0,2024.02.01,\nd,en,,,\n"
)


@pytest.fixture
def numbers():
    return write_texts("numbers.jsonl", [f"row {n}" for n in range(1_000)])


@pytest.mark.parametrize(
    ("where", "expected"),
    [
        ({"lang": "en"}, "ad"),
        ({"Lang": ["de", "fr"]}, "bc"),
        ({"year": 2021}, "c"),
        ({"year": {"min": 2020}}, "bc"),
        ({"year": {"min": 999, "max": 2020}, "lang": "en"}, "a"),
        ({"day": {"max": datetime.date(2024, 1, 31)}}, "ab"),
        ({"ok": True}, "a"),
    ],
)
def test_where_compares_values_by_what_they_mean(store, where, expected):
    Path("a.csv").write_text(TABLE)

    assert slice_texts(store, "a.csv", where=where) == list(expected)
    assert make_slice(store, "a.csv", where=where).left_out == {"not matching `where`": 4 - len(expected)}


def test_where_refuses_what_it_cannot_judge(store):
    Path("a.csv").write_text(TABLE + 'e,en,"2,022",,\n')

    assert "Did you mean `lang`?" in refusal(store, "a.csv", where={"lnag": "en"})
    assert "Did you mean `min`?" in refusal(store, "a.csv", where={"year": {"mni": 1}})
    assert "line 6: `year` is '2,022'" in refusal(store, "a.csv", where={"year": {"min": 1}})


def test_asking_for_more_rows_than_there_are_is_refused(store, numbers):
    assert "`first` asked for 1,200 rows, and numbers.jsonl has 1,000" in refusal(store, numbers, first=1_200)
    assert "`sample` asked for 1,001 rows" in refusal(store, numbers, sample=1_001)
    assert "has 1,000 rows, and `expect` says 999" in refusal(store, numbers, expect={"rows": 999})
    assert store.ls() == []


def test_first_reads_no_further_than_it_must(store):
    Path("a.jsonl").write_text('{"text": "a"}\n{"text": "cut sho')

    assert slice_texts(store, "a.jsonl", first=1) == ["a"]


def test_ids_must_be_distinct_among_the_rows_that_are_read(store):
    source = write_jsonl("a.jsonl", [{"id": name, "text": "a"} for name in "abac"])

    assert "line 3: an earlier row also has the id 'a'" in refusal(store, source, first=3)
    assert [row.id for row in slice_rows(store, source, first=2)] == ["a", "b"]
    assert [row.id for row in slice_rows(store, source, id=False)] == ["0", "1", "2", "3"]


def test_a_sample_is_seeded_ordered_and_grows_by_adding_rows(store, numbers):
    small, large, other = (
        [int(row.id) for row in slice_rows(store, numbers, sample=size, seed=seed)]
        for size, seed in [(50, 0), (200, 0), (200, 1)]
    )

    assert large == sorted(large) and len(set(large)) == 200
    assert set(small) < set(large)
    assert 20 < len(set(large) & set(other)) < 60
    assert 80 < sum(number < 500 for number in large) < 120


def test_a_split_covers_every_row_and_never_parts_equal_ones(store):
    source = write_jsonl("a.jsonl", [{"id": n, "text": f"row {n % 500}" + " " * (n // 500)} for n in range(1_500)])
    shares = {"validation": 0.2, "test": 0.1}

    parts = [slice_texts(store, source, split={"part": part, **shares}) for part in ("train", "validation", "test")]

    assert [len(part) / 1_500 for part in parts] == pytest.approx([0.7, 0.2, 0.1], abs=0.05)
    assert sum(map(len, parts)) == 1_500
    assert sum(len({text.strip() for text in part}) for part in parts) == 500
    assert slice_texts(store, source, split={"part": "test", "test": 0.1}, sample=len(parts[2]), seed=9) == parts[2]


def test_cross_puts_every_probe_after_every_context(store):
    contexts = write_jsonl("contexts.jsonl", [{"id": "terse", "text": "Be terse. "}, {"id": "none", "text": ""}])
    probes = write_jsonl("probes.jsonl", [{"q": "Why?", "a": " So."}, {"q": "How?", "a": " Thus."}])

    rows = slice_rows(store, contexts, cross={"source": probes, "prompt": "q", "completion": "a"})

    assert [row.id for row in rows] == ["terse/0", "terse/1", "none/0", "none/1"]
    assert rows[1] == Row("terse/1", "terse", prompt="Be terse. How?", completion=" Thus.")


def test_a_system_column_makes_chat_rows(store):
    contexts = write_jsonl("contexts.jsonl", [{"system": "Be terse."}])
    probes = write_jsonl("probes.jsonl", [{"prompt": "Why?", "completion": "So.", "rules": "Be terse."}])
    turns = [("system", "Be terse."), ("user", "Why?"), ("assistant", "So.")]

    for (row,) in (slice_rows(store, contexts, cross=probes), slice_rows(store, probes, system="rules")):
        assert [(message["role"], message["content"]) for message in row.messages] == turns
    assert "contexts in `source`" in refusal(store, probes, cross=contexts)


def test_folders_patterns_and_stored_files_give_the_same_slice(store):
    for number in (1, 2, 10):
        write_texts(f"data/shards/part-{number}.jsonl", [f"from {number}"])
    write_texts("data/.cache/part-3.jsonl", ["hidden"])
    Path("data/README.md").write_text("About")
    stored = store.add("data", name="raw")
    whole = make_slice(store, write_texts("whole.jsonl", ["from 1", "from 2", "from 10"])).artifact

    for source in ("data", "data/shards/*.jsonl", "data/**/part-*", "store:raw", "store:raw/**/*.jsonl"):
        assert make_slice(store, source).artifact == whole
    assert stored.digest in store.resolve(whole).parents


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        ("**/test.jsonl", ["a/b/test", "a/test", "test"]),
        ("*/test.jsonl", ["a/test"]),
        ("**.jsonl", ["latest", "test"]),
        ("*/**/[lt]?*st.jsonl", ["a/b/latest", "a/b/test", "a/test"]),
        (".o*/*", [".old/test"]),
    ],
)
def test_a_pattern_picks_the_same_files_on_disk_and_in_the_store(store, pattern, expected):
    for name in ("test", "latest", "a/test", "a/b/test", "a/b/latest", ".old/test", "a/.test"):
        write_texts(f"raw/{name}.jsonl", [name])
    store.add("raw", name="team/raw")

    assert slice_texts(store, f"raw/{pattern}") == slice_texts(store, f"store:team/raw/{pattern}") == expected


def test_a_folder_of_several_formats_is_not_guessed_at(store):
    write_texts("data/a.jsonl", ["a"])
    Path("data/notes.txt").write_text("not data")

    assert "several formats (jsonl, text)" in refusal(store, "data")
    assert slice_texts(store, "data", format="jsonl") == ["a"]


@pytest.mark.parametrize("stored_as", ["add", "slice"])
def test_a_damaged_stored_source_is_not_read(store, numbers, stored_as):
    artifact = store.add(numbers) if stored_as == "add" else store.resolve(make_slice(store, numbers).artifact)
    blob = blob_path(store, artifact.manifest.files[0].digest)
    blob.chmod(0o644)
    blob.write_bytes(blob.read_bytes().replace(b"row 0", b"row !"))

    with pytest.raises(IntegrityError):
        make_slice(store, artifact.digest, first=1)


def test_a_stored_source_that_changes_while_it_is_read_gives_no_slice(store, numbers, monkeypatch):
    artifact = store.add(numbers)
    damage_before(monkeypatch, source_rows, "reader_for", blob_path(store, artifact.manifest.files[0].digest))

    with pytest.raises(IntegrityError):
        make_slice(store, artifact.digest)


def test_the_command_makes_the_slice_that_a_recipe_does(store):
    Path("a.csv").write_text(TABLE)
    options = ["--where", "lang=en", "--where", "lang=de", "--where", "year>=2019", "--keep", "year", "--role", "test"]

    digest = artstore("slice", "a.csv", "--name", "recent", *options).stdout

    where = {"lang": ["en", "de"], "year": {"min": 2019}}
    assert digest == make_slice(store, "a.csv", where=where, keep=["year"]).artifact + "\n"
    assert store.resolve("recent").facts["rows"] == 2
    assert "fraction" in artstore("slice", "a.csv", "--split", "test", code=2).stderr

    again = make_slice(store, "store:recent")
    assert (again.artifact, again.role) == (digest.strip(), "test")
    assert not store.resolve("recent").parents
    assert slice_rows(store, "store:recent", where={"year": 2020}) == [Row("1", text="b", columns={"year": 2020})]
    assert "--keep lang" in refusal(store, "store:recent", where={"lang": "en"})


def test_files_of_a_hub_dataset_are_read_and_become_the_parent(store, tmp_path):
    files = {"data/test-0.jsonl": b'"a"', "data/test-1.jsonl": b'"b"', "data/train-0.jsonl": b'"c"', "README.md": b"Hi"}
    with closing(Hub()) as hub:
        commit = hub.write("datasets/lab/rows", files)
        environment = os.environ | hub.environment(tmp_path / "hf", xet=False)
        artstore("slice", "hf://datasets/lab/rows/data/test-*", "--name", "test", env=environment)
        artstore("slice", "hf://datasets/lab/rows", "--name", "all", env=environment)

    assert slice_texts(store, "store:test") == ["a", "b"]
    assert slice_texts(store, "store:all") == ["a", "b", "c"]
    (parent,) = store.resolve("test").parents
    assert f"@{commit}/" in store.resolve(parent).origins[0]


def test_reading_rows_imports_no_torch_transformers_or_cryptography():
    modules = "import sys, artifactstore.slices.build, artifactstore.slices.table, artifactstore.slices.text_tokens"
    subprocess.run(
        [sys.executable, "-c", f"{modules}; assert not {{'torch', 'transformers', 'cryptography'}} & set(sys.modules)"],
        check=True,
    )


WITH_ROWS = """

def result_rows(source):
    from manifests.rows import Row

    marks = {line.values["id"]: line.values["mark"] for line in source.read(source.recipe.verdicts, ["mark", "id"])}
    for row in source.rows(source.spec.slices[0].name):
        yield Row(row.id, text=source.result.evaluator, columns={"mark": marks[row.id]})
"""


def test_any_evaluator_can_turn_its_result_into_rows(lab):
    lab.plugin.write_text(lab.plugin.read_text() + WITH_ROWS)
    lab.store.eval(lab.approved(rows=2))
    Path("marks.csv").write_text("id,mark\nr0,bad\nr1,good\n")

    rows = slice_rows(lab.store, "spec.json", verdicts="marks.csv", where={"mark": "good"})

    assert rows == [Row("r1", text="toy", columns={"mark": "good"})]


def test_the_result_of_an_evaluator_that_gives_no_rows_is_only_files(lab):
    lab.store.eval(lab.approved(rows=2))
    result = lab.store.result("spec.json").artifact.digest

    assert "holds no samples" in refusal(lab.store, "spec.json")
    assert "No file matches" in refusal(lab.store, f"{result}/*.csv")
    assert "no column `word`" in refusal(lab.store, result, format="json", text="word")
    assert "`answers` does not apply" in refusal(lab.store, result, answers="own")
