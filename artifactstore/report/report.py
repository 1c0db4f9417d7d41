"""A report: a result that has passed its audit, with all else that its reader is shown, and its file.

It is made from the spec, `result.json` and the audit. No evaluator's code runs, and no log or attempt record is read.
A file's last line holds the hash of the rest, and only a file whose last line still does is replaced. So a model card
that began as a report is as safe as any other file.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from artifactstore.audit import Audit
from artifactstore.outputs import MarkedOutput
from artifactstore.report.excerpts import Excerpt, read_excerpts
from artifactstore.report.known_as import KnownAs, known_as
from artifactstore.report.markdown import markdown_of
from artifactstore.report.notebook import framed
from artifactstore.report.withheld import shown_audit, shown_result, shown_spec
from artifactstore.results.find import read_result, rows_of
from artifactstore.results.row_text import has_private_labels
from artifactstore.store.artifacts import Artifact, load_artifact
from artifactstore.store.specs import load_spec
from artifactstore.store.volume import Volume
from manifests.result import Result
from manifests.spec import Spec

if TYPE_CHECKING:
    import pyarrow as pa

REPORT_FILE = MarkedOutput("an earlier report as artstore wrote it", "<!-- artstore report {} -->")


@dataclass(frozen=True, repr=False)
class Report:
    spec: Spec
    result: Result
    audit: Audit
    excerpts: Mapping[tuple[str, int], Excerpt] | None  # by slice and row; None when labels are left out
    artifact: Artifact
    known: KnownAs = field(default_factory=KnownAs)
    known_by_file: KnownAs | None = None  # for a page that quotes rows

    @property
    def rows(self) -> "pa.Table":
        return rows_of(self.artifact)

    def _repr_html_(self) -> str:
        return framed(self.html())

    def html(self) -> str:
        """A whole page, which loads nothing and runs nothing."""
        from artifactstore.report.page import page_of

        return page_of(self.spec, self.result, self.audit, self.excerpts, self.known_by_file or self.known)

    def markdown(self) -> str:
        """Tables for a pull request or a model card. They never quote a row."""
        return markdown_of(self.spec, self.result, self.audit, self.known)

    def save(self, file: Path | str, *, markdown: bool = False) -> bool:
        """Write the page, or the tables if asked or if the name ends in `.md`. True if the file quotes rows."""
        markdown = markdown or Path(file).suffix.lower() == ".md"
        REPORT_FILE.write(Path(file), self.markdown() if markdown else self.html())
        return not markdown and any(each.quotes for each in (self.excerpts or {}).values())


def make_report(store: Volume, audit: Audit, *, text: bool | None) -> Report:
    """`text` quotes rows if true, and hides their labels if false. Otherwise labels show only if they are names."""
    audit.require_passed()
    assert audit.result
    document, artifact = load_spec(store, audit.spec), load_artifact(store, audit.result)
    spec, sealed = document.spec, read_result(artifact)
    labels = not has_private_labels(store, spec, sealed, artifact) if text is None else text
    result = shown_result(store, spec, sealed, labels=labels)
    excerpts = read_excerpts(store, spec, result, artifact, quote=bool(text)) if labels else None
    known = known_as(store, document, files_too=False), known_as(store, document, files_too=True) if text else None
    return Report(shown_spec(spec), result, shown_audit(audit, sealed, result, spec), excerpts, artifact, *known)
