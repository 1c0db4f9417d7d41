"""The page. Every value in it is made printable and then escaped, and its policy lets it load and run nothing."""

import base64
import hashlib
from collections.abc import Mapping

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from artifactstore.audit import Audit
from artifactstore.report import contents
from artifactstore.report.curves import curves_of, draw_sweeps, repeats_a_curve
from artifactstore.report.excerpts import Excerpt
from artifactstore.report.figures import (
    draw_intervals,
    draw_views,
    styled,
)
from artifactstore.report.known_as import KnownAs
from artifactstore.report.undrawn import undrawn
from artifactstore.text import count, printable
from manifests.result import Examples, Result
from manifests.spec import Spec


def page_of(
    spec: Spec, result: Result, audit: Audit, excerpts: Mapping[tuple[str, int], Excerpt] | None, known: KnownAs
) -> str:
    templates = Environment(
        loader=PackageLoader("artifactstore.report", "."),
        autoescape=True,
        finalize=_as_text,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    style = templates.get_template("style.css.jinja").render()
    curves = curves_of(result)
    on_curves = {(model, curve.slice) for curve in curves for model in curve.models}
    with styled():
        sweeps, intervals = list(draw_sweeps(result, curves)), list(draw_intervals(result, on_curves))
        figures = list(draw_views(spec, [view for view in result.views if not repeats_a_curve(view, curves)]))
    return templates.get_template("page.html.jinja").render(
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        spec=spec,
        result=result,
        audit=audit,
        known=known,
        sweeps=sweeps,
        intervals=intervals,
        figures=figures,
        examples=[view for view in result.views if isinstance(view, Examples)],
        undrawn=undrawn(result, [view for view in result.views if not isinstance(view, Examples)]),
        unlisted=undrawn(result, [view for view in result.views if isinstance(view, Examples)]),
        excerpts=excerpts,
        contents=contents,
        count=count,
    )


def _as_text(value: object) -> object:
    return value if isinstance(value, Markup) else printable(str(value).replace("\r\n", "\n"), keep="\n\t")
