"""What listings say of results: a line for each comparison, and each spec's date and gate.

A result is listed only after the checks that `result` makes: its seal's signature, that the runner was ever trusted
here, and the hashes from the seal down to `result.json` and the spec. Its inputs and approval are left to `audit`.
What passed is cached, and counts for as long as none of those files has been touched. Trust is never cached.
"""

import logging
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import cache
from typing import IO, NamedTuple

import msgspec

from artifactstore.approval.keys import PublicKey
from artifactstore.approval.trust import Trust
from artifactstore.caveats import caveats_of
from artifactstore.machine import cores
from artifactstore.results.find import read_result_of, untrusted_seal
from artifactstore.results.gate import met_by
from artifactstore.results.pulled import adopt_result, read_provenance
from artifactstore.specs.history import last_prepared, model_sources
from artifactstore.store import records
from artifactstore.store.artifacts import digests_in, load_artifact, manifest_name
from artifactstore.store.blobs import blob_name
from artifactstore.store.cache import STAMPS, WORTH_FILES, Cache, Stamp, is_settled, stamp_at
from artifactstore.store.specs import SPECS, SpecPaths, is_sealed, load_spec, pulled_for
from artifactstore.store.volume import Volume
from artifactstore.text import count
from manifests.digest import Digest, short
from manifests.result import RESULT_FILE, Interval, Result, with_caveats
from manifests.run import GitState, ModelSource
from manifests.spec import Model, Spec

UNCHECKED = "unchecked"  # the gate of a result that failed those checks
WORTH_FORKING = 1_000  # results that are not in the cache
MOST_FORKS = 8

_log = logging.getLogger(__name__)


class Line(msgspec.Struct, frozen=True, gc=False):
    """One comparison."""

    date: str
    title: str
    baseline: str
    candidate: str
    step: int | None
    slice: str
    metric: str
    difference: float | None
    ci95: Interval | None
    gate: str | None  # "met", "met, with caveats" or "not met", for this candidate
    best: bool  # of several candidates on this slice
    caveats: int
    baseline_source: str | None  # known only to the store that prepared the spec
    candidate_source: str | None
    evaluator: str
    spec: Digest
    result: Digest


class Standing(NamedTuple):
    date: str | None = None  # of a spec's result or, without one, of its last `prepare`
    gate: str | None = None
    git: GitState | None = None


class Outcome(msgspec.Struct, frozen=True, gc=False):
    date: str
    gate: str | None
    git: GitState | None
    runner: str
    lines: list[Line]
    models: dict[str, list[str]]  # each one's own artifact, and the one that it was read from
    slices: dict[str, list[str]]
    stamps: dict[str, Stamp | None]  # of the files that all this was read from


# Among the stamps, so that any sight of damage forgets it too. The key goes up when an entry would read otherwise.
_OUTCOMES, _KEY = Cache(STAMPS.name, dict[Digest, Outcome]), "outcomes 1"


def outcomes(store: Volume, specs: Sequence[Digest]) -> dict[Digest, Outcome]:
    """Of those specs that have a result. One that fails a check is named in a warning, and left out."""
    is_worth_caching, began = len(specs) >= WORTH_FILES, time.time_ns()
    cached = (_OUTCOMES.recall(store, _KEY) if is_worth_caching else None) or {}
    kept = {spec: each for spec in specs if (each := cached.get(spec)) and _is_untouched(store, each)}
    unread = records.read_each(specs, lambda spec: spec if spec not in kept and is_sealed(store, spec) else None)
    new = _read_on_all_cores(store, unread) if len(unread) >= WORTH_FORKING else {}
    new |= records.read_each([spec for spec in unread if spec not in new], lambda spec: (spec, _read(store, spec)))
    if is_worth_caching and new:
        settled = {spec: each for spec, each in new.items() if _has_settled(each, began)}
        _OUTCOMES.remember(store, {_KEY: kept | settled})
    return _by_trusted_runners(store, dict(sorted((kept | new).items())))


def all_outcomes(store: Volume) -> list[Outcome]:
    """Oldest first. Like `result`, this adopts a pulled one whose signers are trusted."""
    specs = digests_in(store, SPECS)
    found = outcomes(store, specs)
    pulled = records.read_each([spec for spec in specs if spec not in found], lambda spec: _if_pulled(store, spec))
    for spec in pulled:
        with records.passing_over(), suppress(OSError):  # a reader may not write to the store
            if adopt_result(store, load_spec(store, spec)):
                found |= outcomes(store, [spec])
    if strangers := [spec for spec in pulled if spec not in found]:
        _log.warning(
            "Not listed: %s that this store has not adopted. `artstore result %s` says how to check the first.",
            *(count(len(strangers), "pulled result"), short(strangers[0])),
        )
    return sorted(found.values(), key=lambda outcome: outcome.date)


def standings(store: Volume, specs: Sequence[Digest]) -> dict[Digest, Standing]:
    found = outcomes(store, specs)

    def standing(spec: Digest) -> tuple[Digest, Standing]:
        if outcome := found.get(spec):
            return spec, Standing(outcome.date, outcome.gate, outcome.git)
        if is_sealed(store, spec):
            return spec, Standing(gate=UNCHECKED)
        prepared = last_prepared(store, spec)
        return spec, Standing(prepared.date, None, prepared.circumstances.git) if prepared else Standing()

    return dict.fromkeys(specs, Standing()) | dict(records.read_each(specs, standing))


