"""A slice remembers enough for a reader to cut it again from their own copy, and gives no folder or words away."""

import datetime
import shutil
from pathlib import Path

import msgspec
import pytest

from artifactstore import Store
from artifactstore.remote.consent import notes_to_send
from artifactstore.slices import origin
from artifactstore.slices.build import bind_slice
from manifests.artifact import Note
from manifests.digest import digest_of
from manifests.slice_source import sources_in
from tests.support.cli import in_this_process as run
from tests.support.slices import write_jsonl

ROWS = [{"page": f"row {n}", "lang": ["en", "de"][n % 2], "day": f"2020-01-{n + 1:02}", "n": n} for n in range(30)]
KEYS = [
    {"text": "page"},
    {"text": "page", "where": {"lang": "en", "day": {"min": datetime.date(2020, 1, 9)}}, "keep": ["n"], "first": 5},
    {"text": "page", "split": {"part": "test", "test": 0.5, "seed": 3}, "sample": 4, "seed": 2**60, "id": False},
    {"template": "Say {{ page }}/now:", "completion": "lang", "group": "lang", "chat": True},
]


@pytest.fixture
def file(tmp_path):
    return Path(write_jsonl(tmp_path / "private" / "patients.jsonl", ROWS))


@pytest.mark.parametrize("keys", KEYS)
def test_a_reader_gets_the_same_digest_from_their_own_copy(store, file, keys):
    made = store.slice(file, **keys)
    (source,) = made.sources
    again = origin.recipe_again(source, shutil.copy(file, "copy.jsonl"))

    assert (source.name, source.digest) == ("patients.jsonl", digest_of(file.read_bytes()))
    assert bind_slice(Store("reader")._volume, "again", again, Path()).artifact == made.digest
    assert b"private" not in b"".join(made.stored_notes)


def test_several_files_have_the_digest_of_their_folder_and_a_stored_source_its_own(store, file):
    write_jsonl(file.with_name("more.jsonl"), [{"page": "one more"}])
    whole = store.slice(file.parent, text="page", name="whole")

    assert (whole.sources[0].files, whole.sources[0].digest) == (2, store.add(file.parent).digest)
    assert store.slice("store:whole", first=3).sources[0].digest == whole.digest
    assert store.slice("store:whole").sources == whole.sources
    assert f"source hash  {whole.sources[0].digest}" in run("show", "whole").output
    assert 'text = "page"' in run("show", "whole").output


def test_the_first_rows_of_a_large_file_do_not_cost_reading_it_all(store, file, monkeypatch):
    monkeypatch.setattr(origin, "MOST_FOR_FIRST", 100)

    assert store.slice(file, text="page", first=2).sources[0].digest is None
    assert store.slice(file, text="page").sources[0].digest


def test_a_push_sends_the_hash_and_the_numbers_and_none_of_the_users_words(store, file):
    Path("private/ask.txt").write_text("Say {{ page }}")
    keys = {"template": str(file.with_name("ask.txt")), "where": {"lang": "de"}, "group": "lang", "sample": 4}
    made = store.slice(file, **keys)

    sent = list(notes_to_send(made, whole=False))

    (source,) = sources_in(msgspec.json.decode(note, type=Note) for note in sent)
    assert made.sources[0].keys == keys | {"template": "ask.txt"}
    assert (source.name, source.digest) == (None, made.sources[0].digest)
    assert (source.keys, source.withheld) == ({"group": "lang", "sample": 4}, ("template", "where"))
