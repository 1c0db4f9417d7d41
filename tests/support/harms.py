"""Ways to harm a store's files, and a store of toy runs that has each kind of them."""

import os
import re
import shutil
from pathlib import Path

import pytest

from artifactstore.approval.signing import SignedCell
from artifactstore.results.pulled import pulled_record
from artifactstore.store.blobs import put_blob
from manifests.errors import ArtstoreError
from tests.support.keys import key_at
from tests.support.stored import ENVIRONMENT, write_tree


def rewrite(file, data):
    file.unlink()
    file.write_bytes(data)


def cut_short(file):
    rewrite(file, file.read_bytes()[: file.stat().st_size // 2])


def flip(file, position=None):
    data = bytearray(file.read_bytes() or b"\0")
    data[len(data) // 2 if position is None else position] ^= 1
    rewrite(file, data)


def change_digit(file):
    """So that it still parses. The last digit is taken, but for that of a format."""
    digits = [digit.start() for digit in re.finditer(rb'(?<!"format":)[2-7]', file.read_bytes())]
    flip(file, digits[-1] if digits else None)


def delete(file):
    file.unlink()


def put_folder(file):
    file.unlink()
    file.mkdir()


def put_file(folder):
    shutil.rmtree(folder)
    folder.write_text("mine")


def kind_of(path):
    """Such as `specs/*/grants/*`."""
    path = re.sub(r"^(names|blobs|cache|receipts)/[^/]+", r"\1/*", str(path))
    path = re.sub(r"added-.*", "added-*", path)
    return re.sub(r"(?<!\w)(v?[0-9]+|[0-9a-f]{6,})([.-][0-9a-f]+)*(?!\w)", "*", path)


def one_of_each_kind(root, paths):
    """The first of each, in the order given."""
    kinds = {}
    for path in paths:
        kinds.setdefault(kind_of(path.relative_to(root)), path)
    return kinds


def fill(lab):
    """Gives the specs by role. Each has a recipe of that name."""
    store = lab.store
    for version in (b"first", b"second"):
        store.add(write_tree("notes", {"text": version}), name="notes")
    store.tag("notes", "old")
    store.untag("old")
    specs = {"finished": lab.approved(name="finished")}
    store.eval(specs["finished"])
    store.keys.add(key_at("former").public.openssh, name="former")
    store.keys.remove("former")

    specs["failed"] = lab.approved(name="failed", params={"trouble": "nan", "trouble_model": "candidate"})
    with pytest.raises(ArtstoreError, match="NaN"):
        store.eval(specs["failed"])
    store.cancel(specs["failed"])
    store.revoke(specs["failed"])
    cell = SignedCell.sign(
        key_at("former"), specs["failed"].spec.cell_keys[1], ENVIRONMENT, {0: put_blob(store._volume, b"theirs")}
    )
    store._volume.publish(pulled_record(specs["failed"].digest, cell))

    removed = lab.approved(name="removed", limits={"budget": "2h"})
    store.revoke(removed)
    store.rm(removed.digest)
    store.add(write_tree("bystander", {"text": b"unharmed"}), name="zzz")
    return specs


class Snapshot:
    def __init__(self, root):
        self.root, self.copy = root, Path(shutil.copytree(root, f"{root}-copy"))

    def restore(self):
        shutil.rmtree(self.root)
        shutil.copytree(self.copy, self.root, copy_function=os.link)  # no harm writes in place