def _if_pulled(store: Volume, spec: Digest) -> Digest | None:
    return spec if not is_sealed(store, spec) and pulled_for(store, spec, "result") else None


def _by_trusted_runners(store: Volume, found: Mapping[Digest, Outcome]) -> dict[Digest, Outcome]:
    trust = cache(lambda: Trust(store))
    is_trusted = cache(lambda runner: trust().ever_trusted(PublicKey(runner), "runner"))

    def checked(spec: Digest) -> tuple[Digest, Outcome]:
        if not is_trusted(found[spec].runner):
            raise untrusted_seal(spec)
        return spec, found[spec]

    return dict(records.read_each(found, checked))


def _read_on_all_cores(store: Volume, specs: Sequence[Digest]) -> dict[Digest, Outcome]:
    """Whatever this leaves out is read again by the caller, which says what is wrong with it."""
    import multiprocessing

    def read_share(share: Sequence[Digest], file: IO[bytes]) -> None:
        logging.disable()
        with suppress(BaseException):  # an interrupt is the parent's to report
            file.write(msgspec.msgpack.encode(records.read_each(share, lambda spec: (spec, _read(store, spec)))))
            file.flush()

    found: dict[Digest, Outcome] = {}
    if threading.active_count() > 1 or multiprocessing.current_process().daemon:  # neither can safely fork
        return found
    shares, fork = min(cores(), MOST_FORKS), multiprocessing.get_context("fork")
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in range(shares)]
        readers = [
            fork.Process(target=read_share, args=(specs[n::shares], files[n]), daemon=True) for n in range(shares)
        ]
        for reader in readers:
            reader.start()
        for reader, file in zip(readers, files, strict=True):
            reader.join()
            file.seek(0)
            with suppress(msgspec.DecodeError):
                found |= msgspec.msgpack.decode(file.read(), type=list[tuple[Digest, Outcome]])
    return found


def _is_untouched(store: Volume, outcome: Outcome) -> bool:
    with suppress(OSError):
        return all(stamp_at(store.path(path)) == stamp for path, stamp in outcome.stamps.items())
    return False


def _has_settled(outcome: Outcome, began: int) -> bool:
    """Stamps are taken after reading, so they vouch only for a file that was last changed before that began."""
    return all(stamp and is_settled(stamp, began) for stamp in outcome.stamps.values())


def _read(store: Volume, digest: Digest) -> Outcome:
    paths = SpecPaths(digest)
    signed, spec = read_provenance(store, digest, paths.seal), load_spec(store, digest).spec
    artifact = load_artifact(store, signed.result)
    result = read_result_of(digest, artifact)
    sources = model_sources(store, digest)
    date = signed.finished
    read = (paths.seal, paths.spec, manifest_name(artifact.digest), blob_name(artifact.entry(RESULT_FILE).digest))
    return Outcome(
        date,
        _gate(spec, result, result.meets_gate),
        signed.facts.git,
        signed.runner.openssh,
        list(_lines(spec, result, artifact.digest, date, sources)),
        {each.name: list(artifacts_of(each, sources)) for each in spec.models},
        {each.name: [each.artifact] for each in spec.slices},
        {path: stamp_at(store.path(path)) for path in read},
    )


def artifacts_of(model: Model, sources: Mapping[str, ModelSource]) -> list[Digest]:
    """What stands for a model: its adapter or else its checkpoint, and the files that this was made from."""
    original = [sources[model.name].original] if model.name in sources else []
    return list(dict.fromkeys([model.weights.artifacts[-1], *original]))


def _lines(spec: Spec, result: Result, digest: Digest, date: str, sources: Mapping[str, ModelSource]) -> Iterator[Line]:
    is_met, best = result.meets_gate, {(each.slice, each.best) for each in result.rankings}
    winners = met_by(spec, result) if spec.any_candidate_will_do else None  # otherwise it is met by all or by none
    gates = {met: _gate(spec, result, met) for met in (True, False)}
    caveats = sum(caveat.weakens for caveat in caveats_of(spec, result))
    for each in result.comparisons:
        baseline, candidate = (
            sources[name].name if name in sources else None for name in (each.baseline, each.candidate)
        )
        yield Line(
            date=date,
            title=spec.title,
            baseline=each.baseline,
            candidate=each.candidate,
            step=result.steps.get(each.candidate),
            slice=each.slice,
            metric=each.metric,
            difference=each.headline.value,
            ci95=each.headline.ci95,
            gate=gates[is_met if winners is None else each.candidate in winners],
            best=(each.slice, each.candidate) in best,
            caveats=caveats,
            baseline_source=baseline,
            candidate_source=candidate,
            evaluator=result.evaluator,
            spec=result.spec,
            result=digest,
        )


def _gate(spec: Spec, result: Result, met: bool) -> str | None:
    if not result.gate:
        return None
    return f"met{with_caveats(caveats_of(spec, result))}" if met else "not met"
