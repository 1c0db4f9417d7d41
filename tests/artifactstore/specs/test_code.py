"""An approval covers all of an evaluator's source, and a chunk's key exactly what computed the chunk."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from artifactstore.specs.code import evaluator_source, with_libraries_of
from artifactstore.specs.libraries import versions
from artifactstore.specs.registry import entry_point
from tests.support.format_1 import EVALUATORS

REPOSITORY = Path(__file__).parents[3]
ON_THE_ENGINE = set(EVALUATORS) - {"pass-at-k"}
PRINT_SOURCES = f"""
import msgspec
from artifactstore.specs.code import evaluator_source
from artifactstore.specs.registry import entry_point
print(msgspec.json.encode({{name: evaluator_source(entry_point(name)) for name in {EVALUATORS}}}).decode())
"""


def source_of(name):
    return evaluator_source(entry_point(name))


@pytest.fixture(scope="module")
def before():
    return {name: source_of(name) for name in EVALUATORS}


def after_editing(*edits):
    """The source of each built-in evaluator, as a copy of artstore with these edits binds it."""
    for package in ("artifactstore", "evaluators", "manifests"):
        shutil.copytree(REPOSITORY / package, package, ignore=shutil.ignore_patterns("__pycache__"))
    for file, old, new in edits:
        text = Path(file).read_text()
        assert old in text
        Path(file).write_text(text.replace(old, new, 1) if old else text + new)
    return json.loads(subprocess.run([sys.executable, "-c", PRINT_SOURCES], capture_output=True, check=True).stdout)


def changed(part, before, after):
    return {name for name, source in before.items() if after[name][part] != getattr(source, part)}


def test_words_figures_statistics_and_planning_need_a_new_approval_and_no_new_chunk(before):
    edits = [
        ("evaluators/verdicts.py", "No clear difference", "Too close to call"),
        ("evaluators/statistics.py", "SIGNIFICANCE / 2", "SIGNIFICANCE / 4"),
        ("evaluators/paired.py", "", "\nMOST_FIGURES = 1\n"),
        ("evaluators/engine/survey.py", "2048", "1024"),
        ("evaluators/engine/forward.py", "", "\n# A remark.\n"),
        ("evaluators/engine/loading.py", "does not fit on", "is too large for"),
    ]

    after = after_editing(*edits)

    approved_anew = after["matched-nll"]["modules"].items() - before["matched-nll"].modules.items()
    assert {name for name, _ in approved_anew} == {file.removesuffix(".py").replace("/", ".") for file, *_ in edits}
    assert changed("computing", before, after) == set()


def test_the_types_of_records_are_in_no_key(before):
    after = after_editing(
        ("manifests/spec.py", "    scale: float", "    dtype: str | None = None\n    scale: float"),
        ("manifests/result.py", "0.05", "0.01"),
    )

    assert changed("computing", before, after) == set()


@pytest.mark.parametrize(
    ("file", "old", "new", "evaluators"),
    [
        ("evaluators/engine/model.py", "", "\ntorch.set_float32_matmul_precision('medium')\n", ON_THE_ENGINE),
        ("artifactstore/token_table.py", 'id=line["id"]', 'id=line["id"].lower()', set(EVALUATORS)),
        ("artifactstore/slices/tokenizer.py", "local_files_only", "use_fast", {"generate", "marker"}),
    ],
)
def test_code_that_computes_is_in_the_key_of_exactly_the_evaluators_that_run_it(before, file, old, new, evaluators):
    after = after_editing((file, old, new))

    assert changed("computing", before, after) == evaluators
    assert changed("modules", before, after) >= evaluators


def test_the_spec_binds_no_other_evaluator():
    modules = source_of("matched-nll").modules

    assert {"evaluators.matched_nll", "evaluators.engine.forward", "evaluators.statistics"} <= modules.keys()
    assert not [name for name in modules if "marker" in name]


def test_only_libraries_that_compute_are_pinned(before):
    libraries = {name: set(source.libraries) for name, source in before.items()}

    assert libraries["matched-nll"] == {"numpy", "peft", "torch", "transformers"}
    assert libraries["chess"] == libraries["matched-nll"] | {"chess"}
    assert "torch" not in libraries["pass-at-k"]


def test_a_loaders_libraries_are_pinned_too():
    loader = "import math, einops\n\ndef build():\n    from flash_attn.ops import rms_norm\n"

    added = set(with_libraries_of(source_of("pass-at-k"), [loader]).libraries) - set(source_of("pass-at-k").libraries)

    assert added == {"einops", "flash_attn"}


@pytest.mark.parametrize(
    ("old", "new", "is_reused"),
    [
        ("differs by", "is off by", True),  # in a helper of `summarise`
        ('["delta_score"] if', '["delta_score", "other"] if', True),  # in `plan`
        ("import numpy as np\n", "import numpy as np  # arrays\n", True),
        ("% 1000 / 1000", "% 999 / 1000", False),  # in a helper of `compute`
        ("seconds: float = 0.0", "seconds: float = 0.0\n    unused: int = 0", False),
        ("import time\n", "import time\nos.environ['SEED'] = '1'\n", False),
    ],
)
def test_an_evaluator_in_one_file_reuses_chunks_unless_its_computing_changed(lab, old, new, is_reused):
    first = lab.approved()
    lab.store.eval(first)
    assert old in lab.plugin.read_text()
    lab.plugin.write_text(lab.plugin.read_text().replace(old, new))
    sys.modules.pop("toy")

    second = lab.approved()
    result = lab.store.eval(second).result

    assert second.digest != first.digest
    assert [cell.reused_chunks for cell in result.cells] == [2 * is_reused] * 2


def test_a_parameter_that_only_the_summary_reads_is_in_no_key_and_never_reaches_compute(lab):
    declared = '    summary_only = ("trouble",)\n    chunk_rows: int'
    lab.plugin.write_text(lab.plugin.read_text().replace("    chunk_rows: int", declared))

    troubled = lab.approved(params={"trouble": "nan"})

    assert lab.store.eval(troubled).result.cells[0].status == "complete"
    assert lab.prepare().spec.cell_keys == troubled.spec.cell_keys != lab.prepare(params={"seconds": 1}).spec.cell_keys


def with_library(lab, monkeypatch, metadata):
    """A library on PYTHONPATH that `compute` imports, with a namespace package inside, as torch has."""
    library = lab.folder / "elsewhere" / "fusion"
    (library / "backends" / "fused").mkdir(parents=True)
    (library / "__init__.py").write_text("SCALE = 1\n")
    (library / "backends" / "fused" / "add.py").write_text("")
    for name, text in metadata.items():
        (library.parent / name).parent.mkdir(exist_ok=True)
        (library.parent / name).write_text(text)
    monkeypatch.syspath_prepend(library.parent)
    monkeypatch.setenv("PYTHONPATH", str(library.parent), prepend=os.pathsep)
    imported = "def compute(chunk, params):\n    import fusion.backends.fused.add\n"
    lab.plugin.write_text(lab.plugin.read_text().replace("def compute(chunk, params):\n", imported))
    return library


def reused(lab, budget):
    return [cell.reused_chunks for cell in lab.store.eval(lab.approved(limits={"budget": budget})).result.cells]


def test_a_library_on_the_path_is_pinned_by_its_version_and_is_no_source(lab, monkeypatch):
    metadata = {
        "fusion-1.dist-info/METADATA": "Name: fusion\nVersion: 1\n",
        "fusion-1.dist-info/RECORD": "fusion,,",
    }
    library = with_library(lab, monkeypatch, metadata)

    source = lab.prepare().spec.evaluator
    assert "fusion" in source.libraries and not [name for name in source.modules if "fusion" in name]
    assert (reused(lab, "1h"), reused(lab, "2h")) == ([0, 0], [2, 2])
    (library.parent / "fusion-1.dist-info" / "METADATA").write_text("Name: fusion\nVersion: 2\n")
    assert reused(lab, "3h") == [0, 0]


def test_a_library_in_a_source_checkout_is_pinned_by_its_files(lab, monkeypatch):
    library = with_library(lab, monkeypatch, {"fusion.egg-info/PKG-INFO": "Name: fusion\nVersion: 1\n"})

    assert "fusion" not in lab.prepare().spec.evaluator.modules
    assert versions(["fusion"])["fusion"].startswith("1 (source ")
    assert (reused(lab, "1h"), reused(lab, "2h")) == ([0, 0], [2, 2])
    (library / "__init__.py").write_text("SCALE = 2\n")
    assert reused(lab, "3h") == [0, 0]


def test_an_uninstalled_package_on_the_path_is_source(lab, monkeypatch):
    with_library(lab, monkeypatch, {})

    assert {"fusion", "fusion.backends.fused.add"} <= lab.prepare().spec.evaluator.modules.keys()


def test_a_library_that_only_the_summary_imports_is_in_no_key(lab):
    imported = "def summarise(finished, params):\n    import scipy\n"
    lab.plugin.write_text(lab.plugin.read_text().replace("def summarise(finished, params):\n", imported))

    assert lab.prepare().spec.evaluator.libraries == ("numpy",)
