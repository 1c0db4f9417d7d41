"""S3 on a server that enforces checksums and conditions, and on one that does not, with faults on the way to them."""

import json
import random
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext, suppress

import boto3
import pytest

from artifactstore import Store
from artifactstore.remote.layout import artifact_folder
from artifactstore.remote.plain import OWN
from artifactstore.remote.s3 import client
from artifactstore.remote.s3.quick_put import QuickPut
from artifactstore.remote.s3.upload import PART_BYTES
from manifests.errors import ArtstoreError
from tests.support.lab import wait_for
from tests.support.s3 import SECRET_KEY, Cut, Proxy
from tests.support.stored import add_files, blob_path, contents, flip_byte

SMALL = random.Random(1).randbytes(100_000)
LARGE = random.Random(2).randbytes(2 * PART_BYTES + 5)


@pytest.fixture(params=["minio", "rclone"])
def bucket(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def proxy_to(monkeypatch):
    proxies = []

    def start(bucket):
        proxies.append(Proxy(bucket.server))
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxies[-1].url)
        monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()


def carries_data(request):
    return request.method == "PUT" and len(request.body) >= len(SMALL)


def flipped(data):
    return bytes([data[0] ^ 1]) + data[1:]


def ways(receipt):
    return {each.confirmed_by for each in receipt.files}


def test_a_strict_server_needs_no_reading_back(minio, proxy_to, store):
    add_files(store, {"small": SMALL, "large": LARGE}, name="model")
    proxy = proxy_to(minio)

    assert ways(store.back_up(minio.address)) == {"SHA-256"}
    assert ways(store.back_up(minio.address)) == {"ETag"}
    shutil.rmtree(store.root / "cache")
    assert ways(store.back_up(minio.address)) == {"ETag"}

    assert not [
        each for each in proxy.requests if each.method == "GET" and "/artifacts/" in each.path.partition("?")[0]
    ]


def test_a_lax_server_is_always_read_back_and_a_check_writes_nothing(rclone, proxy_to, store, model):
    proxy = proxy_to(rclone)
    assert ways(store.back_up(rclone.address)) == ways(store.back_up(rclone.address)) == {"read back"}
    proxy.requests.clear()

    assert store.check_backup(rclone.address)

    assert {each.method for each in proxy.requests} == {"GET", "HEAD"}
    assert any(each.method == "GET" and each.path.endswith("weights.bin") for each in proxy.requests)
    assert not [key for key in rclone.server.keys(rclone.name) if f"{OWN}/incoming" in key]


@pytest.mark.parametrize("data", [SMALL, LARGE], ids=["whole", "in parts"])
def test_a_corrupted_upload_is_never_verified_and_never_stays(bucket, proxy_to, store, data):
    model, proxy = add_files(store, {"weights": data}, name="model"), proxy_to(bucket)
    proxy.on_request = lambda request: flipped(request.body) if carries_data(request) else None

    assert "never reached" in bucket.run("push", "model", bucket.address, code=3)
    assert not bucket.files()

    once = iter([True])
    proxy.on_request = lambda request: flipped(request.body) if carries_data(request) and next(once, False) else None
    bucket.run("push", "model", bucket.address)
    assert bucket.files()[f"{artifact_folder(model.digest)}/weights"] == data


