"""`add hf://…`"""

import hashlib
import socket
import subprocess
import sys
import tomllib
from contextlib import closing
from pathlib import Path

import pytest

from manifests.digest import digest_of
from tests.support.cli import artstore
from tests.support.hub import faults
from tests.support.hub.repo import Repo
from tests.support.hub.server import Hub
from tests.support.stored import blob_path, contents, flip_byte
from tests.support.weights import write_adapter, write_checkpoint

DATA = {"en/train-0.jsonl": b"0", "en/train-1.jsonl": b"1", "en/test.jsonl": b"t", "en/old/train-2.jsonl": b"2"}


def added(run, store, address):
    return store.resolve(run("add", address).stdout.strip())


def test_an_address_is_pinned_to_its_commit(hub, run, store, model_files):
    first = hub.write("lab/model", model_files | {".gitattributes": None})
    hub.write("lab/model", {"config.json": b"{}"})

    newest, older = added(run, store, "hf://lab/model"), added(run, store, f"hf://lab/model@{first}")

    assert contents(older) == model_files
    assert contents(newest) == model_files | {"config.json": b"{}"}
    assert newest.origins == (f"hf://lab/model@{hub.repos['lab/model'].head}",)


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("en/test.jsonl", ["test.jsonl"]),
        ("en/old", ["train-2.jsonl"]),
        ("en/train-*.jsonl", ["train-0.jsonl", "train-1.jsonl"]),
        ("en/train**.jsonl", ["train-0.jsonl", "train-1.jsonl"]),
        ("en/old/**", ["train-2.jsonl"]),
        ("**/train-[02].jsonl", ["en/old/train-2.jsonl", "en/train-0.jsonl"]),
    ],
)
def test_a_path_is_a_file_a_folder_or_a_glob(hub, with_xet, store, path, expected):
    hub.write("datasets/lab/wiki", DATA)

    assert list(contents(added(with_xet, store, f"hf://datasets/lab/wiki/{path}"))) == expected
    assert hub.calls["resolve"] == len(expected)


def test_a_listing_is_followed_over_its_pages(hub, with_xet, store):
    hub.write("lab/many", {f"rows/{number:04}.txt": b"x" for number in range(1_200)})

    assert len(added(with_xet, store, "hf://lab/many/rows/*99.txt").manifest.files) == 12


def test_a_listing_goes_on_from_the_page_that_failed(hub, with_xet, store):
    hub.write("lab/many", {f"rows/{number:04}.txt": b"x" for number in range(1_200)})
    hub.inject("tree", faults.as_usual, faults.quota_used_up(0), faults.stall(3_600))

    with_xet("add", "hf://lab/many/rows/1199.txt", settings={"client.SILENCE_SECONDS": 1})

    assert hub.calls["tree"] == 4


def test_a_mirrors_link_does_not_take_the_token_to_another_host(hub, with_xet, store):
    hub.write("lab/many", {f"rows/{number:04}.txt": b"x" for number in range(1_200)})

    def link_elsewhere(handle):
        reply = handle()
        reply.headers["Link"] = reply.headers["Link"].replace(hub.url, elsewhere.url)
        return reply

    with closing(Hub()) as elsewhere:
        hub.inject("tree", link_elsewhere)

        assert contents(added(with_xet, store, "hf://lab/many/rows/1199.txt")) == {"1199.txt": b"x"}
        assert not elsewhere.calls


def test_only_the_selected_files_are_downloaded(hub, store, model_files):
    hub.write("lab/model", model_files)
    script = "from artifactstore import Store; Store().add('hf://lab/model', select=lambda paths: ['config.json'])"

    subprocess.run([sys.executable, "-c", script], check=True)

    assert [contents(artifact) for artifact in store.ls()] == [{"config.json": model_files["config.json"]}]
    assert hub.calls["resolve"] == 1


def test_a_second_add_downloads_only_what_was_damaged_and_a_pinned_one_asks_nothing(hub, run, store, model_files):
    hub.write("lab/model", model_files)
    first = added(run, store, "hf://lab/model")
    hub.calls.clear()

    assert added(run, store, first.origins[0]) == first
    assert not hub.calls

    flip_byte(blob_path(store, first.entry("more/head.bin").digest))
    assert contents(added(run, store, "hf://lab/model"))["more/head.bin"] == model_files["more/head.bin"]
    assert hub.calls["resolve"] == 1


