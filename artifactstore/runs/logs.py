"""What a spec's attempts and Slurm jobs printed."""

import os
from dataclasses import dataclass
from pathlib import Path

from artifactstore.approval.approvals import latest_approval
from artifactstore.runs.ledger import attempts_of
from artifactstore.runs.slurm import job_logs
from artifactstore.store.volume import Volume
from artifactstore.text import duration
from manifests.spec import SpecDocument

MOST_BYTES = 2**20


@dataclass(frozen=True)
class Log:
    title: str
    outcome: str | None  # None for a Slurm job's own output
    file: str
    text: str


def logs(store: Volume, document: SpecDocument) -> list[Log]:
    found = []
    for run, attempt in attempts_of(store, document.digest):
        ending = run.ending(attempt.id)
        outcome = ending.outcome if ending else "running"
        title = f"Attempt {attempt.id}, {attempt.device} of {attempt.host}, {attempt.started}: {outcome}"
        title += f" after {duration(ending.seconds)}. {ending.detail}".rstrip(". ") if ending else ""
        found.append(_log(title, outcome, store.root / run.file(attempt.id, "log")))
    if approved := latest_approval(store, document):
        found += [_log(f"Slurm job {file.stem}", None, file) for file in job_logs(approved)]
    return found


def _log(title: str, outcome: str | None, file: Path) -> Log:
    if not (file.is_file() and os.access(file, os.R_OK)):  # Slurm writes its output with the submitter's umask
        return Log(title, outcome, str(file), "(only its owner may read it)\n" if file.is_file() else "")
    with file.open("rb") as stream:
        skipped = stream.seek(max(0, file.stat().st_size - MOST_BYTES))
        text = stream.read().decode(errors="replace")
    return Log(title, outcome, str(file), (f"(the start is in {file})\n" if skipped else "") + text)
