"""Writers and gc take turns: each takes its lease and only then looks for the other's, so both cannot go ahead.

Writers never wait for each other. gc steps back when a writer is slow, so that it does not hold up the quick ones.
"""

import random
import time
from collections.abc import Iterator
from contextlib import contextmanager

from artifactstore.progress import track
from artifactstore.store.disk import Disk
from artifactstore.store.leases import Lease, Role, hold, live_leases
from manifests.errors import StoreBusyError

WAIT_LIMIT = 600.0
DRAIN_LIMIT = 2.0  # how long gc keeps new writers out while those at work finish


@contextmanager
def writers_turn(disk: Disk) -> Iterator[Lease]:
    deadline = time.monotonic() + WAIT_LIMIT
    while True:
        with hold(disk, "writer") as lease:
            if not (collectors := live_leases(disk, "gc")):
                yield lease
                return
        _outwait(disk, "gc", collectors, deadline)


@contextmanager
def collectors_turn(disk: Disk) -> Iterator[Lease]:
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
