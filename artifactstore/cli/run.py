"""The commands that take a recipe to its result."""

import shlex
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from artifactstore import Store
from artifactstore.api import DEFAULT_EXPIRY, DEFAULT_RECIPE, SpecSummary
from artifactstore.cli.app import App, ask, complete_spec, pass_app
from artifactstore.cli.progress import hide_the_hubs_bars
from artifactstore.cli.show_result import show_result
from artifactstore.cli.summary import gate_words
from artifactstore.terminal import is_terminal, paragraph, table
from artifactstore.text import count, day, duration
from manifests.digest import Digest, short
from manifests.errors import ArtstoreError, BadInputError, GateError, NotApprovedError, NotPushedError
from manifests.spec import cell_label

if TYPE_CHECKING:
    from artifactstore.api import CellStatus, PreparedSpec, Review, SealedResult, Status


REFRESH = 2.0


@click.command("prepare")
@click.argument("recipes", metavar="[RECIPE]...", nargs=-1, type=click.Path(path_type=Path))
@pass_app
def prepare_command(app: App, recipes: tuple[Path, ...]) -> None:
    """Store and check a recipe's inputs, and write its spec.

    RECIPE is artstore.toml unless given, and gives spec.json; x.toml gives x.spec.json.

    \b
    Example:
      artstore prepare sweep.toml
    """
    # All are read first, so that a mistake in any of them stops us before a store is made or filled.
    read = [app.store.recipe(file) for file in recipes or [DEFAULT_RECIPE]]
    written = app.report_each(_prepared(app, app.store.prepare(recipe)) for recipe in read)
    app.say(f"Next: artstore approve {shlex.join(each['file'] for each in written)}")


def _prepared(app: App, prepared: "PreparedSpec") -> tuple[dict[str, Any], Iterator[str]]:
    for line in prepared.first_row:
        app.say(line, verbatim=True)
    data = {"spec": prepared.document.digest, "file": str(prepared.file), "changes": prepared.changes}
    return data, _prepare_lines(prepared)


def _prepare_lines(prepared: "PreparedSpec") -> Iterator[str]:
    spec = prepared.document.spec
    shape = f"{count(len(spec.models), 'model')} on " if spec.models else ""
    shape += count(len(spec.slices), "slice")
    unchanged = ", unchanged" if prepared.changes == [] else ""
    yield f"Wrote {prepared.file}: spec {short(prepared.document.digest)}, {spec.evaluator.name} of {shape}{unchanged}"
    if prepared.changes:
        yield "Changed since this recipe's last spec:"
        yield from (f"  {change}" for change in prepared.changes)


@click.command("approve")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, shell_complete=complete_spec)
@click.option("--yes", "-y", is_flag=True, help="Sign without asking.")
@click.option("--again", is_flag=True, help="Grant a fresh budget to a spec that had one.")
@click.option("--expires", default=DEFAULT_EXPIRY, show_default=True, help="Lapse if no run starts within this time.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Only write it to this file.")
@pass_app
def approve_command(
    app: App, specs: tuple[str, ...], yes: bool, again: bool, expires: str, output: Path | None
) -> None:
    """Show what a spec will run and may cost, ask, and sign it.

    With -o it needs no store, only the spec file and your key; `eval --approval` takes the file.

    \b
    Example:
      artstore approve spec.json
    """
    if output and len(specs) > 1:
        raise click.UsageError("-o takes one spec")
    terms = {"key": app.key_path, "again": again, "expires": expires, "output": output}
    documents = [app.store.spec(spec) for spec in specs]
    app.report_each(_approve(app, spec, yes, terms) for spec in specs)
    if output:
        name, file = short(documents[0].digest), shlex.quote(str(output))
        app.say(f"Next, where the store is: artstore eval {name} --approval {file}")
    elif not all(_has_result(app, document.digest) for document in documents):
        app.say("Next: artstore eval --worker")


