"""An approval's budget, as numbered tickets that guardians buy in advance.

Each ticket can be created once, so any number of workers and restarts together never spend more than the budget.
"""

from artifactstore.approval.approvals import ApprovedSpec
from artifactstore.store import records
from manifests.run import Ticket

TICKETS = 200  # so that a restart forfeits about half a per cent of the budget
SHORTEST, LONGEST = 1.0, 30.0
LEAST_PATIENCE = 5.0


class Budget:
    def __init__(self, approved: ApprovedSpec) -> None:
        self._store, self._folder = approved.store, approved.paths.tickets
        self._total = approved.spec.limits.budget
        self.stretch = min(max(self._total / TICKETS, SHORTEST), LONGEST)  # what one ticket buys
        self._sold = len(records.names(self._store, self._folder))

    @property
    def patience(self) -> float:
        """How long a process may be silent before it counts as frozen. Long runs can afford to wait longer."""
        return max(self.stretch, LEAST_PATIENCE)

    def left(self) -> float:
        while records.exists(self._store, f"{self._folder}/{self._sold}"):
            self._sold += 1
        return max(round(self._total - self._sold * self.stretch, 6), 0.0)

    def buy(self, attempt: str) -> float:
        """The seconds of device time bought, which are 0 once the budget is spent."""
        while left := self.left():
            if records.create(self._store, f"{self._folder}/{self._sold}", Ticket(attempt)):
                return min(left, self.stretch)
        return 0.0
