"""Locks without `flock`: a lease is a private folder that also tells other processes who is at work.

A holder does everything through its folder: a writer links files out of it, and gc moves garbage into it. Taking the
folder away therefore stops the holder for good, and a live process that is mistaken for dead fails without doing harm.

A holder on this machine is known dead by its process id. Any other is asked: the asker leaves a file that holds its own
clock's time, and the holder deletes such files as long as it lives. No two machines' clocks are compared.

Writers and gc each take a lease and only then look for the other's, so both cannot go ahead. Writers never wait for
each other, and gc steps back when a writer is slow, so that it does not hold up the quick ones.
"""

import os
import random
import re
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Literal, Self

from artifactstore.machine import has_exited, this_machine
from artifactstore.progress import track
from artifactstore.store.disk import Disk, list_folder, read_file
from manifests.errors import StoreBusyError

LEASES = "leases"
ANSWER_EVERY = 2.0
# Seconds of silence after which a holder counts as gone. Nobody waits for scratch space, so it gets the longest.
SILENCE_LIMIT = {"writer": 120.0, "gc": 120.0, "scratch": 3_600.0}

Role = Literal["writer", "gc", "scratch"]

_LEASE_NAME = re.compile(r"(writer|gc|scratch)-([0-9a-f]+)-(\d+)-[0-9a-f]+(\.ended)?")
_ENDED = ".ended"
_QUESTION = ".asked-by-"

WAIT_LIMIT = 600.0
DRAIN_LIMIT = 2.0  # how long gc keeps new writers out while those at work finish


@dataclass(frozen=True)
class Lease:
    folder: str
    role: str
    machine: str
    pid: int

    @classmethod
    def all(cls, disk: Disk) -> list[Self]:
        names = map(_LEASE_NAME.fullmatch, list_folder(f"{disk.root}/{LEASES}"))
        return [cls(f"{disk.root}/{LEASES}/{name[0]}", name[1], name[2], int(name[3])) for name in names if name]

    @property
    def ended(self) -> bool:
        return self.folder.endswith(_ENDED)

    @property
    def holder(self) -> str:
        return f"process {self.pid} on {'this' if self.machine == this_machine() else 'another'} machine"

    def known_dead(self) -> bool:
        return self.ended or (self.machine == this_machine() and has_exited(self.pid))

    def abandoned(self, disk: Disk) -> bool:
        """Whether the holder is dead, or has left this machine's question unanswered for too long."""
        if self.known_dead():
            return True
        question = f"{self.folder}/{_QUESTION}{this_machine()}"
        try:
            return time.monotonic() - float(read_file(question)) > SILENCE_LIMIT[self.role]
        except (FileNotFoundError, ValueError):
            with suppress(OSError):  # the lease may just have ended, and gc must also work on a full disk
                os.rename(disk.stage(self.folder, repr(time.monotonic()).encode()), question)
        except PermissionError:
            # Its holder has not yet opened it to the group, and so has not begun. If it lives, it starts over.
            with suppress(OSError):
                os.rmdir(self.folder)
        return False

    def end(self) -> None:
        """Take the folder away in one step, then delete it. What cannot be deleted now is left for a later gc."""
        ended = self.folder if self.ended else self.folder + _ENDED
        with suppress(FileNotFoundError):
            os.rename(self.folder, ended)
        shutil.rmtree(ended, ignore_errors=True)
        with suppress(OSError):
            os.rmdir(ended)


@contextmanager
def hold(disk: Disk, role: Role) -> Iterator[Lease]:
    lease, released = _take(disk, role), threading.Event()
    answering = threading.Thread(target=_answer, args=(lease.folder, released), daemon=True)
    try:
        answering.start()
        with explaining_loss(lease.folder):
            yield lease
    finally:
        released.set()
        try:
            lease.end()
        except OSError:  # a full disk may refuse even the rename
            shutil.rmtree(lease.folder, ignore_errors=True)
    answering.join()


@contextmanager
def explaining_loss(folder: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if os.path.isdir(folder):
            raise
        raise StoreBusyError(
            "This process was silent for so long that another took it for dead and cleared away its unfinished work",
            hint="Nothing stored was harmed. Run the command again.",
        ) from error


def live_leases(disk: Disk, role: Role) -> list[Lease]:
    """The leases of one role that still count. Abandoned ones are ended on the way."""
    live = []
    for lease in Lease.all(disk):
        if lease.role == role and not lease.ended:
            if lease.abandoned(disk):
                lease.end()
            else:
                live.append(lease)
    return live


def end_dead_scratch(disk: Disk) -> None:
    """Free at once what killed processes of this machine had in their folders, such as decoded weights."""
    with suppress(OSError):  # gc will
        for lease in Lease.all(disk):
            if lease.role == "scratch" and lease.known_dead():
                lease.end()


def _take(disk: Disk, role: Role) -> Lease:
    while True:
        disk.make_folders(disk.root, LEASES)
        folder = f"{disk.root}/{LEASES}/{role}-{this_machine()}-{os.getpid()}-{os.urandom(6).hex()}"
        with suppress(FileNotFoundError):
            disk.make_private_folder(folder)
            return Lease(folder, role, this_machine(), os.getpid())


def _answer(folder: str, released: threading.Event) -> None:
    while not released.wait(ANSWER_EVERY):
        with suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(_QUESTION):
                    os.unlink(f"{folder}/{name}")


@contextmanager
def write_lock(disk: Disk) -> Iterator[Lease]:
    deadline = time.monotonic() + WAIT_LIMIT
    while True:
        with hold(disk, "writer") as lease:
            if not (collectors := live_leases(disk, "gc")):
                yield lease
                return
        _outwait(disk, "gc", collectors, deadline)


@contextmanager
def gc_lock(disk: Disk) -> Iterator[Lease]:
    """The store with no writer and no other collector at work."""
    deadline = time.monotonic() + WAIT_LIMIT
    while True:
        with hold(disk, "gc") as lease:
            rivals = [other for other in live_leases(disk, "gc") if other != lease]
            if not rivals and not (writers := _drain(disk)):
                yield lease
                return
        if rivals:
            _outwait(disk, "gc", rivals, deadline)
        else:
            _outwait(disk, "writer", writers, deadline)


def _drain(disk: Disk) -> list[Lease]:
    deadline = time.monotonic() + DRAIN_LIMIT
    while (writers := live_leases(disk, "writer")) and time.monotonic() < deadline:
        time.sleep(0.005)
    return writers


def _outwait(disk: Disk, role: Role, leases: list[Lease], deadline: float) -> None:
    work = "gc or rm" if role == "gc" else "a write"
    pause = 0.01
    with track(f"Waiting for {work} by {leases[0].holder}", None, "checks") as advance:
        while time.monotonic() < deadline:
            time.sleep(random.uniform(0, pause))  # at random, or two collectors would meet again and again
            if set(leases).isdisjoint(live_leases(disk, role)):
                return
            pause = min(pause * 1.5, 0.5)
            advance(1)
    raise StoreBusyError(
        f"The store is still busy with {work} by {leases[0].holder}",
        hint="Run the command again when that has finished.",
    )