def _approve(app: App, spec: str, yes: bool, terms: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
    def confirm(review: "Review") -> None:
        # What is asked about must be on the screen, even when stdout goes elsewhere.
        to_stderr = app.json or not (yes or is_terminal(sys.stdout))
        otherwise = "To change it, edit the recipe and run `artstore prepare` again."
        review_and_ask(review, yes, to_stderr=to_stderr, otherwise=otherwise)
        earlier.extend(review.earlier)

    document = app.store.spec(spec)
    name, earlier = short(document.digest), list[Digest]()
    granted = app.store.approve(spec, confirm=confirm, **terms)
    key = app.store.keys.own(app.key_path).public.fingerprint
    if terms["output"]:
        message = f"Wrote {terms['output']}: spec {name}, key {key}"
    elif granted:
        _offer_to_revoke(app, earlier, yes)
        message = f"Approved spec {name} with key {key}"
    elif _has_result(app, document.digest):
        message = f"Spec {name} has its result already: artstore result {name}"
    else:
        message = f"Spec {name} is approved already. Only --again grants a further budget."
    return {"spec": document.digest, "granted": granted, "message": message}, [message]


def _has_result(app: App, spec: Digest) -> bool:
    return isinstance(found := app.store.show(spec), SpecSummary) and found.result is not None


def review_and_ask(review: "Review", yes: bool, *, to_stderr: bool, otherwise: str) -> None:
    from artifactstore.asking import screen

    click.echo(screen(review), err=to_stderr)
    if not yes and not is_terminal(sys.stdin):
        raise BadInputError(
            "There is no terminal to ask on, so nothing was approved", hint="To sign unasked, add --yes."
        )
    if not yes and not ask("Approve this spec?", default=False):
        raise NotApprovedError(f"Spec {short(review.document.digest)} was not approved", hint=otherwise)


def _offer_to_revoke(app: App, earlier: Sequence[Digest], yes: bool) -> None:
    for spec in earlier:
        situation = f"This recipe's earlier spec {short(spec)} is still approved and unfinished."
        if yes:
            app.say(f"{situation} To withdraw it: artstore revoke {short(spec)}")
        elif ask(f"{situation}\nRevoke it?", default=True):
            app.store.revoke(spec)


@click.command("revoke")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def revoke_command(app: App, spec: str) -> None:
    """Withdraw a spec's approval, and stop it if it is running.

    Finished work is kept, and a sealed result stays valid.

    \b
    Example:
      artstore revoke spec.json
    """
    store = app.store
    document = store.spec(spec)
    store.revoke(document)
    app.report({"spec": document.digest}, lambda: [f"Revoked the approval of spec {short(document.digest)}"])


def gpu_numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(number) for number in value.split(",")]
    except ValueError:
        raise click.BadParameter("give GPU numbers, such as 0,1") from None