@pytest.mark.parametrize("mishap", ["none", "corrupted", "cut off"])
def test_a_second_writer_cannot_harm_what_the_first_has_verified(bucket, proxy_to, mishap):
    """The second has seen the path free, and its bytes arrive after the first has finished."""
    first, second = Store("first"), Store("second")
    add_files(first, {"weights": SMALL}, name="first")
    add_files(second, {"weights": SMALL}, name="second")
    proxy, overtaken = proxy_to(bucket), threading.Event()

    def overtake(request):
        if not carries_data(request) or overtaken.is_set():
            return None
        overtaken.set()
        first.back_up(bucket.address)
        if mishap == "cut off":
            raise Cut(after=len(SMALL) // 2)
        return flipped(request.body) if mishap == "corrupted" else None

    proxy.on_request = overtake
    with suppress(ArtstoreError) if mishap == "cut off" else nullcontext():
        second.back_up(bucket.address)

    assert overtaken.is_set()
    assert first.check_backup(bucket.address, deep=True)
    second.back_up(bucket.address)
    assert set(Store("new").pull(bucket.address).names) == {"first", "second"}


def test_writers_at_once_lose_no_name(bucket):
    stores = [Store(f"store-{number}") for number in range(3)]
    for number, store in enumerate(stores):
        add_files(store, {"large": LARGE, "small": SMALL}, name=f"name-{number}")

    with ThreadPoolExecutor(len(stores)) as pool:
        list(pool.map(lambda store: store.back_up(bucket.address), stores))

    assert len(Store("new").pull(bucket.address).names) == len(stores)
    assert contents(Store("new").resolve("name-0")) == {"large": LARGE, "small": SMALL}


def test_a_large_file_goes_on_from_the_parts_that_arrived(bucket, proxy_to, store):
    add_files(store, {"weights": LARGE}, name="model")
    proxy = proxy_to(bucket)

    def cut_the_second_last(request):
        if "partNumber=2" in request.path:
            wait_for(lambda: sum("partNumber" in each.path for each in proxy.requests) == 2)
            raise Cut

    proxy.on_request = cut_the_second_last
    assert "again" in bucket.run("push", "model", bucket.address, code=1)
    proxy.on_request = lambda request: None
    proxy.requests.clear()

    bucket.run("push", "model", bucket.address)

    assert [each.body for each in proxy.requests if "partNumber" in each.path] == [LARGE[PART_BYTES : 2 * PART_BYTES]]
    assert LARGE in bucket.files().values()


def test_a_large_blob_that_is_damaged_here_leaves_nothing_there(minio, store):
    model = add_files(store, {"weights": LARGE}, name="model")
    flip_byte(blob_path(store, model.entry("weights").digest))

    assert "damaged" in minio.run("push", "model", minio.address, code=3)

    key = f"team/{artifact_folder(model.digest)}/weights"
    assert not minio.files()
    assert not minio.server.client.list_multipart_uploads(Bucket=minio.name, Prefix=key).get("Uploads")


def test_a_download_that_breaks_off_asks_again_for_that_range_alone(minio, proxy_to):
    minio.write("weights", LARGE)
    proxy, once = proxy_to(minio), iter([True])
    proxy.on_answer = lambda request, body: body[:100] if len(body) == PART_BYTES and next(once, False) else body

    assert contents(Store().add(f"{minio.address}/weights")) == {"weights": LARGE}
    assert sum(each.method == "GET" for each in proxy.requests) == 4


def test_requests_grow_with_the_push_and_not_with_the_bucket(bucket, proxy_to, store, monkeypatch):
    monkeypatch.setattr(client, "KEYS_A_PAGE", 20)
    add_files(store, {f"{number}.txt": b"%d" % number for number in range(50)}, name="many")
    for number in range(6):
        add_files(store, {"file": b"only %d" % number}, name=f"name-{number}")
    store.back_up(bucket.address)
    proxy = proxy_to(bucket)

    assert store.check_backup(bucket.address, ["many"]).confirmed_files == 53
    assert sum(each.method == "HEAD" or "list-type" in each.path for each in proxy.requests) <= 20
    assert store.check_backup(bucket.address)
    assert len(Store("new").pull(bucket.address).names) == 7


def test_a_bucket_that_anyone_can_read_is_public(minio, model):
    statement = {"Effect": "Allow", "Principal": "*", "Action": "s3:GetObject"}
    statement["Resource"] = f"arn:aws:s3:::{minio.name}/team/*"
    policy = json.dumps({"Version": "2012-10-17", "Statement": [statement]})
    minio.server.client.put_bucket_policy(Bucket=minio.name, Policy=policy)

    assert "--public" in minio.run("push", "model", minio.address, code=2)
    assert "--with-inputs" in minio.run("push", "--all", "--public", minio.address, code=2)
    assert not minio.files()
    minio.run("push", "model", minio.address, "--public")
    minio.run("push", "model", f"s3://{minio.name}/private")


def test_temporary_keys_for_one_prefix_are_enough_and_small_files_take_the_quick_way(minio, store, monkeypatch):
    bucket = f"arn:aws:s3:::{minio.name}"
    rights = [
        {"Action": ["s3:GetObject", "s3:PutObject"], "Resource": f"{bucket}/team/*"},
        {"Action": "s3:ListBucket", "Resource": bucket, "Condition": {"StringLike": {"s3:prefix": "team/*"}}},
    ]
    policy = json.dumps({"Version": "2012-10-17", "Statement": [each | {"Effect": "Allow"} for each in rights]})
    sts = boto3.Session().client("sts", endpoint_url=minio.server.environment["AWS_ENDPOINT_URL"])
    keys = sts.assume_role(RoleArn=bucket, RoleSessionName="test", Policy=policy)["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", keys["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", keys["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", keys["SessionToken"])
    add_files(store, {"a b+c%20é#?&~=.txt": b"signs", "empty": b"", "large": LARGE}, name="model")
    tags, put = [], QuickPut.put
    monkeypatch.setattr(QuickPut, "put", lambda *arguments: tags.append(tag := put(*arguments)) or tag)

    receipt = store.back_up(minio.address)

    assert len(list(filter(None, tags))) == len(receipt.files) - 1
    assert "s3:PutObject" in minio.run("push", "model", f"s3://{minio.name}/others", code=2)


@pytest.mark.parametrize(
    ("settings", "address", "code", "fix"),
    [
        ({"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, None, 2, "no AWS credentials"),
        ({"AWS_SECRET_ACCESS_KEY": None}, None, 2, "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"),
        ({"AWS_SECRET_ACCESS_KEY": "hunter2-is-wrong"}, None, 2, "does not accept these credentials"),
        ({"AWS_SESSION_TOKEN": "hunter2\nhunter2"}, None, 2, "AWS settings"),
        ({"AWS_PROFILE": "absent"}, None, 2, "(absent) could not be found"),
        ({"AWS_ENDPOINT_URL": "127.0.0.1:9000"}, None, 2, "AWS_ENDPOINT_URL"),
        ({"AWS_ENDPOINT_URL": "http://me:hunter2@127.0.0.1:9", "AWS_MAX_ATTEMPTS": "1"}, None, 1, "Cannot reach"),
        ({}, "s3://absent/team", 2, "aws s3 mb s3://absent"),
        ({}, "s3://me:hunter2/x@bucket/team", 2, "holds no keys"),
        ({}, "s3://bucket/a/../b", 2, "s3://BUCKET/PREFIX"),
        ({}, "s3://", 2, "s3://BUCKET/PREFIX"),
    ],
)
def test_a_wrong_setting_names_its_fix_and_no_secret(minio, model, monkeypatch, settings, address, code, fix):
    for name, value in settings.items():
        monkeypatch.setenv(name, value) if value else monkeypatch.delenv(name)

    error = minio.run("push", "model", address or minio.address, code=code)

    assert fix in error
    assert "hunter2" not in error
    assert SECRET_KEY not in error


def test_a_web_page_is_not_taken_for_an_empty_bucket(minio, proxy_to):
    proxy_to(minio).on_answer = lambda request, body: b"<html></html>".ljust(len(body))

    assert "does not answer as S3 does" in minio.run("pull", minio.address, code=1)


def test_a_missing_extra_names_its_install_command(minio, model, monkeypatch):
    monkeypatch.setattr("artifactstore.extras.find_spec", lambda module: None)

    for command in (["push", "model"], ["pull"], ["add"]):
        assert 'pip install ".[s3]"' in minio.run(*command, minio.address, code=2)


def test_a_source_is_a_file_a_folder_or_a_pattern(bucket, store):
    files = {"data/a.txt": b"a", "data/deep/b.txt": b"b", "data/c.csv": b"", "data-2/d.txt": b"d"}
    for path, data in files.items():
        bucket.write(path, data)

    def added(path, **options):
        return contents(store.add(f"{bucket.address}/{path}", **options))

    assert added("data/a.txt") == added("data/*.txt") == {"a.txt": b"a"}
    assert added("data/", exclude=["*.csv"]) == added("data/**/*.txt") == {"a.txt": b"a", "deep/b.txt": b"b"}
    assert added("data") == {"a.txt": b"a", "deep/b.txt": b"b", "c.csv": b""}
    assert "No file matches" in bucket.run("add", f"{bucket.address}/dat", code=2)


def test_a_source_is_downloaded_again_only_once_it_has_changed_and_is_checked(minio, proxy_to, store):
    minio.write("rows", b"first")
    proxy, source = proxy_to(minio), f"{minio.address}/rows"
    store.add(source)
    proxy.on_answer = lambda request, body: body and flipped(body)

    assert contents(store.add(source)) == {"rows": b"first"}
    minio.write("rows", b"later")
    with pytest.raises(ArtstoreError, match="does not match its hash"):
        store.add(source)
    proxy.on_answer = lambda request, body: body
    assert contents(store.add(source)) == {"rows": b"later"}


def test_a_recipe_reads_from_a_bucket_whose_name_stays_at_home(minio, lab, folder):
    recipe = lab.write_recipe()
    from_disk = lab.store.prepare(recipe).document.spec
    for file in (*(lab.folder / "candidate").iterdir(), lab.folder / "rows.jsonl"):
        minio.write(str(file.relative_to(lab.folder)), file.read_bytes())
    text = recipe.read_text()
    for source in ("candidate", "rows.jsonl"):
        text = text.replace(f'"{source}"', f'"{minio.address}/{source}"')
    recipe.write_text(text)

    store = Store("new")
    assert store.prepare(recipe).document.spec.cell_keys == from_disk.cell_keys

    store.back_up(folder.address)
    assert not any(minio.name.encode() in data for data in folder.files().values())


def test_a_file_that_appears_during_a_push_is_not_replaced_in_a_bucket(bucket, proxy_to, store):
    path = f"{artifact_folder(add_files(store, {'weights': SMALL}).digest)}/weights"
    proxy_to(bucket).on_request = lambda request: bucket.write(path, b"theirs") if carries_data(request) else None

    with pytest.MonkeyPatch.context() as patch, pytest.raises(ArtstoreError, match="holds other bytes"):
        patch.setattr("artifactstore.remote.s3.remote.WAITS_FOR_A_RIVAL", ())
        store.back_up(bucket.address)

    assert bucket.files()[path] == b"theirs"
