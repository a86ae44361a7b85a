"""The HTML and Markdown reports."""

import re
from typing import Any

import jinja2

from outpace import units
from outpace.report.view import View, diagnosis_rows
from outpace.text import fenced, printable


def html(view: View) -> str:
    from outpace.report import charts  # matplotlib takes half a second to import

    return _render("report.html", view, charts=charts.draw(view))


def markdown(view: View) -> str:
    return _render("report.md", view)


def _render(name: str, view: View, **more: Any) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("outpace.report"),
        autoescape=jinja2.select_autoescape(["html"]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    templates.filters |= {"duration": units.duration, "size": units.size, "text": _as_text, "fenced": fenced}
    baseline = diagnosis_rows(view.diagnosis) if view.diagnosis else []
    return printable(templates.get_template(name).render(view=view, outcome=view.outcome, baseline=baseline, **more))


def _as_text(value: object) -> str:
    """Job output and names stay text in Markdown: no markup, links or table cells of their own."""
    return re.sub(r"([\\*\[\]<>|&])|(?<!\w)(_)", lambda found: "\\" + found[0], " ".join(str(value).split()))
