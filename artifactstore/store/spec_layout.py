"""Where a spec's records and chunks lie, relative to the store's root."""

from dataclasses import dataclass

from manifests.digest import Digest, to_hex

SPECS = "specs"
CHUNKS = "chunks"


@dataclass(frozen=True)
class SpecPaths:
    digest: Digest

    @property
    def folder(self) -> str:
        return f"{SPECS}/{to_hex(self.digest)}"

    @property
    def spec(self) -> str:
        """The spec's canonical bytes."""
        return f"{self.folder}/spec.json"

    @property
    def prepared(self) -> str:
        """A folder of `Prepared` records, one for each time that a recipe came to give this spec."""
        return f"{self.folder}/prepared"

    @property
    def grants(self) -> str:
        """A folder of `Grant` records, numbered from 0."""
        return f"{self.folder}/grants"

    @property
    def approvals(self) -> str:
        """A folder of envelopes, live or not."""
        return f"{self.folder}/approvals"

    def approval(self, approval: Digest) -> str:
        return f"{self.approvals}/{to_hex(approval)}.json"

    @property
    def runs(self) -> str:
        """A folder for each approval, holding its tickets, claims, attempts, failures and draft."""
        return f"{self.folder}/runs"

    def run(self, approval: Digest) -> "RunPaths":
        return RunPaths(f"{self.runs}/{to_hex(approval)}")

    def draft(self, approval: Digest) -> str:
        return self.run(approval).draft

    @property
    def offers(self) -> str:
        """A folder of pulled envelopes, over a result or over chunks, which count once their signer is trusted."""
        return f"{self.folder}/offers"

    @property
    def seal(self) -> str:
        """The provenance envelope whose subject is the spec's one result."""
        return f"{self.folder}/provenance.json"


class RunPaths:
    """The records of the work done under one approval."""

    def __init__(self, folder: str) -> None:
        self.environment = f"{folder}/environment.json"  # written by the first attempt, so it also says "started"
        self.revoked = f"{folder}/revoked"
        self.draft = f"{folder}/draft.json"
        self.cancels = f"{folder}/cancels"
        self.tickets = f"{folder}/tickets"
        self.claims = f"{folder}/claims"
        self.failures = f"{folder}/failures"
        self.attempts = f"{folder}/attempts"  # a folder each: `started.json`, `ended.json`, `log` and `beat`
        self.jobs = f"{folder}/jobs"


def chunk_folder(cell_key: Digest, environment: Digest) -> str:
    """A folder of `ChunkRecord`s, each named by its chunk's number."""
    return f"{CHUNKS}/{to_hex(cell_key)}/{to_hex(environment)}"


def retired(approval: Digest) -> str:
    """Outlives the removal of the approval's spec, so that its budget and its revocation are not forgotten with it."""
    return f"retired/{to_hex(approval)}"
