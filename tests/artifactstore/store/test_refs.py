"""Names and their histories, digests and their prefixes, and the refs that mean specs."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from artifactstore.results.find import artifact_or_result
from artifactstore.store import names
from artifactstore.store.specs import SpecPaths, load_spec
from manifests.digest import short, to_hex
from manifests.errors import BadInputError, IntegrityError
from tests.support.stored import add_files, flip_byte, publish_result, store_spec, write_tree


@pytest.fixture
def versions(store):
    return [add_files(store, {"weights": bytes([number])}, name="best") for number in range(2)]


def test_a_name_means_its_newest_version_and_a_version_never_moves(store, versions):
    for number in (0, 0):
        add_files(store, {"weights": bytes([number])}, name="best")

    assert store.history("best") == [versions[number].digest for number in (0, 1, 0)]
    assert (store.resolve("best"), store.resolve("best@v2")) == (versions[0], versions[1])
    with pytest.raises(BadInputError, match="no version 4"):
        store.resolve("best@v4")


def test_a_name_never_falls_back_to_an_older_version(store, versions):
    store.rm("best")
    with pytest.raises(BadInputError, match="was removed") as refusal:
        store.resolve("best")
    assert "best@v1" in refusal.value.hint


def test_writers_of_one_name_each_get_a_version(store):
    with ThreadPoolExecutor(8) as pool:
        added = list(pool.map(lambda number: add_files(store, {"w": bytes([number])}, name="best"), range(8)))
    assert set(store.history("best")) == {artifact.digest for artifact in added}


def test_names_stay_apart_on_a_case_blind_disk(store):
    for name in ("best", "Best", "team/best"):
        add_files(store, {"file": name.encode()}, name=name)

    assert len({folder.name.lower() for folder in (store.root / "names").iterdir()}) == 3
    assert names.all_names(store._volume) == ["Best", "best", "team/best"]
    assert store.ls(name="team/*") == [store.resolve("team/best")]


@pytest.mark.parametrize("name", ["", "..", "../up", "-n", "a b", "a@v1", "a\n", "sha256:a", "0123456789ab", "a" * 81])
def test_a_bad_name_is_refused_before_anything_is_stored(store, name):
    with pytest.raises(BadInputError, match="cannot be a name"):
        add_files(store, {"file": b""}, name=name)
    assert store.ls() == []


def test_a_history_from_elsewhere_is_adopted_only_where_it_contradicts_nothing(store, versions):
    first, second = (artifact.digest for artifact in versions)

    def adopt(name, digests):
        return names.adopt(store._volume, [names.Tag(name, *version) for version in enumerate(digests, start=1)])

    assert adopt("new", [second, first])
    assert adopt("best", [first, second, first])
    assert not adopt("new", [first, second, first])
    assert (store.history("new"), store.history("best")) == ([second, first], [first, second, first])


def test_a_mistyped_name_is_no_digest(store):
    other = add_files(store, {"file": b"precious"})
    name = to_hex(other.digest)[:7]
    add_files(store, {"file": b"old"}, name=f"{name[:2]}b")

    for ref in (name[:1], name[:2].upper(), name, f"sha256:{name}"):
        with pytest.raises(BadInputError, match="Nothing in the store") as refusal:
            store.rm(ref)
    assert "at least 8 digits" in refusal.value.hint
    assert len(store.ls()) == 2


def test_a_prefix_must_match_exactly_one_digest(store):
    digits = to_hex(add_files(store, {"file": b"one"}).digest)

    for ref in (digits, f"sha256:{digits[:8]}", digits[:8].upper()):
        assert to_hex(store.resolve(ref).digest) == digits
    shutil.copytree(store.root / "artifacts" / digits, store.root / "artifacts" / digits[:8].ljust(64, "0"))
    with pytest.raises(BadInputError, match="is the start of 2"):
        store.resolve(digits[:8])
    for ref in ("", "sha256:", "0" * 64, "../store.json"):
        with pytest.raises(BadInputError, match="Nothing in the store"):
            store.resolve(ref)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_spec_is_found_by_file_prefix_or_result(store, versions, encoding):
    document = store_spec(store, versions[0])
    Path("spec.json").write_text(json.dumps(json.loads(document.data), indent=4), encoding, newline="\r\n")
    with pytest.raises(BadInputError, match="no result yet"):
        artifact_or_result(store._volume, "spec.json")
    result = publish_result(store, document, write_tree("result", {"result.json": b"{}"}))

    for ref in ("spec.json", short(document.digest), short(result.digest)):
        assert (store.spec(ref), artifact_or_result(store._volume, ref)) == (document, result)
    with pytest.raises(BadInputError, match="neither a spec"):
        store.spec("best")


@pytest.mark.parametrize(
    "data", [b"", b"[]", b'{"format": 1}', "{}".encode("utf-16"), pytest.param(b'{"a":' * 100_000, id="deep")]
)
def test_a_file_that_is_no_spec_is_bad_input(store, data):
    Path("spec.json").write_bytes(data)
    with pytest.raises(BadInputError, match=r"spec\.json cannot be read as a spec"):
        store.spec("spec.json")


def test_a_stored_spec_is_checked_against_its_digest(store, versions):
    digest = store_spec(store, versions[0]).digest
    flip_byte(store._volume.path(SpecPaths(digest).spec))
    with pytest.raises(IntegrityError, match="does not match its digest"):
        load_spec(store._volume, digest)
