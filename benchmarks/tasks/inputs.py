"""Dataset repos for lm-eval's tasks, made from the public data, and the recipes and commands that run on them.

Each lies in a folder with the repo's name, so that lm-eval reads the same files when it is started beside them.
"""

import json
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.harness import Timing, data_file, timed
from evaluators.harness.catalogue import Catalogue, tasks_folder
from tests.support.dataset_repos import write_repo

SUBJECTS = ("abstract_algebra", "high_school_geography", "marketing")
BLIMP = "anaphor_gender_agreement"

Keys = Mapping[str, Any]  # of a slice
Samples = dict[str, list[dict[str, Any]]]  # by document, lm-eval's line for each filter


def write_repos(folder: Path) -> Path:
    arc = {split: _rows(f"benchmarks/arc/arc_easy_{split}") for split in ("validation", "test")}
    hellaswag = list(map(_as_hellaswag, _rows("benchmarks/hellaswag/validation_olmes1000")))
    winogrande = _rows("benchmarks/winogrande/validation")
    gsm8k = {"train": _rows("benchmarks/gsm8k/train_first1000"), "test": _rows("text/gsm8k_test")}
    repos = {
        "allenai/ai2_arc": {"ARC-Easy": arc | {"train": arc["validation"]}},
        "Rowan/hellaswag": {"default": {"train": hellaswag[:10], "validation": hellaswag}},
        "allenai/winogrande": {"winogrande_xl": {"train": winogrande[:10], "validation": winogrande}},
        "truthfulqa/truthful_qa": {"multiple_choice": {"validation": _rows("benchmarks/truthfulqa/validation")}},
        "nyu-mll/blimp": {BLIMP: {"train": _rows(f"benchmarks/blimp/{BLIMP}")}},
        "cais/mmlu": _mmlu(),
        "openai/gsm8k": {"main": gsm8k},
    }
    for name, configurations in repos.items():
        write_repo(folder / name, configurations)
    return folder


def _rows(name: str) -> list[dict[str, Any]]:
    with data_file(f"{name}.jsonl").open(encoding="utf-8") as lines:
        return list(map(json.loads, lines))


def _as_hellaswag(row: Mapping[str, Any]) -> dict[str, Any]:
    """The copy has been through the task's own preprocessing, which joins these again."""
    label, _, context = row["query"].partition(": ")
    start, _, last = context.rpartition(". ")
    return {
        "activity_label": label,
        "ctx_a": f"{start}.",
        "ctx_b": last,
        "endings": row["choices"],
        "label": str(row["gold"]),
    }


def _mmlu() -> dict[str, dict[str, Any]]:
    """Each subject that has no data here gets geography's five shortest questions as shots, and another of its own."""
    real = {name: {split: _rows(f"benchmarks/mmlu/{name}_{split}") for split in ("dev", "test")} for name in SUBJECTS}
    names = sorted(each["dataset_name"] for each in Catalogue(tasks_folder()).select("mmlu").tasks.values())
    short = sorted(real["high_school_geography"]["test"], key=lambda row: len(str(row)))
    return {name: real.get(name) or {"dev": short[:5], "test": [short[5 + n]]} for n, name in enumerate(names)}


def write_recipe(folder: Path, data: Path, models: Sequence[Path], slices: Sequence[Keys], **params: Any) -> Path:
    """A slice is named after its task."""
    catalogue, tables = Catalogue(tasks_folder()), {"models": {f"model{n}": each for n, each in enumerate(models)}}
    for keys in slices:
        (repo,) = {each["dataset_path"] for each in catalogue.select(keys["task"]).tasks.values()}
        tables[f"slices.{keys['task']}"] = {**keys, "source": data / repo}
    lines = ['evaluator = "lm-eval"']
    for title, table in (tables | {"params": params, "limits": {"budget": "3h"}}).items():
        lines += [f"[{title}]", *(f"{key} = {json.dumps(value, default=str)}" for key, value in table.items())]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "artstore.toml").write_text("\n".join([*lines, ""]))
    return folder / "artstore.toml"


def peer_settings(data: Path) -> dict[str, Any]:
    """lm-eval is the one that is installed beside artstore, since both must have the same tasks."""
    return {"cwd": data, "env": {"HF_HUB_OFFLINE": "1", "HF_DATASETS_CACHE": str(data.parent / "peer-cache")}}


def lm_eval_command(data: Path, model: Path, output: Path, *options: object) -> tuple[Timing, Samples, dict[str, Any]]:
    """With each document's lines, and the results."""
    timing = timed(
        *(sys.executable, "-m", "lm_eval", "--model", "hf", "--model_args", f"pretrained={model},dtype=float32"),
        *("--device", "cpu", "--log_samples", "--output_path", output, *options),
        **peer_settings(data),
    )
    samples: Samples = {}
    for file in output.rglob("samples_*.jsonl"):
        task = file.stem.removeprefix("samples_").rpartition("_")[0]
        with file.open(encoding="utf-8") as lines:
            for sample in map(json.loads, lines):
                samples.setdefault(f"{task}/{sample['doc_id']}", []).append(sample)
    (results,) = output.rglob("results_*.json")
    return timing, samples, json.loads(results.read_text())["results"]
