"""The HTML and Markdown reports."""

import re
from typing import Any

import jinja2

from outpace import units
from outpace.diagnose.missing import unless_it_fails
from outpace.report.view import View
from outpace.text import fenced, printable


def html(view: View) -> str:
    drawn: dict[str, str] = {}
    with unless_it_fails("the charts", view.failed_parts):
        from outpace.report import charts  # matplotlib takes half a second to import

        drawn = charts.draw(view)
    return _render("report.html", view, charts=drawn)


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
    templates.filters |= {
        "duration": units.duration,
        "size": units.size,
        "text": _as_text,
        "fenced": fenced,
    }
    baseline = view.baseline_rows
    template = templates.get_template(name)
    return printable(template.render(view=view, outcome=view.outcome, baseline=baseline, **more))


def _as_text(value: object) -> str:
    """Escape job output or a name for Markdown, so that it adds no markup, links or table cells."""
    return re.sub(
        r"([\\*\[\]<>|&])|(?<!\w)(_)", lambda found: "\\" + found[0], " ".join(str(value).split())
    )
