"""What a push without `--with-inputs` must keep at home: row text, token ids, local paths and the names of data files.

What is signed, or named by its digest, cannot be changed on its way, so it is refused. An ancestor's manifest and a
note's facts are not needed for an audit, so they are left out.
"""

import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from artifactstore.privacy import has_path, is_path, is_public_name, is_usual_name, strings_in
from artifactstore.results.find import read_result
from artifactstore.results.row_text import has_private_labels, quotes_a_row
from artifactstore.store.artifacts import Artifact, load_artifact
from artifactstore.store.blobs import open_blob
from artifactstore.store.volume import Volume
from manifests.artifact import Entry, Note
from manifests.codec import encode
from manifests.digest import short
from manifests.errors import BadInputError
from manifests.slice_source import SOURCE, SliceSource, sources_in
from manifests.spec import Spec

# Libraries write into these where a model was loaded from, or saved to.
_SETTINGS = ("adapter_config.json", "config.json", "tokenizer_config.json", "trainer_state.json")
_OWN_FACTS = ("architecture", "average", "dtype", "method", "role", "target_modules")
# Keys of a slice whose values are artstore's own words, or the names of columns.
_PLAIN_KEYS = (
    *("format", "encoding", "unit", "damaged", "dtype", "split", "overlap", "no_feedback", "slice", "answers"),
    *("text", "prompt", "completion", "system", "messages", "tokens", "answer_start", "moves", "tools"),
    *("id", "group", "keep", "by", "choices", "gold", "gold_as", "chosen", "rejected"),
)
_PARENT = re.compile(r"parent (?![0-9a-f]{12} )(.+?)(?: \(with [\d,]+ more files?\))? (?:not )?read as training data")
_METADATA_BYTES = 2**16  # a format keeps its own at the start of a file, or at the end


def require_no_inputs(store: Volume, spec: Spec, result: Artifact) -> None:
    for held in _held_by(store, spec, result):
        raise BadInputError(
            f"The result {short(result.digest)} holds {held}",
            hint="If that may leave this machine, add --with-inputs, which also sends the models and the data.",
        )


def require_no_paths(artifact: Artifact, label: str) -> None:
    """For a model that is pushed by name."""
    for entry in artifact.manifest.files if artifact.kind in ("adapter", "checkpoint") else ():
        if entry.path.rpartition("/")[2] in _SETTINGS:
            with artifact.open(entry.path) as file, suppress(ValueError, RecursionError):
                for path in filter(is_path, strings_in(json.load(file))):
                    raise BadInputError(
                        f"{entry.path} of {label} holds the local path {path}",
                        hint="Change that in a copy and add it. Or, if it may leave this machine, add --with-inputs.",
                    )


def may_be_listed(artifact: Artifact) -> bool:
    """Whether its files' names say nothing, or are on the Hub already."""
    return bool(artifact.origins) or all(is_usual_name(entry.path) for entry in artifact.manifest.files)


def notes_to_send(artifact: Artifact, *, whole: bool) -> Iterator[bytes]:
    """Without facts that hold a path. Of an artifact whose files stay, without any words but artstore's own."""

    def may_go(name: str, value: object) -> bool:
        if any(map(has_path, strings_in([name, value]))):
            return False
        return whole or name in _OWN_FACTS or isinstance(value, int | float)

    def stripped(note: Note) -> Note:
        facts = dict(fact for fact in note.facts.items() if may_go(*fact))
        for source in sources_in([note]):
            facts[SOURCE] = msgspec.to_builtins(_without_own_words(source))
        return msgspec.structs.replace(note, facts=facts)

    for note, stored in zip(artifact.notes, artifact.stored_notes, strict=True):
        yield stored if encode(stripped(note)) == encode(note) else encode(stripped(note))


def _without_own_words(source: SliceSource) -> SliceSource:
    """A template or a value in `where` is as private as a row, and a file's name as private as in a manifest."""

    def has_words(value: object) -> bool:
        if isinstance(value, dict | list):
            return any(map(has_words, value.values() if isinstance(value, dict) else value))
        return isinstance(value, str)

    def may_go(key: str, value: object) -> bool:
        return not any(map(has_path, strings_in(value))) and (key in _PLAIN_KEYS or not has_words(value))

    keys = {key: value for key, value in source.keys.items() if may_go(key, value)}
    withheld = tuple(sorted({*source.withheld, *source.keys} - keys.keys()))
    name = source.name if source.name and is_public_name(source.name) else None
    return msgspec.structs.replace(source, name=name, keys=keys, withheld=withheld)


def _held_by(store: Volume, spec: Spec, artifact: Artifact) -> Iterator[str]:
    result = read_result(artifact)
    if has_private_labels(store, spec, result, artifact):
        yield "input text: its rows' ids or groups are text, or the names of files"
    if result.contains_inputs:
        yield "input text or token ids"
    if any(cell.reason and quotes_a_row(store, spec, cell.slice, cell.reason) for cell in result.cells):
        yield "input text, in the reason that a cell was dropped"
    if any(map(has_path, strings_in(result.to_json()))):
        yield "a local path"
    yield from (f"a local path, in {each.path}" for each in artifact.manifest.files if _names_a_folder(store, each))
    yield from _held_by_spec(store, spec)


def _held_by_spec(store: Volume, spec: Spec) -> Iterator[str]:
    # A parameter counts only as a whole, since a chat template may speak of a path of its own.
    for name, value in spec.params.items():
        if any(map(is_path, strings_in(value))):
            yield f"a local path, in the parameter `{name}`"
    if any(map(has_path, strings_in(msgspec.to_builtins([spec.title, spec.notes, spec.caveats, spec.models])))):
        yield "a local path, in its spec's title or notes, or in a model's loader"
    for model in spec.models:
        if not all(map(is_usual_name, _PARENT.findall(model.description))):
            yield f"the name of a data file, in the description of {model.name}"
    for name, digest in spec.evidence.items():
        # The name of a single file is one that the recipe gave.
        if len((evidence := load_artifact(store, digest)).manifest.files) > 1 and not may_be_listed(evidence):
            yield f"the names of the files of the evidence `{name}`"


def _names_a_folder(store: Volume, entry: Entry) -> bool:
    """Whether a file's metadata names the store or the home folder, as that of another's evaluator may."""
    with open_blob(store, entry.digest, entry.path) as file:
        ends = file.read(_METADATA_BYTES)
        file.seek(max(len(ends), entry.size - _METADATA_BYTES))
        ends += file.read(_METADATA_BYTES)
    folders = (store.root, store.root.parent, Path.home())
    return any(os.fsencode(f"{folder}/") in ends for folder in folders if len(folder.parts) > 2)
