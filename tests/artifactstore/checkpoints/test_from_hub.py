import os
import subprocess
import sys
from contextlib import closing

import msgspec

from manifests.spec import Model
from tests.support.binding import bind_one
from tests.support.hub.server import Hub
from tests.support.weights import write_checkpoint

BIND = """
import msgspec, pathlib
from artifactstore import Store
from artifactstore.checkpoints.bind import bind_models
(model,) = bind_models(Store("fetched"), {"model": "hf://lab/model"}, pathlib.Path(), {})
print(msgspec.json.encode(model).decode())
"""


def test_the_hub_gives_the_same_model_as_a_folder_and_is_asked_for_no_other_large_file(store, tmp_path):
    files = {file.name: file.read_bytes() for file in write_checkpoint("model").iterdir()}
    others = {name: name.encode() * 100 for name in ("pytorch_model.bin", "optimizer.pt", "onnx/model.onnx")}

    with closing(Hub()) as hub:
        hub.write("lab/model", files | others | {"README.md": b"A model"})
        environment = os.environ | hub.environment(tmp_path / "home", xet=False)
        printed = subprocess.check_output([sys.executable, "-c", BIND], env=environment)

    assert msgspec.json.decode(printed, type=Model) == bind_one(store, "model")
    assert hub.calls["download"] == 1
