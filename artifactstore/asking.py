"""The approver's screen as text, and the question after it for a program that calls `Store.compare`."""

import sys
from collections.abc import Iterator
from contextlib import suppress

from artifactstore.review import Review
from artifactstore.terminal import in_notebook, is_terminal, paragraph
from artifactstore.text import printable
from manifests.digest import short
from manifests.errors import BadInputError, NotApprovedError


def screen(review: Review) -> str:
    return "".join(printable(line) + "\n" for line in _lines(review))


def _lines(review: Review) -> Iterator[str]:
    yield from (f"Spec {review.document.digest}", "")
    for label, text in review.fields:
        yield from paragraph(text, first=label.ljust(11))
    for sentence, source in review.code:
        yield from ("", *paragraph(sentence))
        yield from (f"  | {line.expandtabs()}" for line in source.replace("\r\n", "\n").split("\n"))


def show_and_ask(review: Review, *, yes: bool) -> None:
    """Raises unless the spec is approved. Only a person can answer: a pipe cannot."""
    first_row = "".join(printable(line) + "\n" for line in review.first_row)
    print(first_row + screen(review), file=sys.stdout if in_notebook() else sys.stderr, flush=True)
    if not yes and _answer("Approve this spec? [y/N]: ").strip().lower() not in ("y", "yes"):
        raise NotApprovedError(f"Spec {short(review.document.digest)} was not approved", hint="Nothing was run.")


def _answer(question: str) -> str:
    if in_notebook() or is_terminal(sys.stdin):
        with suppress(NotImplementedError, EOFError):  # the first from a notebook that is run unattended
            return input(question)
    raise BadInputError("There is nobody to ask, so nothing was approved without yes=True", "Pass it to sign unasked.")
