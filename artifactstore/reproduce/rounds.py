"""A reproduction from start to finish: one run, a larger one if the model is too noisy for that, and the statement."""

import logging
from collections.abc import Callable
from dataclasses import replace
from importlib.metadata import version

from artifactstore.approval.keys import SigningKey
from artifactstore.approval.signing import SignedProvenance, sign
from artifactstore.approval.trust import Trust
from artifactstore.reproduce.own_spec import Request, spec_to_run
from artifactstore.results.find import SealedResult, locate_result
from artifactstore.results.pulled import read_provenance
from artifactstore.results.reproductions import Reproduction, SignedReproduction
from artifactstore.store import records
from artifactstore.store.specs import SpecPaths
from artifactstore.store.volume import Volume
from manifests.attestation import REPRODUCTION_TYPE, Reproduced, Resource
from manifests.codec import decode
from manifests.digest import short
from manifests.errors import DeadlineError, NotApprovedError
from manifests.reproduction import FINDINGS_FILE, Findings
from manifests.spec import SpecDocument

MOST_ROWS_UNASKED = 3000

Run = Callable[[SpecDocument], SealedResult]  # has a spec approved, and evaluates it

_log = logging.getLogger(__name__)


def reproduce(store: Volume, ref: str, request: Request, run: Run, key: SigningKey) -> Reproduction:
    findings, provenance = _findings(store, spec_to_run(store, ref, request), run)
    wanted = min(max(cell.rows_wanted for cell in findings.cells), MOST_ROWS_UNASKED)
    left = request.budget - provenance.facts.seconds_used
    if request.rows is None and findings.ok and wanted > max(cell.drawn for cell in findings.cells) and left >= 1:
        _log.warning("The models are too noisy for a shift of 1%% to show in so few rows, so %d are drawn.", wanted)
        larger = spec_to_run(store, findings.result, replace(request, rows=wanted, budget=float(int(left))))
        findings, provenance = _findings(store, larger, run)
    return _signed(store, findings, provenance, key)


def _findings(store: Volume, own: SpecDocument, run: Run) -> tuple[Findings, SignedProvenance]:
    """The usual next steps do not fit: there is no recipe to change, and the same command would draw other rows."""
    go_on = f"`artstore reproduce {short(own.digest)}`"
    try:
        sealed = run(own)
    except DeadlineError as error:
        hint = f"Lower --rows or raise --budget. Or run `artstore approve {short(own.digest)} --again`, then {go_on}."
        raise DeadlineError(error.message, hint) from None
    except NotApprovedError as error:
        raise NotApprovedError(error.message, error.hint.replace("this again", go_on)) from None
    with sealed.artifact.open(FINDINGS_FILE) as file:
        findings = decode(file.read(), Findings, FINDINGS_FILE)
    return findings, read_provenance(store, own.digest, SpecPaths(own.digest).seal)


def _signed(store: Volume, findings: Findings, run: SignedProvenance, key: SigningKey) -> Reproduction:
    """The statement holds the time of the run, so signing it again gives the same."""
    finished = run.finished
    environment = run.facts.environment
    facts = Reproduced(key.public.openssh, findings, run.spec, finished, environment, version("artstore"))
    signed = SignedReproduction.verify(sign(key, REPRODUCTION_TYPE, [Resource.of("result", findings.result)], facts))
    located = locate_result(store, findings.result)
    with store.writing():
        records.create(store, signed.path, signed.envelope)
    runner = read_provenance(store, located.spec, located.path).runner
    return signed.as_shown(lambda signer: Trust(store).trusts(signer, "runner"), runner)
