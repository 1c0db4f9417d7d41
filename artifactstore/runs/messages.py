"""What the processes of a run tell each other: launch arguments go down, and events come up as JSON lines."""

import os
import sys
from typing import Self

import msgspec

from artifactstore.approval.approvals import ApprovedSpec, approved_spec
from artifactstore.approval.keys import PublicKey
from artifactstore.store.specs import load_spec
from artifactstore.store.volume import Volume
from manifests.digest import Digest
from manifests.errors import ArtstoreError, NotApprovedError, with_exit_code
from manifests.run import Failure, Outcome


def command(module: str, argument: str) -> list[str]:
    # -P: an `evaluators` or `manifests` folder in the working directory is neither imported nor run.
    return [sys.executable, "-P", "-m", f"artifactstore.runs.{module}", argument]


class LaunchArgs(msgspec.Struct, frozen=True):
    store: str
    spec: Digest
    approval: Digest
    runner: str
    attempt: str
    device: str
    gpus: int

    @property
    def text(self) -> str:
        return msgspec.json.encode(self).decode()

    def command(self, module: str) -> list[str]:
        return command(module, self.text)

    @classmethod
    def parse(cls, argument: str) -> Self:
        return msgspec.json.decode(argument, type=cls)

    def approved(self) -> ApprovedSpec:
        """Each process checks the approval for itself, so starting one by hand skips nothing."""
        store = Volume(self.store, create=False)
        approved = approved_spec(store, load_spec(store, self.spec))
        approved.require_live(PublicKey(self.runner))
        if approved.approval.digest != self.approval:
            raise NotApprovedError("The approval was replaced as this attempt began", hint="Run the command again.")
        return approved


class _Event(msgspec.Struct, frozen=True, tag=True):
    pass


class Working(_Event, frozen=True):
    """The task to blame for a crash or a stall, or None between tasks."""

    task: str | None


class Advanced(_Event, frozen=True):
    tokens: int


class Saved(_Event, frozen=True):
    """A task was settled, well or badly, so a restart would not be a mere repeat."""


class FailedOnGpu(_Event, frozen=True):
    """A failure that counts only if the GPU proves sound, which can be tried once the evaluator has let go of it."""

    task: str
    failure: Failure
    fault: str | None = None  # what the error itself says of the GPU


class Aborted(_Event, frozen=True):
    """Something that is not the evaluator's fault and that a restart would not fix, such as a full disk."""

    message: str
    hint: str
    exit_code: int

    @classmethod
    def of(cls, error: ArtstoreError | OSError) -> Self:
        if isinstance(error, ArtstoreError):
            return cls(error.message, error.hint, error.exit_code)
        return cls(str(error), "Check the store's free space and permissions. Finished work is kept.", 1)

    def as_error(self) -> ArtstoreError:
        return with_exit_code(self.exit_code, self.message, self.hint)


class Ended(_Event, frozen=True):
    outcome: Outcome


Event = Working | Advanced | Saved | FailedOnGpu | Aborted | Ended


def send(pipe: int, event: Event) -> None:
    os.write(pipe, msgspec.json.encode(event) + b"\n")


class EventReader:
    def __init__(self, pipe: int) -> None:
        self._pipe, self._partial = pipe, b""
        self.closed = False
        os.set_blocking(pipe, False)

    def fileno(self) -> int:
        return self._pipe

    def read(self) -> list[Event]:
        """All that has arrived. Never blocks."""
        data = self._partial
        try:
            while block := os.read(self._pipe, 65_536):
                data += block
            self.closed = True
        except BlockingIOError:
            pass
        *lines, self._partial = data.split(b"\n")
        return [msgspec.json.decode(line, type=Event) for line in lines]
