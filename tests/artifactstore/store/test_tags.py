"""Giving and withdrawing names: no version's number ever means two things."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from artifactstore.store.refs import every_version
from artifactstore.text import timestamp
from manifests.errors import BadInputError
from tests.support.cli import in_this_process as run
from tests.support.harms import flip
from tests.support.stored import add_files


@pytest.fixture
def steps(store):
    return [add_files(store, {"weights": bytes([number])}, name="run") for number in range(3)]


def test_a_tag_is_dated_and_copies_nothing(store, steps):
    blobs, before = sorted(store.root.glob("blobs/*/*")), timestamp()

    tag = json.loads(run("tag", "run@v2", "best", "--json").output)

    assert (tag["version"], tag["digest"]) == (1, steps[1].digest) and before <= tag["date"] <= timestamp()
    assert store.resolve("best") == steps[1] and store.tag("run@v2", "best").version == 1
    assert sorted(store.root.glob("blobs/*/*")) == blobs


def test_a_withdrawn_name_means_nothing_and_its_numbers_keep_their_meaning(store, steps):
    store.tag("run@v1", "best")
    assert json.loads((store.root / "store.json").read_text())["format"] == 1

    assert store.untag("best").withdrawn

    assert json.loads((store.root / "store.json").read_text())["format"] == 2
    assert "was withdrawn on" in run("show", "best").error and "was withdrawn on" in run("untag", "best").error
    assert store.names()[steps[0].digest] == ["run@v1"] and store.ls(name="best") == []
    assert store.gc().blobs == 0 and store.resolve("best@v1") == steps[0]
    assert store.tag("best@v1", "best").ref == "best@v2" and store.names()[steps[0].digest] == ["best", "run@v1"]


def test_racing_tags_and_withdrawals_never_share_a_number(store, steps):
    def race(number):
        given = [store.tag(steps[(number + turn) % 3].digest, "best") for turn in range(4)]
        assert run("untag", "best").code in (0, 2)
        return given

    with ThreadPoolExecutor(6) as pool:
        given = [tag for tags in pool.map(race, range(6)) for tag in tags]

    assert {(tag.version, tag.digest) for tag in given} == set(enumerate(store.history("best"), start=1))


def test_every_version_is_those_since_the_last_withdrawal(store, steps):
    assert [tag.ref for tag in every_version(store._volume, "store:run@*")] == ["run@v1", "run@v2", "run@v3"]
    assert "only one will do here" in run("show", "run@*").error

    store.untag("run")
    with pytest.raises(BadInputError, match="withdrawn"):
        every_version(store._volume, "run@*")
    store.tag("run@v1", "run")

    assert [tag.ref for tag in every_version(store._volume, "run@*")] == ["run@v4"]


@pytest.mark.parametrize(
    ("command", "message"),
    [("untag run@v1", "all its versions"), ("untag other", "Nothing in"), ("tag run a@v1", "cannot be a name")],
)
def test_a_mistake_changes_no_name(store, steps, command, message):
    before = store.names()

    assert message in run(*command.split()).error and store.names() == before


def test_a_damaged_withdrawal_never_brings_the_name_back(store, steps):
    store.untag("run")
    flip(store.root / "names" / "run" / "v3.withdrawn")

    assert run("show", "run").code == 3 and not store.verify().ok
    assert store.repair().verification.ok and "was withdrawn" in run("show", "run").error
