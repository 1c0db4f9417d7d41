"""`push`, `check` and `pull` need no more of a remote than the protocol, shown with one that lives in memory."""

import subprocess
import sys

import pytest

from artifactstore import Store
from artifactstore.remote.plan import PushPlan
from artifactstore.remote.pull import RemoteIndex, pull
from artifactstore.remote.push import Consent, check, push
from artifactstore.remote.transfer import READ_BACK, NotFoundError, RemoteFile
from manifests.digest import digest_of
from manifests.errors import BadInputError, IntegrityError
from tests.support.stored import contents


class InMemory:
    prefix = "team/"

    def __init__(self, *, public=False):
        self.files, self._public = None, public

    def address(self, version=None):
        return f"memory://team@{version}" if version else "memory://team"

    def head(self):
        if self.files is None:
            raise NotFoundError("There is no such remote")
        return str(len(self.files))

    def is_public(self):
        return self._public

    def create(self):
        self.files = {}
        return self.head()

    def list_files(self, version, folder):
        return list(self.look_up(version, [path for path in self.files if path.startswith(f"{folder}/")]).values())

    def look_up(self, version, paths):
        there = {path: self.files[path] for path in paths if path in self.files}
        return {path: RemoteFile(path, len(data), lambda data=data: [data]) for path, data in there.items()}

    def upload(self, version, uploads):
        self.files = {upload.path: upload.read() for upload in uploads} | self.files
        return self.head()

    def confirm(self, version, uploads, *, deep):
        there = [upload for upload in uploads if upload.path in self.files]
        for upload in there:
            if digest_of(self.files[upload.path]) != upload.digest:
                raise upload.conflict(self.address(), "what was read back")
        return {upload.path: READ_BACK for upload in there}


@pytest.fixture
def plan(store, model):
    """A store, and how to plan a push of its model."""
    return store._volume, lambda: PushPlan.of_refs(store._volume, ["model"], with_inputs=False)


def test_another_kind_of_remote_makes_the_round_trip(plan, model_files):
    remote = InMemory()
    assert not check(*plan, remote)

    receipt = push(*plan, remote, Consent())

    assert check(*plan, remote).commit == receipt.commit
    assert (
        pull(Store("new")._volume, RemoteIndex(remote)).address
        == receipt.address
        == f"memory://team@{len(receipt.files)}"
    )
    assert contents(Store("new").resolve("model")) == model_files


def test_its_failures_name_it_and_not_the_hub(plan):
    with pytest.raises(BadInputError, match="memory://team is public"):
        push(*plan, InMemory(public=True), Consent())
    push(*plan, remote := InMemory(), Consent())
    sound = dict(remote.files)

    for number, path in enumerate(sound):
        remote.files = sound | {path: b"other bytes"}
        with pytest.raises(IntegrityError, match="memory://team") as failure:
            pull(Store(f"new-{number}")._volume, RemoteIndex(remote))
        assert "Hub" not in failure.value.message + failure.value.hint


def test_push_and_pull_load_no_back_end_until_an_address_names_it():
    script = "import sys, artifactstore.remote.pull, artifactstore.remote.push; print(*sys.modules)"

    imported = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"artifactstore.remote.hub", "huggingface_hub", "boto3"} & set(imported)


def test_a_bad_address_makes_no_store(tmp_path):
    with pytest.raises(BadInputError, match="There is no folder"):
        Store(tmp_path / "new", create=False).pull("lab/backup")

    assert not (tmp_path / "new").exists()
