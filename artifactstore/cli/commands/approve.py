"""`artstore approve`"""

import shlex
import sys
from pathlib import Path
from typing import Any

import click

from artifactstore import Store
from artifactstore.api import DEFAULT_EXPIRY
from artifactstore.cli.app import App, is_terminal, pass_app
from artifactstore.cli.completion import complete_spec
from artifactstore.store.specs import load_spec, read_spec_file, sealed_digest
from artifactstore.text import parse_duration, printable
from manifests.codec import encode
from manifests.digest import short
from manifests.errors import BadInputError, NotApprovedError
from manifests.spec import SpecDocument

Done = tuple[dict[str, Any], list[str]]


@click.command("approve")
@click.argument("specs", metavar="SPEC...", nargs=-1, required=True, shell_complete=complete_spec)
@click.option("--yes", "-y", is_flag=True, help="Sign without asking.")
@click.option("--again", is_flag=True, help="Grant a fresh budget to a spec that had one.")
@click.option("--expires", default=DEFAULT_EXPIRY, show_default=True, help="Lapse if no run starts within this time.")
@click.option("-o", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Only write it to this file.")
@pass_app
def command(app: App, specs: tuple[str, ...], yes: bool, again: bool, expires: str, output: Path | None) -> None:
    """Show what a spec will run and may cost, ask, and sign it.

    With -o it needs no store, only the spec file and your key; `eval --approval` takes the file.

    \b
    Example:
      artstore approve spec.json
    """
    parse_duration(expires)
    if output and len(specs) > 1:
        raise click.UsageError("-o takes one spec")
    if output:
        (done,) = app.report_each([_approve_to_file(app, specs[0], output, yes, again, expires)])
        app.say(f"Next, where the store is: artstore eval {short(done['spec'])} --approval {shlex.quote(str(output))}")
        return
    store = app.store()
    documents = [store.spec(spec) for spec in specs]
    app.report_each(_approve(app, store, document, yes, again, expires) for document in documents)
    if not all(sealed_digest(store, document.digest) for document in documents):
        app.say("Next: artstore eval --worker")


def _approve(app: App, store: Store, document: SpecDocument, yes: bool, again: bool, expires: str) -> Done:
    from artifactstore.approval.approvals import is_approved, require_approvable

    name, key = short(document.digest), app.key(store)
    if sealed_digest(store, document.digest):
        return _done(document, False, f"Spec {name} has its result already: artstore result {name}")
    require_approvable(store, document, key.public)
    if not again and is_approved(store, document):
        return _done(document, False, f"Spec {name} is approved already. Only --again grants a further budget.")
    _review_and_ask(app, document, store, yes)
    granted = store.approve(document, key=key, again=again, expires=expires)
    _offer_to_revoke_earlier(app, store, document, yes)
    return _done(document, granted, f"Approved spec {name} with key {key.public.fingerprint}")


def _approve_to_file(app: App, spec: str, output: Path, yes: bool, again: bool, expires: str) -> Done:
    from artifactstore.approval.approvals import is_approval_file, sign_approval

    if not output.parent.is_dir():
        raise BadInputError(f"There is no folder {output.parent}", hint="Make it, or name another file after -o.")
    if output.exists() and not is_approval_file(output):
        raise BadInputError(f"{output} exists, and is not an approval", hint="Name another file after -o.")
    store = app.store_if_any()
    document = store.spec(spec) if store else read_spec_file(Path(spec))
    key = app.key(store)
    _review_and_ask(app, document, store, yes)
    output.write_bytes(encode(sign_approval(document, key, parse_duration(expires), again=again).envelope) + b"\n")
    return _done(document, True, f"Wrote {output}: spec {short(document.digest)}, key {key.public.fingerprint}")


def _review_and_ask(app: App, document: SpecDocument, store: Store | None, yes: bool) -> None:
    from artifactstore.cli.review import review

    # What is asked about must be on the screen, even when stdout goes elsewhere.
    to_stderr = app.json or not (yes or is_terminal(sys.stdout))
    click.echo("".join(printable(line) + "\n" for line in review(document, store)), err=to_stderr)
    if not yes and not is_terminal(sys.stdin):
        raise BadInputError(
            "There is no terminal to ask on, so nothing was approved", hint="To sign unasked, add --yes."
        )
    if not yes and not _ask("Approve this spec?", default=False):
        raise NotApprovedError(
            f"Spec {short(document.digest)} was not approved",
            hint="To change it, edit the recipe and run `artstore prepare` again.",
        )


def _ask(question: str, *, default: bool) -> bool:
    try:
        return click.confirm(question, default=default, err=True)
    except click.Abort:
        click.echo(err=True)  # Ctrl-C and Ctrl-D leave the cursor behind the question
        raise


def _offer_to_revoke_earlier(app: App, store: Store, document: SpecDocument, yes: bool) -> None:
    from artifactstore.approval.approvals import is_approved
    from artifactstore.approval.prepared import earlier_specs

    for earlier in earlier_specs(store, document.digest):
        if not sealed_digest(store, earlier) and is_approved(store, load_spec(store, earlier)):
            situation = f"This recipe's earlier spec {short(earlier)} is still approved and unfinished."
            if yes:
                app.say(f"{situation} To withdraw it: artstore revoke {short(earlier)}")
            elif _ask(f"{situation}\nRevoke it?", default=True):
                store.revoke(earlier)


def _done(document: SpecDocument, granted: bool, message: str) -> Done:
    return {"spec": document.digest, "granted": granted, "message": message}, [message]
