"""A training run in a recipe: the versions that `store:NAME@*` stands for, and each checkpoint's step."""

import re
from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from artifactstore.sources import Source
from artifactstore.store import names
from artifactstore.store.artifacts import find_artifact
from artifactstore.store.refs import every_version, resolve
from artifactstore.store.volume import Volume
from manifests.errors import BadInputError, about

_STEP_IN_NAME = re.compile(r"(?:checkpoint|ckpt|step|iter)[-_=]?(\d{1,12})(?:\.[a-z]+)?$")


class Versions:
    """Expands names, and says in `caveats` which of their versions are left out."""

    def __init__(self, store: Volume) -> None:
        self._store = store
        self.caveats: list[str] = []

    def present(self, label: str, source: str) -> list[names.Tag]:
        """Those whose files are here, oldest first."""
        by_absence: defaultdict[str | None, list[names.Tag]] = defaultdict(list)
        with about(f"Model `{label}`"):
            for tag in every_version(self._store, source):
                by_absence[self._absence(tag)].append(tag)
            present = by_absence.pop(None, [])
            left_out = "; ".join(f"{_spans(tags)} ({absence})" for absence, tags in by_absence.items())
            if not present:
                raise BadInputError(f"No version of {source} has its files: {left_out}", "Pull or add them again.")
        self.caveats += [f"Left out of {label}: {left_out}."] if left_out else []
        return present

    def _absence(self, tag: names.Tag) -> str | None:
        if (artifact := find_artifact(self._store, tag.digest)) is None:
            return "removed, or never pulled"
        try:
            artifact.require_bytes(artifact.manifest.files)
        except BadInputError:
            return "only named here"
        return None


def step_of(store: Volume, source: str) -> int | None:
    """As the store has it on record, or as a name such as `checkpoint-500` gives it."""
    parsed = Source.parse(source)
    if parsed.ref:
        return resolve(store, parsed.ref).step
    found = _STEP_IN_NAME.search(parsed.name)
    return int(found[1]) if found else None


def with_version(store: Volume, source: str) -> str:
    """A source's name as it will still read once its name has moved on."""
    parsed = Source.parse(source)
    tags = names.history(store, parsed.ref or "")
    return f"store:{tags[-1].ref}" if tags else parsed.name


def _spans(tags: Sequence[names.Tag]) -> str:
    """Such as `run@v1 to run@v6, run@v8`."""
    runs = ([tag for _, tag in run] for _, run in groupby(enumerate(tags), lambda pair: pair[1].version - pair[0]))
    return ", ".join(f"{run[0].ref} to {run[-1].ref}" if run[2:] else ", ".join(tag.ref for tag in run) for run in runs)
