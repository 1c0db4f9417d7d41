"""The records that a run leaves behind. Each is written once and never changed."""

from typing import Literal

import msgspec

from manifests.codec import Record, fingerprint
from manifests.digest import Digest

Outcome = Literal["done", "failed", "stalled", "deadline", "terminated", "cancelled", "revoked", "lost"]


class Environment(msgspec.Struct, frozen=True):
    """What can move the numbers besides the request. All cells of one result share one environment."""

    device: str
    libraries: dict[str, str]

    @property
    def digest(self) -> Digest:
        """Names a folder of chunks. It is spelt out, so that a new field moves no old folder."""
        return fingerprint({"device": self.device, "libraries": self.libraries})


class PinnedEnvironment(Environment, Record, frozen=True):
    """That of an approval's first attempt, with only the libraries that compute."""

    format: Literal[1] = 1


class GitState(msgspec.Struct, frozen=True):
    """Of a recipe's folder. It is published, so it has no branch, remote, author or path."""

    commit: str
    clean: bool | None  # no tracked file differs from the commit, and the recipe is tracked; None if git did not say

    def __str__(self) -> str:
        remark = {True: "clean", False: "with uncommitted changes", None: "perhaps with uncommitted changes"}
        return f"{self.commit}, {remark[self.clean]}"


class ModelSource(msgspec.Struct, frozen=True):
    name: str  # a file's or folder's own, an address, or a ref with the version that it then meant
    original: Digest  # the files that were read from there, before any conversion


class Circumstances(msgspec.Struct, frozen=True):
    """What is worth remembering of a `prepare`, and would differ from one machine to the next."""

    git: GitState | None = None
    models: dict[str, ModelSource] = {}


class Prepared(Record, frozen=True):
    """This store made the spec itself. Pulling a spec never writes one."""

    recipe: Digest  # of the recipe's path, to find that recipe's earlier specs
    number: int  # counts the specs that the recipe has given
    label: str
    path: str | None = None  # of the recipe, from the store's folder; 0.1.0 kept neither this nor `contents`
    contents: Digest | None = None  # of the recipe's keys and values
    date: str | None = None
    circumstances: Circumstances = Circumstances()
    format: Literal[1] = 1


class Grant(Record, frozen=True):
    """An approval made live in this store. The one with the highest number is in force."""

    approval: Digest
    late_gate: bool | None = None  # numbers that the gate judges were here already; 0.1.0 did not look
    format: Literal[1] = 1


class Attempt(Record, frozen=True):
    """One start of an evaluator under a guardian."""

    id: str
    host: str
    device: str
    started: str
    process: str  # lets a worker on the same machine see at once that this guardian has died
    format: Literal[1] = 1


class Ticket(Record, frozen=True):
    """A stretch of the budget, paid for in advance."""

    attempt: str
    format: Literal[1] = 1


class Ending(Record, frozen=True):
    outcome: Outcome
    seconds: float  # device time really used
    detail: str = ""
    format: Literal[1] = 1


class ChunkRecord(Record, frozen=True):
    """A finished chunk: an Arrow stream in a blob."""

    blob: Digest
    attempt: str
    format: Literal[1] = 1


class Failure(Record, frozen=True):
    message: str
    hint: str
    exit_code: int
    permanent: bool  # known to repeat, so not tried again
    attempt: str
    format: Literal[1] = 1


class Job(Record, frozen=True):
    """A Slurm job array of workers."""

    id: str
    workers: int
    format: Literal[1] = 1


class Draft(Record, frozen=True):
    """The summary, made once under a guardian and waiting to be signed."""

    result: Digest
    format: Literal[1] = 1
