"""Failures of an evaluator, counted for each task and approval. A failure that will repeat is not tried again."""

import re

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.store import records
from manifests.run import Failure

_VARYING = re.compile(r"0x[0-9a-f]+|\S*/\S+")  # addresses and paths


class Failures:
    def __init__(self, approved: ApprovedSpec) -> None:
        self._store, self._folder = approved.store, approved.paths.failures
        self._allowed = approved.spec.limits.attempts
        self._given_up: dict[str, Failure] = {}

    def record(self, task: str, failure: Failure) -> None:
        records.append(self._store, f"{self._folder}/{task}", failure)

    def given_up(self) -> dict[str, Failure]:
        """The tasks that will not be tried again, each with its last failure."""
        for task in set(records.names(self._store, self._folder)) - self._given_up.keys():
            history = records.read_log(self._store, f"{self._folder}/{task}", Failure)
            if self._hopeless(history):
                self._given_up[task] = history[-1]
        return self._given_up

    def _hopeless(self, history: list[Failure]) -> bool:
        repeated = len({_VARYING.sub("", failure.message) for failure in history}) < len(history)
        return repeated or len(history) >= self._allowed or any(failure.permanent for failure in history)
