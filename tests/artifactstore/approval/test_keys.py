"""Keys are ordinary OpenSSH keys, private to their owner."""

import shutil
import subprocess

import pytest

from artifactstore.approval.keys import PublicKey, SigningKey
from manifests.errors import BadInputError

needs_openssh = pytest.mark.skipif(not shutil.which("ssh-keygen"), reason="needs ssh-keygen")


def ssh_keygen(*arguments):
    return subprocess.run(["ssh-keygen", *arguments], capture_output=True, text=True, check=True).stdout


def test_the_first_use_makes_a_private_key_and_later_uses_find_it():
    key = SigningKey.load(None, None)

    assert key.file.stat().st_mode & 0o077 == 0
    assert SigningKey.load(None, None).public == key.public == PublicKey.from_argument(f"{key.file}.pub")


def test_making_a_key_never_replaces_somebodys_public_key(tmp_path):
    (tmp_path / "lead.pub").write_text("theirs")

    with pytest.raises(BadInputError, match="only its public half"):
        SigningKey.load(tmp_path / "lead", None)

    assert (tmp_path / "lead.pub").read_text() == "theirs"


def test_a_key_is_never_made_inside_a_store(tmp_path):
    with pytest.raises(BadInputError, match="inside a store"):
        SigningKey.load(tmp_path / "shared" / "key", tmp_path / "shared")

    assert not (tmp_path / "shared").exists()


@needs_openssh
def test_openssh_reads_our_key_and_gives_the_same_fingerprint():
    key = SigningKey.load("key", None)

    assert ssh_keygen("-y", "-f", "key").strip() == key.public.openssh
    assert key.public.fingerprint in ssh_keygen("-l", "-f", "key.pub")


@needs_openssh
def test_a_key_with_a_passphrase_asks_for_it():
    ssh_keygen("-t", "ed25519", "-a", "1", "-N", "open sesame", "-f", "key")

    assert SigningKey.load("key", None, lambda: "open sesame").public == PublicKey.from_argument("key.pub")
    with pytest.raises(BadInputError, match="not the passphrase"):
        SigningKey.load("key", None, lambda: "wrong")
    with pytest.raises(BadInputError, match="no terminal"):
        SigningKey.load("key", None)


def test_the_wrong_half_of_a_key_is_refused_without_showing_it():
    SigningKey.load("key", None)

    with pytest.raises(BadInputError, match=r"^key is not an Ed25519 public key$"):
        PublicKey.from_argument("key")
    with pytest.raises(BadInputError, match="not a private"):
        SigningKey.load("key.pub", None)
