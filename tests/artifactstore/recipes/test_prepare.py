"""A recipe becomes the same spec anywhere, and its mistakes are named by line."""

import shutil

import pytest

from artifactstore import Store
from manifests.errors import BadInputError
from tests.support.cli import artstore


def test_the_same_inputs_give_the_same_spec_anywhere(lab, tmp_path_factory):
    here = lab.prepare()
    elsewhere = shutil.copytree(lab.folder, tmp_path_factory.mktemp("far") / "away", ignore=lambda *_: [".artstore"])

    assert Store(elsewhere / ".artstore").prepare(elsewhere / "artstore.toml").document.digest == here.digest
    assert str(lab.folder).encode() not in here.data


def test_a_recipe_saved_on_windows_gives_the_same_spec(lab):
    clean, recipe = lab.prepare(), lab.folder / "artstore.toml"
    recipe.write_bytes(b"\xef\xbb\xbf" + recipe.read_bytes().replace(b"\n", b"\r\n"))

    assert lab.store.prepare().document.digest == clean.digest


def test_prepare_says_what_changed(lab):
    lab.prepare()
    lab.write_recipe(models=("baseline", "candidate", "third"), limits={"budget": "10m"})

    said = artstore("prepare").stdout

    assert "limits.budget: 3600 -> 600" in said
    assert "models.third: added" in said
    assert "unchanged" in artstore("prepare").stdout


def test_the_baseline_is_the_model_of_that_name_or_else_the_first(lab):
    assert lab.prepare(models=("new", "baseline")).spec.baseline == "baseline"
    assert lab.prepare(models=("old", "new")).spec.baseline == "old"


@pytest.mark.parametrize("text", ['{"openapi": "3.1"}', '{"evaluator": "mine", "format": 1}', 'Notes on "evaluator"'])
def test_a_file_that_is_not_a_spec_is_not_replaced(lab, text):
    (lab.folder / "spec.json").write_text(text)

    with pytest.raises(BadInputError, match="in the way"):
        lab.prepare()

    assert (lab.folder / "spec.json").read_text() == text


@pytest.mark.parametrize("depth", [100, 900, 5_000])
def test_deep_nesting_in_any_file_is_bad_input(lab, depth):
    document, recipe = lab.prepare(), (lab.folder / "artstore.toml").read_text()
    lists = "[" * depth + "]" * depth
    tables = '{"a":' * depth + "1" + "}" * depth
    files = [
        ("artstore.toml", f"{recipe}[params]\nx = {lists}", lab.store.prepare),
        ("artstore.toml", f"{recipe}[params]\n{'a.' * depth}a = 1", lab.store.prepare),
        ("baseline/config.json", tables, lab.store.prepare),
        (
            "spec.json",
            document.data.decode().replace('"params":{', f'"params":{{"x":{lists},'),
            lambda: lab.store.spec("spec.json"),
        ),
    ]
    for name, text, read in files:
        before = (lab.folder / name).read_text()
        (lab.folder / name).write_text(text)
        with pytest.raises(BadInputError, match=r"nested too deeply|recursion"):
            read()
        (lab.folder / name).write_text(before)


@pytest.mark.parametrize(
    ("addition", "message", "hint"),
    [
        ('[limits]\nbudgte = "1h"', "line 8: limits.budgte: unknown key", "`budget`"),
        ("[limits]\nbudget = 600", "line 8: limits.budget: expected text in quotes", "artstore init"),
        ('[limits]\nbudget = "soon"', 'line 8: limits.budget: "soon" is not a duration', '"10m"'),
        ('[limits]\ndevice = "tpu"', "line 8: limits.device", "any, cpu, cuda"),
        ("[limits]\nmax_dropped = 2", "line 8: limits.max_dropped", "Lower"),
        ("[Params]", "line 7: Params: unknown key", "`params`"),
        ("[params]\nchunk_row = 1", "line 8: params.chunk_row", "`chunk_rows`"),
        ("[params]\nseconds = nan", "no exact JSON form", "finite"),
        ('[gate.rows]\nmax_score = "0.3"', "line 8: gate.rows.max_score: expected a number", "without quotes"),
        ('[gate.rows]\nrequire = "any"', "line 8: gate.rows.require", "directly under [gate]"),
        ("[gate.v1.2]\nmax_score = 0", "line 7: gate.v1.2", "Quote a name"),
        ("[gate]\nmax_delta_scor = 0", "line 8: gate.max_delta_scor", "`max_delta_score`"),
        ("frist = 2", "line 7: slices.rows.frist", "`first`"),
        ("expect = { row = 4 }", "line 7: slices.rows.expect.row", "`rows`"),
        ("expect = { targets = 7 }", "has 8 targets, and `expect` says 7", ""),
        ('[models.half]\nsource = "baseline"\ndtype = "float16"', "`dtype` would have no effect", "Remove"),
        ("first = 1200", "asked for 1,200.* has 4", ""),
        ('[slices."../up"]\nsource = "rows.jsonl"', "cannot be a slice's name", "letters"),
        ("[limits", "not valid TOML.*line 7", ""),
    ],
)
def test_a_mistake_is_named_with_its_line_and_the_way_out(lab, addition, message, hint):
    recipe = lab.write_recipe()
    recipe.write_text(recipe.read_text() + addition + "\n")

    with pytest.raises(BadInputError, match=message) as refusal:
        lab.store.prepare()

    assert hint in refusal.value.hint


def test_a_syntax_error_in_what_the_evaluator_imports_later_is_refused_now(lab):
    lab.plugin.with_name("toy_helper.py").write_text("\nFACTOR = (\n")
    lab.plugin.write_text(lab.plugin.read_text() + "\n\ndef later():\n    import toy_helper\n")

    with pytest.raises(BadInputError, match=r"toy_helper\.py, line 2"):
        lab.prepare()
