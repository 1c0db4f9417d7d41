"""Claims keep two workers from doing one task. They only save time: no result depends on them, so none is flushed."""

from contextlib import suppress

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.runs.attempts import Attempts
from artifactstore.store import records


class Claims:
    """A task's claims are numbered, and the next may be created only once the holder of the last has ended."""

    def __init__(self, approved: ApprovedSpec, attempts: Attempts) -> None:
        self._store, self._folder, self._attempts = approved.store, approved.paths.claims, attempts

    def take(self, task: str, attempt: str) -> bool:
        holder, free_number = self._last(task)
        path = f"{self._folder}/{task}.{free_number}"
        return holder is None and path in self._store.publish({path: attempt.encode()}, flush=False)

    def ever_claimed(self) -> set[str]:
        return {name.rpartition(".")[0] for name in records.names(self._store, self._folder)}

    def holder(self, task: str) -> str | None:
        return self._last(task)[0]

    def _last(self, task: str) -> tuple[str | None, int]:
        """The live holder, if any, and the first unused number."""
        number, attempt = 0, ""
        with suppress(FileNotFoundError):
            while True:
                attempt = (self._store.root / f"{self._folder}/{task}.{number}").read_text("ascii", "ignore")
                number += 1
        # A power cut can leave an unflushed claim empty or full of zeros.
        live = attempt.strip("\0") and not self._attempts.ending(attempt)
        return attempt if live else None, number
