"""A result or a report as a notebook shows it. Users' text stays text, and no style reaches the notebook around it."""

from html import escape

from artifactstore.report.markdown import findings_of
from manifests.result import Result
from manifests.spec import Spec


def result_html(spec: Spec, result: Result) -> str:
    """The report's verdicts, caveats and tables in the notebook's own style. It needs no audit and draws nothing."""
    from markdown_it import MarkdownIt

    body = MarkdownIt("commonmark", {"html": False}).enable("table").render("\n\n".join(findings_of(spec, result)))
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # or a name with two dollars would be typeset


def framed(page: str) -> str:
    style = "width:100%;height:720px;border:0;resize:vertical;background:white"
    return f'<iframe sandbox="" title="artstore report" style="{style}" srcdoc="{escape(page)}"></iframe>'
