"""Each kind of remote behind one face: its address, a way to run commands, and its files as others see them."""

import json
import os
from pathlib import Path

from artifactstore.remote.plain import OWN
from tests.support.cli import in_this_process
from tests.support.stored import read_tree


class _Remote:
    def run(self, *arguments, code=0):
        """What the command printed, or its error."""
        done = in_this_process(*arguments)
        assert done.code == code, done
        return done.error or done.output

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json"))


class OnTheHub(_Remote):
    address = "hf://lab/backup"

    def __init__(self, hub, client):
        self._hub, self._client = hub, client

    def run(self, *arguments, code=0):
        done = self._client(*arguments, code=code)
        return done.stderr if code else done.stdout

    def files(self):
        paths = self._hub.repos["lab/backup"].files if "lab/backup" in self._hub.repos else ()
        return {path: self._hub.read("lab/backup", path) for path in paths if path != ".gitattributes"}

    def write(self, path, data):
        self._hub.write("lab/backup", {path: data})


class Folder(_Remote):
    def __init__(self, folder):
        self.folder, self.address = Path(folder), str(folder)

    def files(self):
        return {path: data for path, data in read_tree(self.folder).items() if not path.startswith(OWN)}

    def write(self, path, data):
        (self.folder / path).unlink(missing_ok=True)
        if data is not None:
            (self.folder / path).write_bytes(data)


class Bucket(_Remote):
    def __init__(self, server):
        self.server, self.name = server, f"bucket-{os.urandom(4).hex()}"
        self.address = f"s3://{self.name}/team"
        server.client.create_bucket(Bucket=self.name)

    def files(self):
        paths = (key.removeprefix("team/") for key in self.server.keys(self.name))
        return {path: self._read(path) for path in paths if not path.startswith(OWN)}

    def write(self, path, data):
        if data is None:
            self.server.client.delete_object(Bucket=self.name, Key=f"team/{path}")
        else:
            self.server.client.put_object(Bucket=self.name, Key=f"team/{path}", Body=data)

    def _read(self, path):
        return self.server.client.get_object(Bucket=self.name, Key=f"team/{path}")["Body"].read()
