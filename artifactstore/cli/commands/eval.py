"""`artstore eval`"""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from artifactstore import Store
from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec
from artifactstore.text import count
from manifests.digest import short
from manifests.errors import ArtstoreError

if TYPE_CHECKING:
    from artifactstore.runs.seal import SealedResult


def _gpu_numbers(context: click.Context, option: click.Parameter, value: str | None) -> list[int] | None:
    try:
        return None if value is None else [int(number) for number in value.split(",")]
    except ValueError:
        raise click.BadParameter("give GPU numbers, such as 0,1") from None


@click.command("eval")
@click.argument("spec", required=False, shell_complete=complete_spec)
@click.option("--worker", is_flag=True, help="Run every approved, unfinished spec (or only SPEC).")
@click.option("--watch", is_flag=True, help="With --worker: keep waiting for more.")
@click.option("--approval", type=click.Path(path_type=Path), metavar="FILE", help="A file from `approve -o`.")
@click.option("--devices", callback=_gpu_numbers, metavar="0,1,…", help="GPUs to use [default: every visible one].")
@click.option("--jobs", type=click.IntRange(1, 1024), metavar="N", help="Run N evaluators on the CPU.")
@click.option("--slurm", is_flag=True, help="Submit the workers as a Slurm job array.")
@click.option("--workers", type=click.IntRange(min=1), metavar="N", help="With --slurm: jobs [default: 1].")
@click.option("--partition", help="With --slurm.")
@click.option("--gpus", metavar="[TYPE:]N", help="With --slurm: GPUs for each job.")
@click.option("--account", help="With --slurm.")
@pass_app
def command(
    app: App,
    /,
    spec: str | None,
    worker: bool,
    watch: bool,
    approval: Path | None,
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
    cluster = {name: value for name, value in cluster.items() if value is not None}
    mistakes = {
        "Name a SPEC, or give --worker to run all that are approved": not (spec or worker),
        "--approval and --slurm need a SPEC": (approval or slurm) and not spec,
        "--watch goes with --worker": watch and not worker,
        "--devices is for GPUs and --jobs for the CPU; give one of them": devices and jobs,
        "--slurm does not go with --worker, --devices or --jobs": slurm and (worker or devices or jobs),
        "--workers, --partition, --gpus and --account go with --slurm": cluster and not slurm,
    }
    if mistake := next((message for message, made in mistakes.items() if made), None):
        raise click.UsageError(mistake)
    store = app.store()
    if spec and approval:
        store.accept(spec, approval)
    if worker:
        _work(app, store.work(spec, key=app.key(store), devices=devices, jobs=jobs, watch=watch))
    elif spec and slurm and not store.status(spec).result:
        _submit(app, store, spec, cluster)
    elif spec:
        _show(app, store.eval(spec, key=app.key(store), devices=devices, jobs=jobs))


def _show(app: App, sealed: "SealedResult") -> None:
    from artifactstore.cli.results import show_result

    show_result(app, sealed)
    sealed.require_gate_met()


def _work(app: App, outcomes: "Iterator[SealedResult | ArtstoreError]") -> None:
    codes = []
    for outcome in outcomes:
        try:
            if isinstance(outcome, ArtstoreError):
                raise outcome
            _show(app, outcome)
            codes.append(0)
        except ArtstoreError as error:
            app.complain(error.message, error.hint, error.exit_code)
            codes.append(error.exit_code)
    if not codes:
        app.say("Nothing to run; `artstore status` lists the specs.")
    raise click.exceptions.Exit(next(filter(None, codes), 0))


def _submit(app: App, store: Store, spec: str, cluster: dict[str, Any]) -> None:
    job, name = store.submit(spec, key=app.key_path, **cluster), short(store.spec(spec).digest)
    app.report(
        {"job": job.id, "workers": job.workers}, lambda: [f"Submitted job {job.id}: {count(job.workers, 'worker')}"]
    )
    app.say(f"Follow it with: artstore status {name} --watch")
