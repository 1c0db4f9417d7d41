"""Real S3 servers on loopback, in a network namespace with nothing else, so that no client can reach or ask a cloud."""

import ctypes
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import closing, contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

CLONE_NEWNET = 0x40000000
ACCESS_KEY, SECRET_KEY = "test-access-key", "test-secret-key-0123456789"
SETTINGS = {
    "AWS_ACCESS_KEY_ID": ACCESS_KEY,
    "AWS_SECRET_ACCESS_KEY": SECRET_KEY,
    "AWS_DEFAULT_REGION": "us-east-1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
    "BOTO_CONFIG": os.devnull,
    "MINIO_UPDATE": "off",
}
PORTS = {"minio": 9000, "rclone": 9100}  # the namespace has no other users


def why_not(program):
    """What keeps a server from being started here, if anything does."""
    if missing := [each for each in (program, "unshare", "ip") if not shutil.which(each)]:
        return f"needs {missing[0]} on the path"
    return "needs root, for a network namespace" if subprocess.run(["unshare", "-n", "true"]).returncode else None


def is_foreign(variable):
    """Whether a variable of the user's could send a client elsewhere, or give it other credentials."""
    return variable.startswith(("AWS_", "MINIO_", "RCLONE_")) or variable.lower().endswith("_proxy")


class Network:
    """A namespace in which only `lo` is up."""

    def __init__(self):
        script = "ip link set lo up && echo && exec cat"
        with subprocess.Popen(["unshare", "-n", "sh", "-c", script], stdin=-1, stdout=-1) as holder:
            assert holder.stdout.readline()
            self._namespace = os.open(f"/proc/{holder.pid}/ns/net", os.O_RDONLY)

    @contextmanager
    def entered(self):
        """For this thread, and for the threads and processes that it starts."""
        with open("/proc/thread-self/ns/net") as outside:
            _enter(self._namespace)
            try:
                assert {name for _, name in socket.if_nameindex() if _is_up(name)} == {"lo"}
                yield
            finally:
                _enter(outside.fileno())


def _enter(namespace):
    if ctypes.CDLL(None, use_errno=True).setns(namespace, CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


def _is_up(interface):
    return interface == "lo" or bool(subprocess.check_output(["ip", "link", "show", interface, "up"]))


class Server:
    """MinIO or `rclone serve s3` over a folder. Start it, and use it, inside a `Network`."""

    def __init__(self, program, folder):
        self.folder, self.port = folder, PORTS[program]
        self.environment = SETTINGS | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{self.port}"}
        (data := folder / "data").mkdir(parents=True)
        listen = f"127.0.0.1:{self.port}"
        arguments = {
            "minio": ["server", data, "--address", listen, "--quiet"],
            "rclone": ["serve", "s3", data, "--addr", listen, "--auth-key", f"{ACCESS_KEY},{SECRET_KEY}"],
        }
        own = {"MINIO_ROOT_USER": ACCESS_KEY, "MINIO_ROOT_PASSWORD": SECRET_KEY, "MINIO_BROWSER": "off"}
        environment = SETTINGS | own | {"HOME": str(folder), "PATH": os.environ["PATH"], "RCLONE_CONFIG": os.devnull}
        with open(folder / "log", "wb") as log:
            self.process = subprocess.Popen([program, *arguments[program]], env=environment, stdout=log, stderr=log)
        self.client = self._connect()

    def _connect(self):
        import boto3
        from botocore.config import Config

        session = boto3.Session(ACCESS_KEY, SECRET_KEY, region_name="us-east-1")
        config = Config(proxies={}, request_checksum_calculation="when_required", retries={"total_max_attempts": 1})
        client = session.client("s3", endpoint_url=self.environment["AWS_ENDPOINT_URL"], config=config)
        give_up = time.monotonic() + 60
        while self.process.poll() is None and time.monotonic() < give_up:
            with suppress(Exception):
                client.list_buckets()
                return client
            time.sleep(0.1)
        self.close()
        raise RuntimeError((self.folder / "log").read_text())

    def keys(self, bucket):
        pages = self.client.get_paginator("list_objects_v2").paginate(Bucket=bucket)
        return [each["Key"] for page in pages for each in page.get("Contents", ())]

    def close(self):
        self.process.kill()
        self.process.wait()


class Request(NamedTuple):
    method: str
    path: str
    body: bytes


class Proxy:
    """Stands between clients and a server. `on_request` may give another body to pass on, or raise `Cut`."""

    def __init__(self, server):
        self.requests, self.on_request, self.on_answer = [], lambda request: None, lambda request, body: body
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), partial(_Relay, self, server.port))
        self.url = f"http://127.0.0.1:{self._http.server_port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def close(self):
        self._http.shutdown()
        self._http.server_close()


class Cut(Exception):  # noqa: N818
    """The connection breaks, once the server has had this much of the body."""

    def __init__(self, after=0):
        self.after = after


class _Relay(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, proxy, port, *arguments):
        self._proxy, self._port = proxy, port
        with suppress(ConnectionError):
            super().__init__(*arguments)

    def relay(self):
        request = Request(self.command, self.path, self.rfile.read(int(self.headers.get("Content-Length", 0))))
        headers = {name: value for name, value in self.headers.items() if name != "Expect"}
        with closing(HTTPConnection("127.0.0.1", self._port)) as server:
            try:
                body = self._proxy.on_request(request) or request.body
            except Cut as cut:
                if cut.after:
                    server.request(request.method, request.path, request.body[: cut.after], headers)
                self.close_connection = True
                return
            server.request(request.method, request.path, body or None, headers)
            answer = server.getresponse()
            content = answer.read()
        self._proxy.requests.append(request)
        self.send_response_only(answer.status)
        for name, value in answer.getheaders():
            if name != "Transfer-Encoding":
                self.send_header(name, value)
        if answer.getheader("Content-Length") is None:
            self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(passed_on := self._proxy.on_answer(request, content))
        self.close_connection |= len(passed_on) < len(content)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay  # noqa: N815

    def log_message(self, *arguments):
        pass