@pytest.mark.parametrize(("damaged", "downloads"), [(False, 0), (True, 1)])
def test_the_clients_own_cache_is_used_only_if_it_is_right(hub, with_xet, store, model_files, damaged, downloads):
    weights = model_files["weights.bin"]
    hub.write("lab/model", model_files)
    cached = Path(with_xet.environment["HF_HUB_CACHE"], "models--lab--model/blobs", hashlib.sha256(weights).hexdigest())
    cached.parent.mkdir(parents=True)
    cached.write_bytes(weights[::-1] if damaged else weights)

    assert contents(added(with_xet, store, "hf://lab/model/weights.bin")) == {"weights.bin": weights}
    assert hub.calls["resolve"] == downloads


@pytest.mark.parametrize("path", ["config.json", "weights.bin"])
@pytest.mark.parametrize("kind", [{}, {"xet_v2": True, "algorithm": "sha256"}], ids=["usual", "xet v2"])
def test_wrong_bytes_never_enter_the_store(hub, with_xet, store, model, model_files, path, kind):
    hub.repos["lab/model"] = Repo(**kind)
    address = f"hf://lab/model/{with_xet.json('push', 'model', 'hf://lab/model')['artifacts'][0]['subfolder']}"
    assert with_xet("add", address, "--store", "sound").stdout.strip() == model.digest
    hub.corrupt("lab/model", remote := f"{address.removeprefix('hf://lab/model/')}/{path}")

    assert path in with_xet("add", address, "--store", "new", code=3).stderr
    assert not list(Path("new").rglob(digest_of(hub.read("lab/model", remote))[7:]))


def test_a_broken_download_goes_on_from_where_it_broke(hub, run, store, model_files):
    hub.write("lab/model", model_files)
    hub.inject("download", faults.cut_off(500_000), faults.refuse(503), faults.cut_off(100_000))
    hub.inject("tree", faults.quota_used_up(0))

    assert contents(added(run, store, "hf://lab/model/weights.bin")) == {"weights.bin": model_files["weights.bin"]}
    assert hub.calls["download"] == 4


@pytest.mark.parametrize(
    ("address", "words"),
    [
        ("lab/wiki", "hf://datasets/"),
        ("datasets/lab/wiki@v9", "no branch, tag or commit"),
        ("datasets/lab/wiki/en/tset.jsonl", "Did you mean `en/test.jsonl`"),
        ("datasets/lab/wiki/de/*.jsonl", "No file matches"),
    ],
)
def test_what_does_not_exist_is_bad_input(hub, with_xet, address, words):
    hub.write("datasets/lab/wiki", DATA)

    assert words in with_xet("add", f"hf://{address}", code=2).stderr


def test_a_gated_repo_says_so_though_it_hides_its_hashes(hub, with_xet, model_files):
    hub.write("lab/model", model_files)
    hub.repos["lab/model"].files["weights.bin"].sha256 = "*" * 64
    hub.inject("resolve", faults.refuse(403, headers={"X-Error-Code": "GatedRepo"}))

    assert "Accept its terms" in with_xet("add", "hf://lab/model/weights.bin", code=2).stderr


def test_without_a_network_the_error_is_plain(hub, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        assert "Cannot reach the Hub" in artstore("add", "hf://lab/model", code=1).stderr

        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert "HF_HUB_OFFLINE" in artstore("add", "hf://lab/model", code=1).stderr


def test_compare_takes_bare_ids_finds_an_adapter_among_them_and_saves_their_commits(hub, lab):
    lab.write_recipe(models=[])
    for repo, folder in (("lab/base", write_checkpoint("saved/base")), ("lab/lora", write_adapter("saved/lora"))):
        hub.write(repo, {file.name: file.read_bytes() for file in folder.iterdir()})
    options = ("--evaluator", "toy", "--data", "rows.jsonl", "--yes")

    artstore("compare", "lab/base", "lab/lora", *options, "--save", "saved.toml")
    mistyped = artstore("compare", "runs/best", *options, code=2)

    base, lora = (f"hf://{repo}@{hub.repos[repo].head}" for repo in ("lab/base", "lab/lora"))
    models = tomllib.loads(Path("saved.toml").read_text())["models"]
    assert models == {"baseline": base, "lora": {"adapter": lora, "base": "baseline"}}
    assert "there is no folder runs" in mistyped.stderr
