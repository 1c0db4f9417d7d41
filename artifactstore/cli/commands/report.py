"""`artstore report`."""

from pathlib import Path

import click

from artifactstore.cli.app import App, pass_app
from artifactstore.cli.completion import complete_spec

DEFAULT_PAGE = Path("report.html")


@click.command("report")
@click.argument("spec", shell_complete=complete_spec)
@click.option("-o", "--output", type=click.Path(path_type=Path), metavar="FILE", help="Where to write [report.html].")
@click.option("--markdown", is_flag=True, help="Give tables for a pull request, on stdout unless -o is given.")
@click.option("--no-text", is_flag=True, help="Leave out the rows' text and ids.")
@click.option("--trust", multiple=True, metavar="PUBKEY", help="Trust only these keys: a .pub file or its line.")
@pass_app
def command(app: App, spec: str, output: Path | None, markdown: bool, no_text: bool, trust: tuple[str, ...]) -> None:
    """Write a result as one page that needs no network.

    The result must pass its audit. No file is replaced but an earlier report that has not been edited.

    \b
    Example:
      artstore report spec.json -o report.html
    """
    from artifactstore.report.files import require_replaceable

    output = output or (None if markdown else DEFAULT_PAGE)
    if output:
        require_replaceable(output)  # before the audit, which may hash for minutes
    report = app.store().report(spec, trust=trust, text=not no_text and not markdown)
    digests = {"spec": report.audit.spec, "result": report.audit.result}
    if output is None:
        tables = report.markdown()
        app.report(digests | {"markdown": tables}, tables.splitlines, verbatim=True)
        return
    quotes_rows = report.save(output, markdown=markdown)
    app.report(digests | {"file": str(output), "quotes_rows": quotes_rows}, lambda: [str(output)])
    if quotes_rows:
        app.say("The page quotes rows of your data. If its readers may not see them, write it again with --no-text.")