@click.command("eval")
@click.argument("spec", required=False, shell_complete=complete_spec)
@click.option("--worker", is_flag=True, help="Run every approved, unfinished spec (or only SPEC).")
@click.option("--watch", is_flag=True, help="With --worker: keep waiting for more.")
@click.option("--approval", type=click.Path(path_type=Path), metavar="FILE", help="A file from `approve -o`.")
@click.option("--sync", metavar="REMOTE", help="Go on from the work there, and push to it as chunks finish.")
@click.option("--devices", callback=gpu_numbers, metavar="0,1,…", help="GPUs to use [default: every visible one].")
@click.option("--jobs", type=click.IntRange(1, 1024), metavar="N", help="Run N evaluators on the CPU.")
@click.option("--slurm", is_flag=True, help="Submit the workers as a Slurm job array.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="With --slurm: jobs [default: 1].")
@click.option("--partition", help="With --slurm.")
@click.option("--gpus", metavar="[TYPE:]N", help="With --slurm: GPUs for each job.")
@click.option("--cpus", type=click.IntRange(min=1), metavar="N", help="With --slurm: cores for each job.")
@click.option("--account", help="With --slurm.")
@click.option("--sbatch", multiple=True, metavar="OPTIONS", help="With --slurm: more, such as '--qos=long --mem=64G'.")
@pass_app
def eval_command(
    app: App,
    /,
    spec: str | None,
    worker: bool,
    watch: bool,
    approval: Path | None,
    sync: str | None,
    devices: list[int] | None,
    jobs: int | None,
    slurm: bool,
    **cluster: Any,
) -> None:
    """Run approved specs under a deadline guardian.

    Finished work is reused, and a finished spec only prints its result.

    \b
    Example:
      artstore eval --worker
    """
    cluster = {name: value for name, value in cluster.items() if value}
    mistakes = {
        "Name a SPEC, or give --worker to run all that are approved": not (spec or worker),
        "--approval and --slurm need a SPEC": (approval or slurm) and not spec,
        "--sync is for one SPEC, without --worker or --slurm": sync is not None and (worker or slurm),
        "--watch goes with --worker": watch and not worker,
        "--devices is for GPUs and --jobs for the CPU; give one of them": devices and jobs,
        "--slurm does not go with --worker, --devices or --jobs": slurm and (worker or devices or jobs),
        "--workers, --partition, --gpus, --cpus, --account and --sbatch go with --slurm": cluster and not slurm,
    }
    if mistake := next((message for message, made in mistakes.items() if made), None):
        raise click.UsageError(mistake)
    store = app.store
    if spec and approval:
        store.accept(spec, approval)
    if worker:
        _work(app, store.work(spec, key=app.key_path, devices=devices, jobs=jobs, watch=watch))
    elif spec and slurm and not store.status(spec).result:
        _submit(app, store, spec, cluster)
    elif spec:
        hide_the_hubs_bars(sync)
        try:
            show_result(app, store.eval(spec, key=app.key_path, devices=devices, jobs=jobs, sync=sync))
        except NotPushedError:  # it outranks a gate, since whoever reads the exit code may switch this machine off
            with suppress(GateError):
                show_result(app, store.result(spec))
            raise


def _work(app: App, outcomes: "Iterator[SealedResult | ArtstoreError]") -> None:
    codes = []
    for outcome in outcomes:
        try:
            if isinstance(outcome, ArtstoreError):
                raise outcome
            show_result(app, outcome)
            codes.append(0)
        except ArtstoreError as error:
            app.complain(error.message, error.hint, error.exit_code)
            codes.append(error.exit_code)
    if not codes:
        app.say("Nothing to run; `artstore status` lists the specs.")
    raise click.exceptions.Exit(next(filter(None, codes), 0))


def _submit(app: App, store: Store, spec: str, cluster: dict[str, Any]) -> None:
    try:
        cluster["sbatch"] = [word for options in cluster.get("sbatch", ()) for word in shlex.split(options)]
    except ValueError as error:
        raise click.UsageError(f"--sbatch: {error}") from None
    job, name = store.submit(spec, key=app.key_path, **cluster), short(store.spec(spec).digest)
    app.report(
        {"job": job.id, "workers": job.workers}, lambda: [f"Submitted job {job.id}: {count(job.workers, 'worker')}"]
    )
    app.say(f"Follow it with: artstore status {name} --watch")


@click.command("status")
@click.argument("spec", required=False, shell_complete=complete_spec)
@click.option("--watch", is_flag=True, help="Keep it live while anything is queued or running.")
@pass_app
def status_command(app: App, spec: str | None, watch: bool) -> None:
    """Show every spec, or one spec's grid, workers and budget.

    \b
    Example:
      artstore status spec.json --watch
    """
    store = app.store
    document, shown = store.spec(spec) if spec else None, None
    while True:
        found = [store.status(document)] if document else store.status()
        if found != shown:
            if watch and is_terminal(sys.stdout):
                click.clear()
            _report(app, shown := found, one=bool(spec))
        if not watch or not any(each.state in ("queued", "running") for each in found):
            return
        time.sleep(REFRESH)


def _report(app: App, found: Sequence["Status"], one: bool) -> None:
    app.report(found[0] if one else found, lambda: _detail(found[0]) if one else _overview(found))
    for each in found if not one else ():
        if each.state in ("outdated", "unreadable"):
            app.say(f"{each.reason}. {_next_step(each)}")
    if not found:
        app.say("There are no specs yet; `artstore prepare` makes one.")


def _overview(found: Sequence["Status"]) -> list[str]:
    def row(each: "Status") -> tuple[str, ...]:
        work = each.state, _chunks(each), duration(each.budget_left), each.evaluator, each.recipe or ""
        return short(each.spec), *work, gate_words(each.gate), day(each.date), each.title

    rows = map(row, sorted(found, key=lambda each: (each.state == "finished", each.date or "", each.recipe or "")))
    header = ["SPEC", "STATE", "CHUNKS", "BUDGET LEFT", "EVALUATOR", "RECIPE", "GATE", "DATE", "TITLE"]
    return table(header, rows) if found else []


def _detail(found: "Status") -> Iterator[str]:
    gate = f"; gate {gate_words(found.gate)}" if found.gate else ""
    yield f"Spec {short(found.spec)} ({found.evaluator}): {found.state}{gate}"
    if about := ", ".join(filter(None, [found.title, found.date and day(found.date)])):
        yield about
    to_finish = "" if found.seconds_to_finish is None else f"; about {duration(found.seconds_to_finish)} to finish"
    yield f"{_chunks(found)} chunks; {duration(found.budget_left)} of {duration(found.budget)} left{to_finish}"
    yield ""
    yield from _grid(found.cells)
    if found.workers:
        yield ""
        rows = [(each.attempt, each.host, each.device, "; ".join(each.holds) or "starting") for each in found.workers]
        yield from table(["ATTEMPT", "HOST", "DEVICE", "HOLDS"], rows)
    failures = [f"{cell_label(cell.model, cell.slice)}: {cell.failure}" for cell in found.cells if cell.failure]
    jobs = ", ".join(f"{job} {state}" for job, state in found.jobs.items())
    remarks = [*failures, found.reason if found.reason not in failures else "", jobs and f"Slurm: {jobs}"]
    yield ""
    for remark in (*remarks, _next_step(found)):
        yield from paragraph(remark)


def _next_step(found: "Status") -> str:
    return f"Next: {found.next_step}" if found.next_step.startswith("artstore") else found.next_step


def _grid(cells: Sequence["CellStatus"]) -> list[str]:
    slices = list(dict.fromkeys(cell.slice for cell in cells))
    grid: dict[str, dict[str, str]] = {}
    for cell in cells:
        progress = "done" if cell.finished_chunks == cell.chunks else f"{cell.finished_chunks}/{cell.chunks}"
        grid.setdefault(cell.model or "", {})[cell.slice] = "failed" if cell.failure else progress
    return table(["", *slices], [[model, *(row.get(name, "") for name in slices)] for model, row in grid.items()])


def _chunks(found: "Status") -> str:
    return f"{sum(cell.finished_chunks for cell in found.cells):,}/{sum(cell.chunks for cell in found.cells):,}"


@click.command("logs")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def logs_command(app: App, spec: str) -> None:
    """Print the log of every attempt at a spec.

    \b
    Example:
      artstore logs spec.json
    """
    found = app.store.logs(spec)
    app.report(
        found, lambda: (line for log in found for line in [log.title, *(f"  {each}" for each in log.text.splitlines())])
    )
    if not found:
        app.say("Nothing has run yet; `artstore status` says what it waits for.")


@click.command("cancel")
@click.argument("spec", shell_complete=complete_spec)
@pass_app
def cancel_command(app: App, spec: str) -> None:
    """Stop a spec's workers on every machine, and its Slurm jobs.

    Its approval and finished work are kept.

    \b
    Example:
      artstore cancel spec.json
    """
    store = app.store
    document = store.spec(spec)
    store.cancel(document)
    app.report({"spec": document.digest}, lambda: [f"Cancelled spec {short(document.digest)}"])
    app.say(f"Its workers stop within seconds. To go on later: artstore eval {short(document.digest)}")
