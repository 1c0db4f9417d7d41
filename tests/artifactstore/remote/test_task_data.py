"""A task with no `source` gets its dataset repo from the Hub."""

import json
from pathlib import Path

from tests.support.in_process import write_recipe
from tests.support.task_data import write_task_data
from tests.support.tiny_models import save_model


def test_only_the_files_that_the_task_reads_are_fetched_and_the_commit_is_recorded(store, hub, without_xet):
    repo = write_task_data("data") / "cais/mmlu"
    files = {str(file.relative_to(repo)): file.read_bytes() for file in repo.rglob("*") if file.is_file()}
    hub.write("datasets/cais/mmlu", files)
    write_recipe("lm-eval", {"baseline": save_model("model")}, {"task": "mmlu_sociology"})

    without_xet("prepare")

    (bound,) = json.loads(Path("spec.json").read_text())["slices"]
    stored = store.resolve(bound["task"]["data"]["cais/mmlu"])
    # `datasets` also looks at the first configuration.
    assert {each.path.partition("/")[0] for each in stored.manifest.files} == {"README.md", "econometrics", "sociology"}
    assert list(stored.origins) == [f"hf://datasets/cais/mmlu@{hub.repos['datasets/cais/mmlu'].head}"]
    assert stored.digest in store.resolve(bound["artifact"]).parents
