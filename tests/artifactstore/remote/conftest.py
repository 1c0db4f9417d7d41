"""Remotes on loopback, and commands that can reach no other.

A test that takes `run` runs against the Hub with Xet on and with it off, and one with `remote` against every kind.
"""

import os
import random
import shutil

import pytest

from artifactstore.store.artifacts import record_artifact
from tests.support import s3
from tests.support.hub.client import Client
from tests.support.hub.server import Hub
from tests.support.remotes import Bucket, Folder, OnTheHub
from tests.support.stored import add_files


@pytest.fixture(scope="session")
def server():
    server = Hub()
    yield server
    server.close()


@pytest.fixture(scope="session")
def clients(server, tmp_path_factory):
    clients = {xet: Client(server.environment(tmp_path_factory.mktemp("hf"), xet=xet)) for xet in (True, False)}
    yield clients
    for client in clients.values():
        client.close()


@pytest.fixture
def hub(server, clients, monkeypatch):
    """Emptied, and in the environment of every process that the test starts."""
    server.reset()
    for client in clients.values():
        shutil.rmtree(client.environment["HF_HOME"], ignore_errors=True)
    for name, value in clients[True].environment.items():
        monkeypatch.setenv(name, value)
    return server


@pytest.fixture(params=["xet", "lfs"])
def run(request, hub, clients):
    return clients[request.param == "xet"]


@pytest.fixture
def with_xet(hub, clients):
    return clients[True]


@pytest.fixture
def without_xet(hub, clients):
    return clients[False]


@pytest.fixture(scope="session")
def s3_servers(tmp_path_factory):
    """Each is started when it is first asked for, in a network of its own."""
    started = {}

    def server(program):
        if program not in started:
            if lack := s3.why_not(program):
                pytest.skip(lack)
            with (network := s3.Network()).entered():
                started[program] = network, s3.Server(program, tmp_path_factory.mktemp(program))
        return started[program]

    yield server
    for _, each in started.values():
        each.close()


def _bucket_on(program, s3_servers, monkeypatch):
    for variable in filter(s3.is_foreign, list(os.environ)):
        monkeypatch.delenv(variable)
    for variable, value in s3.SETTINGS.items():
        monkeypatch.setenv(variable, value)
    network, server = s3_servers(program)
    monkeypatch.setenv("AWS_ENDPOINT_URL", server.environment["AWS_ENDPOINT_URL"])
    with network.entered():
        yield Bucket(server)


@pytest.fixture
def minio(s3_servers, monkeypatch):
    """An empty bucket. The test, and all that it starts, can reach nothing but its server."""
    yield from _bucket_on("minio", s3_servers, monkeypatch)


@pytest.fixture
def rclone(s3_servers, monkeypatch):
    """The same on a server that checks no checksum, and overwrites in place."""
    yield from _bucket_on("rclone", s3_servers, monkeypatch)


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "backup")


@pytest.fixture
def on_the_hub(hub, without_xet):
    return OnTheHub(hub, without_xet)


@pytest.fixture(params=["on_the_hub", "folder", "minio", "rclone"])
def remote(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def model_files():
    """A file for git, one that LFS takes in parts, one that it takes whole, and an empty one."""
    noise = random.Random(0).randbytes
    return {
        "config.json": b'{"width": 4}',
        "weights.bin": noise(1_200_000),
        "more/head.bin": noise(900),
        "empty.bin": b"",
    }


@pytest.fixture
def model(store, model_files):
    return add_files(store, model_files, name="model", kind="files")


@pytest.fixture
def add_with_origin():
    """Store files with a note that says where they came from, true or not."""

    def add(store, files, origin):
        manifest = add_files(store, files, kind="files").manifest
        with store._volume.writing():
            record_artifact(store._volume, manifest, "files", {}, origin=origin)

    return add
